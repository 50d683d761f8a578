"""Native vector envs for the tests of `batched`. They import EnvPool and ale-py only when they build one."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import shmvec


def cartpole(n):
    return gym.make_vec("CartPole-v1", n, "vector_entry_point", max_episode_steps=12)


def sync(n, **kwargs):
    return gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1", max_episode_steps=12)] * n, **kwargs)


def atari(n, **kwargs):
    from ale_py.vector_env import AtariVectorEnv

    settings = {"max_num_frames_per_episode": 60, "repeat_action_probability": 0.25, "noop_max": 9}
    return AtariVectorEnv("breakout", n, **settings | kwargs)


def pool(n, task="CartPole-v1", **kwargs):
    import envpool

    return envpool.make_gymnasium(task, num_envs=n, **{"seed": 3, "max_episode_steps": 12} | kwargs)


class Ticks(VectorEnv):
    """Env i ends after i + 2 steps. It writes all that it returns into the same arrays again."""

    single_observation_space = spaces.Dict(
        state=spaces.Box(0, 99, (3,), np.float32), word=spaces.Text(9, min_length=0)
    )
    single_action_space = spaces.Discrete(9)
    speed = 2.5

    def __init__(self, n, mode="Disabled"):
        self.num_envs, self.metadata = n, {"autoreset_mode": AutoresetMode(mode)}
        self.state = np.zeros((n, 3))  # The env's index, its episode and its step.
        self.state[:, 0] = shmvec.env_index() + np.arange(n)
        self.infos = {"step": self.state[:, 2], "even": np.zeros(n, bool), "version": "v1"}

    def reset(self, *, seed=None, options=None):
        mask = (options or {}).get("reset_mask", slice(None))
        self.state[mask, 1] += 1
        self.state[mask, 2] = 0
        return self._observe()

    def step(self, actions):
        self.state[:, 2] += 1
        ended = self.state[:, 2] >= self.state[:, 0] + 2
        obs, infos = self._observe()
        infos = infos | {"ending": {"action": actions}, "_ending": ended}
        return obs, actions.astype(np.float32), ended, np.zeros_like(ended), infos

    def _observe(self):
        self.infos["even"][:] = self.state[:, 2] % 2 == 0
        return {"state": self.state, "word": tuple("a" * int(t) for t in self.state[:, 2])}, self.infos


served = shmvec.batched(cartpole, 4)[0]
