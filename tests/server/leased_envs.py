"""Envs that differ by their place in the server, so that a test can tell which ones a lease has."""

import gymnasium as gym

import shmvec
from tests.server.envs import Walk
from tests.vector.agent_envs import Relay
from tests.vector.embodied_envs import Corridor


class Numbered(Walk):
    def __init__(self):
        super().__init__()
        self.number = shmvec.env_index()


class StatefulRelay(Relay):
    state_space = gym.spaces.Box(0, 2**31, (2,), int)


class TwoRewards(Walk):
    reward_space, reward_dim = gym.spaces.Box(-100, 100, (2,)), 2

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.position, *rest


def zoo():
    """Two envs of each kind."""
    index = shmvec.env_index()
    kinds = [lambda: gym.make("CartPole-v1"), Walk, lambda: Corridor(index % 2), StatefulRelay, TwoRewards]
    return kinds[index // 2]()
