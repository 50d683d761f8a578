"""The rows of a multi-agent env follow Gymnasium 0.29's conventions under it."""

import gymnasium as gym
import numpy as np

from shmvec import MultiAgentVecEnv
from tests.vector.agent_envs import Relay


def test_a_cleanrl_loop_finds_its_episodes():
    with MultiAgentVecEnv([lambda: Relay(4), Relay], num_workers=1) as envs:
        rows = gym.wrappers.RecordEpisodeStatistics(envs.as_vector_env())
        rows.reset(seed=20)
        for _ in range(4):
            *_, infos = rows.step(np.arange(10, 16))
    assert infos["final_info"].tolist() == [{}, {"t": 4}, {"t": 4}, None, None, None]
    assert infos["final_observation"][1].tolist() == [20, 4, 11]
    assert infos["episode"]["r"].tolist() == [20, 44, 12, 0, 0, 0]
