"""Envs, policies and comparisons for the tests of WorkerSet."""

import copy
import dataclasses
import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from shmvec import Fragment, WorkerSet
from tests.support import Counter, assert_same


def cartpole(context):
    return gym.make("CartPole-v1")


def clipped_pendulum(context):
    return gym.wrappers.ClipAction(gym.make("Pendulum-v1"))


def counter(context):
    """Observes [10 * worker + env, episode, step, last action], in episodes of 3 + env steps."""
    index = 10 * context.worker_index + context.vector_index
    return Counter(index, 3 + context.vector_index, context.get("on_step"))


class Constant:
    """Always answers its one weight."""

    def __init__(self, observation_space=None, action_space=None):
        self.value = np.zeros(1, np.int64)

    def __call__(self, obs):
        return np.full(len(obs), self.value[0])


class Flat:
    """Acts through a view of the vector that `set_weights` writes."""

    def __init__(self):
        self.vector = np.zeros(3, np.int64)
        self.layer = self.vector[1:]

    def get_weights(self):
        return self.vector

    def set_weights(self, weights):
        self.vector[:] = weights

    def __call__(self, obs):
        return np.full(len(obs), self.layer[0])


def alone(env_creator=counter, policies=Constant, **options):
    return WorkerSet(env_creator, policies, num_workers=0, **options)


class Noisy:
    def __init__(self, observation_space, action_space):
        self.weights = np.random.randn(*observation_space.shape)

    def __call__(self, obs):
        score = (obs * self.weights).sum(axis=1)
        return score + np.random.randn(len(obs)) > 0, {"score": score}


def lean(obs):
    return obs[:, 2] > 0


class Nested(gym.Env):
    """Every kind of space that Minari stores, noise as an image, and infos of many types."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (), np.float16)]),
        bits=spaces.MultiBinary(3),
        text=spaces.Text(8, charset="abé"),
    )
    action_space = spaces.Tuple([spaces.MultiDiscrete([3, 4]), spaces.Dict(x=spaces.Box(-1, 1, (2,)))])

    def __init__(self, context=None):
        self.observation_space = copy.deepcopy(self.observation_space)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        info = [{}, {"n": np.float32(0.1), 3: (None, b"\0")}, {"a": {"$": np.eye(2), "s": ["x", np.inf]}}]
        return self.observation_space.sample(), 0.1 * self.t, False, self.t == 5, info[self.t % 3]


def nested_policy(obs):
    count = len(obs["text"])
    return np.random.randint(3, size=(count, 2)), {"x": np.random.rand(count, 2)}


class Relay:
    """A PettingZoo parallel env of 4 steps. "early" ends after 2, and "late" joins after 1."""

    possible_agents = ("early", "late", "wide")

    def __init__(self, context=None):
        self.received = []

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2 if agent == "wide" else 1,))

    def action_space(self, agent):
        return spaces.Discrete(100)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["early", "wide"]
        return self._observe(self.agents), {}

    def step(self, actions):
        self.received.append({agent: int(action) for agent, action in actions.items()})
        self.t += 1
        seen = self.agents + ["late"] * (self.t == 1)
        terminated = {agent: agent == "early" and self.t == 2 for agent in seen}
        truncated = dict.fromkeys(seen, self.t == 4)
        self.agents = [agent for agent in seen if not (terminated[agent] or truncated[agent])]
        infos = {agent: {"who": agent} for agent in seen}
        return self._observe(seen), dict.fromkeys(actions, self.t), terminated, truncated, infos

    def _observe(self, agents):
        return {agent: np.full(self.observation_space(agent).shape, self.t, np.float32) for agent in agents}


def fields(fragments, *but):
    names = [field.name for field in dataclasses.fields(Fragment) if field.name not in but]
    return [{name: getattr(fragment, name) for name in names} for fragment in fragments]


def assert_same_fragments(got, want, *but):
    assert len(want) > 0
    assert_same(fields(got, *but), fields(want, *but))


class Duel:
    """A PettingZoo parallel env of 2 to 5 steps, in which each agent has one open door of five."""

    possible_agents = ("left", "right")

    def __init__(self, context=None):
        self.agents = []

    def observation_space(self, agent):
        return spaces.Box(0, 1, (2,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.left, self.agents = self.rng.integers(2, 6), list(self.possible_agents)
        return self._observe()

    def step(self, actions):
        self.left -= 1
        ended = dict.fromkeys(actions, self.left == 0)
        self.agents = self.agents if self.left else []
        obs, infos = self._observe()
        return obs, {a: float(actions[a]) for a in actions}, ended, dict.fromkeys(actions, False), infos

    def _observe(self):
        infos = {agent: {"mask": np.arange(5) == self.rng.integers(5)} for agent in self.possible_agents}
        return {agent: self.rng.random(2) for agent in self.possible_agents}, infos


class Recurrent:
    """Takes the open door plus its weight. Its state is the sum and the count of what it has seen."""

    def __init__(self, observation_space=None, action_space=None, shift=0):
        self.shift, self.h, self.c = shift, np.zeros((8, 2)), np.zeros(8, int)

    def get_weights(self):
        return self.shift

    def set_weights(self, weights):
        self.shift = weights

    def __call__(self, obs, ctx):
        ids = ctx.env_ids
        self.h[ids[ctx.is_first]] = self.c[ids[ctx.is_first]] = 0
        extras = {"state": (self.h[ids], self.c[ids]), "seen": {"id": ids}}
        self.h[ids] += obs
        self.c[ids] += 1
        return (ctx.infos["mask"].argmax(axis=1) + self.shift) % 5, extras


def league_mapping(worker, episode):
    """A function of the episode alone, so that a serial run can tell the same."""
    rng = np.random.default_rng(episode.id)
    return dict(
        zip(rng.permutation(Duel.possible_agents), ["main", rng.choice(["main", "old"])], strict=True)
    )


def league(**options):
    policies = {"main": Recurrent, "old": Recurrent(shift=2)}
    usual = {"envs_per_worker": 2, "fragment_length": 7, "episode_mapping_fn": league_mapping}
    return WorkerSet(Duel, policies, context=True, **usual | options)


def league_across_a_restart(backend):
    """Two samples with a sync between them, and two more from a replacement."""
    with league(num_workers=1, backend=backend, max_restarts=1) as workers:
        fragments = workers.sample()
        workers.sync_weights()
        fragments += workers.sample()
        os.kill(workers.worker_pids[0], signal.SIGKILL)
        return fragments + workers.sample() + workers.sample()
