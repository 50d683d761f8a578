"""Envs, a policy and a serial reference for rollouts."""

import copy
import dataclasses
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from shmvec.buffers.infos import merge_infos
from tests.support import assert_same


class Walk(gym.Env):
    """Every value depends on the seed and on all actions so far. It reuses and zeroes its one array."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (3, 4), np.uint8),
        state=spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Discrete(99)]),
    )
    action_space = spaces.Discrete(5)

    def __init__(self, fuse=None):
        """If the file `fuse` is there, the env's 7th step removes it and ends the process."""
        self.position, self.fuse, self.steps = np.zeros(2), fuse, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:], self.t = 0, 0
        self.position += self.np_random.normal(size=2) + (options or {}).get("offset", 0)
        return self.observe(), self.info()

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.steps == 7 and self.fuse and Path(self.fuse).exists():
            os.remove(self.fuse)
            os._exit(3)
        self.position += self.np_random.normal(size=2) + action
        return self.observe(), self.position[0], self.np_random.random() < 0.2, self.t == 4, self.info()

    def observe(self):
        return {"image": self.np_random.integers(0, 256, (3, 4), np.uint8), "state": (self.position, self.t)}

    def info(self):
        info = {"action_mask": self.np_random.random(5) < 0.5, "note": f"step {self.t}"}
        return info | ({"cost": float(self.position[1])} if self.t % 2 else {})


class Seeded(Walk):
    """Remembers its last seed. If it `raises`, the fuse makes it raise in place of ending the process."""

    def __init__(self, fuse=None, raises=False):
        super().__init__(None if raises else fuse)
        self.raising_fuse = fuse if raises else None

    def reset(self, *, seed=None, options=None):
        self.seed = self.seed if seed is None else seed
        return super().reset(seed=seed)

    def step(self, action):
        if self.steps == 6 and self.raising_fuse and self.raising_fuse.exists():
            self.raising_fuse.unlink()
            raise RuntimeError("the fuse has blown")
        return super().step(action)


class Echo(gym.Env):
    """Observes its action, which has a part of no fixed size, and could be mistaken for one with extras."""

    observation_space = action_space = spaces.Tuple([spaces.Text(9), spaces.Dict(n=spaces.Discrete(99))])

    def reset(self, *, seed=None, options=None):
        return ("", {"n": 0}), {}

    def step(self, action):
        return action, 0, False, len(action[0]) == 2, {}


@dataclasses.dataclass
class Mode:
    """A way of collecting: the collector's options, and those of the call."""

    options: dict = dataclasses.field(default_factory=dict)
    is_async: bool = False
    call: dict = dataclasses.field(default_factory=dict)
    fewest_workers: int = 0

    def start(self, collector, policy):
        return (collector.collect_async if self.is_async else collector.collect)(policy, **self.call)

    def finish(self, started):
        return started.result() if self.is_async else started

    def collect(self, collector, policy):
        return self.finish(self.start(collector, policy))


MODES = {
    "default": Mode(),
    "groups": Mode({"groups": 2}),
    "batch_size": Mode({"batch_size": 2}),
    "device": Mode({"device": "cpu"}),
    "async": Mode(is_async=True),
    "async-batch_size-device": Mode({"batch_size": 3, "device": "cpu"}, is_async=True),
    "in_workers": Mode(call={"in_workers": True}),
    "async-in_workers": Mode(is_async=True, call={"in_workers": True}, fewest_workers=1),
}


def as_numpy(value):
    return mapped(lambda leaf: leaf.numpy() if hasattr(leaf, "numpy") else leaf, value)


def policy(obs):
    """Each row depends only on its env, so groups make no difference."""
    return obs["image"][:, 0, 0].astype(np.int32) % 5, {"value": obs["state"][0] * 2}


def stack(space, values):
    return concatenate(space, values, create_empty_array(space, len(values))) if values else none_of(space)


def none_of(space):
    return mapped(lambda leaf: leaf[:0], create_empty_array(space, 1))


