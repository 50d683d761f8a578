"""AgileRL's multi-agent vec env on shmvec, and a short run of AgileRL's IPPO on it. It needs agilerl.

Copy this file and use `ShmPettingZooVecEnv` in place of `AsyncPettingZooVecEnv`, or run it:

    python examples/agilerl_env.py

AgileRL lets an agent that is still playing go without an observation or an action, which
`shmvec.MultiAgentVecEnv` does not. So each parallel env is made one Gymnasium env, for `shmvec.ShmVectorEnv`.
"""

import argparse
import copy
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from agilerl.vector.pz_vec_env import PettingZooVecEnv
from gymnasium import spaces

import shmvec


class ShmPettingZooVecEnv(PettingZooVecEnv):
    """N PettingZoo parallel envs, with `{agent: array[N, ...]}` in and out, and NaN for what is absent.

    Where an env gives an agent no observation, reward or flag, that is NaN, except that an observation of
    integers is 0. Where an action is NaN or left out, the env gets none for that agent. An env is reset in
    the step that ends all its agents. Rewards are float64, and flags are bool unless they hold a NaN.

    An action keeps its space's shape, where AgileRL's own class squeezes it. A worker holds several envs.

    Args:
        env_fns: A function for each env, which builds a `ParallelEnv` in a worker.
        copy: Ignored, since results are always safe to keep.
        context, **options: Those of `shmvec.ShmVectorEnv`, such as `num_workers`. With `max_restarts`, an env
            that was rebuilt reports every agent as truncated, with reward 0.
    """

    def __init__(self, env_fns, copy=True, context=None, **options):
        joint_fns = [partial(JointEnv, env_fn) for env_fn in env_fns]
        self.envs = envs = shmvec.ShmVectorEnv(
            joint_fns, context=context, autoreset_mode="SameStep", **options
        )
        observations: Any = envs.single_observation_space
        actions: Any = envs.single_action_space
        super().__init__(
            envs.num_envs,
            dict(observations["agents"]),
            dict(actions),
            list(actions),
            metadata=envs.metadata,
            render_mode=envs.render_mode,
        )

    def reset(self, *, seed=None, options=None):
        self.reset_async(seed, options)
        return self.reset_wait()

    def reset_async(self, seed=None, options=None):
        self.envs.reset_async(seed=seed, options=options)

    def reset_wait(self, timeout=None):
        joint, infos = self.envs.reset_wait(timeout)
        return _with_feature_axis(joint["agents"]), _none_as_nan(infos)

    def step(self, actions):
        self._send(actions)
        return self.step_wait()

    def step_async(self, actions):
        """Start a step. `actions` is a list with `{agent: action}` for each env."""
        if len(actions) != self.num_envs:
            raise ValueError(f"step_async got {len(actions)} dicts of actions for {self.num_envs} envs")
        columns = {}
        for agent in {agent for each in actions for agent in each}:
            idle = self._idle(agent)
            columns[agent] = [np.reshape(_array(each.get(agent, idle)), idle.shape) for each in actions]
        self._send(columns)

    def step_wait(self, timeout=None):
        joint, _, _, restarted, infos = self.envs.step_wait(timeout)
        joint["outcomes"][restarted] = 0, 0, 1
        rewards, terminated, truncated = joint["outcomes"].T.copy()  # Each is [A, N].
        return (
            _with_feature_axis(joint["agents"]),
            dict(zip(self.agents, rewards, strict=True)),
            dict(zip(self.agents, map(_as_flags, terminated), strict=True)),
            dict(zip(self.agents, map(_as_flags, truncated), strict=True)),
            _none_as_nan(infos),
        )

    def get_observations(self):
        return _with_feature_axis(copy.deepcopy(self.envs.observations["agents"]))

    def call(self, name, *args, **kwargs):
        """A tuple with each env's attribute, or with its result if it is a method."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name, *args, **kwargs):
        if name in ("reset", "step", "close"):
            raise ValueError(f"call cannot run {name}; use the vec env's own {name}")
        self.envs.call_async("call_or_get", name, args, kwargs)

    def call_wait(self, timeout=None):
        return self.envs.call_wait(timeout)

    def get_attr(self, name):
        return self.call(name)

    def set_attr(self, name, values):
        """A list or tuple has a value for each env, and anything else goes to all."""
        self.envs.set_attr(f"env.{name}", values)

    def render(self):
        return self.call("render")

    def close_extras(self, *, timeout=None, terminate=False):
        self.envs.close(timeout=timeout, terminate=terminate)

    def _idle(self, agent):
        if agent not in self.agents:
            raise ValueError(f"there is no agent {agent!r}; the possible agents are {self.agents}")
        return np.full(self.single_action_space(agent).shape, np.nan, np.float32)

    def _send(self, actions):
        batch = {}
        for agent in {*self.agents, *actions}:
            idle = self._idle(agent)
            column = _array(actions[agent] if agent in actions else [idle] * self.num_envs)
            if self.single_action_space(agent).dtype.kind != "f":
                column = column.astype(np.float64)  # One dtype, with or without a NaN among the integers.
            batch[agent] = column.reshape(len(column), *idle.shape)
        self.envs.step_async(batch)


class JointEnv(gym.Env):
    """A parallel env as one env that resets itself. It lives in a worker.

    An observation has each agent's own under "agents", and under "outcomes" float64 [A, 3]: each agent's
    reward, terminated and truncated.
    """

    def __init__(self, env_fn):
        self.env = env = env_fn()
        self._agents = agents = list(env.possible_agents)
        self.metadata, self.render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        self.action_space: spaces.Dict = spaces.Dict([(agent, env.action_space(agent)) for agent in agents])
        self.observation_space = spaces.Dict(
            agents=spaces.Dict([(agent, env.observation_space(agent)) for agent in agents]),
            outcomes=spaces.Box(-np.inf, np.inf, (len(agents), 3), np.float64),
        )
        self._absent = _absent(self.observation_space["agents"])

    def __setattr__(self, name, value):
        """Passes "env.x" on to the parallel env. Unlike a call, `set_attr` is repeated after a restart."""
        if name.startswith("env."):
            setattr(self.env, name.removeprefix("env."), value)
        else:
            super().__setattr__(name, value)

    def reset(self, *, seed=None, options=None):
        obs, infos = self.env.reset(seed=seed, options=options)
        return self._joint(obs, infos, outcomes=({}, {}, {}))

    def step(self, actions):
        given = {a: _as_action(self.action_space[a], x) for a, x in actions.items() if not np.isnan(x).all()}
        obs, rewards, terminated, truncated, infos = self.env.step(given)
        outcomes = dict(rewards), dict(terminated), dict(truncated)  # The reset may clear the env's dicts.
        if all(terminated[agent] or truncated.get(agent) for agent in terminated):
            obs, infos = self.env.reset()
        joint, infos = self._joint(obs, infos, outcomes)
        return joint, 0.0, False, False, infos

    def call_or_get(self, name, args, kwargs):
        value = getattr(self.env, name)
        return value(*args, **kwargs) if callable(value) else value

    def close(self):
        self.env.close()

    def _joint(self, obs, infos, outcomes):
        joint = {
            "agents": {agent: obs.get(agent, absent) for agent, absent in self._absent.items()},
            "outcomes": np.array([[each.get(a, np.nan) for each in outcomes] for a in self._agents], float),
        }
        return joint, {agent: infos.get(agent, {}) for agent in self._agents}


def _absent(space):
    if isinstance(space, spaces.Dict):
        return {key: _absent(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_absent, space))
    return np.full(space.shape, np.nan if space.dtype.kind == "f" else 0, space.dtype)


def _as_action(space, action):
    if isinstance(space, spaces.Discrete):
        return int(action)
    return action if space.dtype.kind == "f" else action.astype(space.dtype)


def _array(value):
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def _as_flags(values):
    return values if np.isnan(values).any() else values.astype(bool)


def _with_feature_axis(batch):
    """AgileRL expects scalar observations as [N, 1]."""
    if isinstance(batch, dict):
        return {key: _with_feature_axis(part) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(_with_feature_axis, batch))
    return batch if batch.ndim > 1 else batch[:, None]


def _none_as_nan(infos):
    """AgileRL expects None among numbers as NaN, as in "env_defined_actions". shmvec keeps the None."""
    for key, column in infos.items():
        if isinstance(column, dict):
            _none_as_nan(column)
        elif column.dtype == object and any(value is None for value in column[infos[f"_{key}"]]):
            values = [np.nan if value is None else value for value in column]
            if all(isinstance(value, int | float | np.number | np.ndarray) for value in values):
                infos[key] = np.array(np.broadcast_arrays(*values), np.float32)
    return infos


def train(env, steps):
    """Returns IPPO's agent after `steps` of all envs together. AgileRL closes the env."""
    from agilerl.algorithms import IPPO
    from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy

    team = IPPO(
        observation_spaces=[env.single_observation_space(agent) for agent in env.agents],
        action_spaces=[env.single_action_space(agent) for agent in env.agents],
        agent_ids=env.agents,
        learn_step=25 * env.num_envs,
        batch_size=200,
        lr=1e-3,
        gamma=0.85,
    )
    [team], _ = train_multi_agent_on_policy(env, "mpe", "IPPO", [team], max_steps=steps, evo_steps=steps // 4)
    return team


def main(argv=None):
    from mpe2 import simple_speaker_listener_v4

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=24_000, help="of all envs together (default: 24000)")
    parser.add_argument("--num-envs", type=int, default=16, help="(default: 16)")
    parser.add_argument("--num-workers", type=int, help="by default, one for each core")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    np.random.seed(0)
    torch.set_num_threads(1)  # A network this small gains nothing from more, and the workers need the cores.

    env_fns = [simple_speaker_listener_v4.parallel_env] * args.num_envs
    with closing(ShmPettingZooVecEnv(env_fns, num_workers=args.num_workers)) as env:
        env.reset(seed=0)
        team = train(env, args.steps)
    print("the team's return after each quarter:", *(f"{score:.1f}" for score in team.fitness))


if __name__ == "__main__":
    main()
