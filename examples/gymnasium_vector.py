"""ShmVectorEnv in place of AsyncVectorEnv, under one of Gymnasium's own vector wrappers.

Run it with `python examples/gymnasium_vector.py`.
"""

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import shmvec


def balance(envs, steps=600):
    """The returns of the episodes that a simple rule finishes."""
    envs = RecordEpisodeStatistics(envs)
    obs, infos = envs.reset(seed=0)  # [N, 4]
    returns = []
    for _ in range(steps):
        actions = (obs[:, 2] + obs[:, 3] > 0).astype(np.int64)  # Push towards where the pole is falling.
        obs, _, _, _, infos = envs.step(actions)
        if "episode" in infos:
            returns += infos["episode"]["r"][infos["_episode"]].tolist()
    envs.close()
    return returns


env_fns = [lambda: gym.make("CartPole-v1")] * 8
returns = balance(shmvec.ShmVectorEnv(env_fns))
print(f"{len(returns)} episodes, mean return {np.mean(returns):.0f}")
print(f"the same as a serial run: {returns == balance(gym.vector.SyncVectorEnv(env_fns))}")