def mapped(function, *values):
    if isinstance(values[0], dict):
        return {key: mapped(function, *(value[key] for value in values)) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(mapped(function, *parts) for parts in zip(*values, strict=True))
    return function(*values)


class Serial:
    """Steps the envs one by one, and keeps everything in lists."""

    def __init__(self, fns, horizon, seed, info_keys=()):
        """`info_keys` maps each key to its value where it is missing."""
        self.envs, self.horizon, self.info_keys = [fn() for fn in fns], horizon, dict(info_keys)
        self.space = self.envs[0].observation_space
        self.obs, self.infos, self.rewards = ([None] * len(fns) for _ in range(3))
        self.contexts = []  #: For each step, (is_first, info) of each env.
        for env in range(len(fns)):
            self.begin(env, seed + env)

    def begin(self, env, seed=None):
        self.obs[env], self.infos[env] = copy.deepcopy(self.envs[env].reset(seed=seed))
        self.rewards[env] = []

    def collect(self, policy=policy, restarts=None):
        """`restarts` maps (t, env) to the seed of the env that then takes the place of a lost one."""
        rows, finals, episodes = [], {}, {}
        for t in range(self.horizon):
            obs = stack(self.space, self.obs)
            self.contexts.append([(not r, info) for r, info in zip(self.rewards, self.infos, strict=True)])
            actions, extras = policy(copy.deepcopy(obs))
            steps, infos = [], []
            for env, action in enumerate(actions):
                if seed := (restarts or {}).get((t, env)):
                    finals[t, env] = self.obs[env]
                    self.begin(env, seed)
                    steps.append((0.0, False, True, True))
                    infos.append(self.infos[env])
                    self.infos[env]["restarted"] = True
                    continue
                self.obs[env], reward, ended, cut, self.infos[env] = copy.deepcopy(
                    self.envs[env].step(action)
                )
                self.rewards[env].append(float(reward))
                steps.append((float(reward), ended, cut, False))
                infos.append(self.infos[env])
                if cut and not ended:
                    finals[t, env] = self.obs[env]
                if cut or ended:
                    episodes[t, env] = np.cumsum(self.rewards[env])[-1], len(self.rewards[env]), infos[-1]
                    self.begin(env)
            columns = map(np.array, zip(*steps, strict=True))
            row = dict(zip(("rewards", "terminated", "truncated", "restarted"), columns, strict=True))
            row["is_first"], row["infos"] = np.array([first for first, _ in self.contexts[-1]]), {}
            for key, blank in self.info_keys.items():
                row["infos"][key] = np.array([info.get(key, blank) for info in infos])
                row["infos"][f"_{key}"] = np.array([key in info for info in infos])
            rows.append(
                row | {"obs": obs, "actions": actions, "extras": extras, "raw_rewards": row["rewards"]}
            )
        return mapped(lambda *leaves: np.stack(leaves), *rows) | {
            "next_obs": stack(self.space, self.obs),
            "final_obs": stack(self.space, list(finals.values())),
            "final_index": tuple(np.array(list(finals), np.int64).reshape(-1, 2).T),
            "episode_returns": np.array([total for total, _, _ in episodes.values()], np.float64),
            "episode_lengths": np.array([length for _, length, _ in episodes.values()], np.int64),
            "episode_infos": [info for _, _, info in episodes.values()],
            "next_infos": merge_infos(dict(enumerate(self.infos)), len(self.envs)),
            "episode_index": tuple(np.array(list(episodes), np.int64).reshape(-1, 2).T),
        }


def fields(rollout):
    names = [field.name for field in dataclasses.fields(rollout) if field.name[0] != "_"]
    return {name: getattr(rollout, name) for name in (*names, "episode_infos")}


def arrays(rollout):
    return {name: value for name, value in fields(rollout).items() if name != "episode_infos"}


def assert_rollout(rollout, want):
    assert_same(fields(rollout), want, "rollout")
