"""The option `accelerate`, and `stats()["accelerated"]`."""

import gymnasium as gym
import pytest

import shmvec


def clipped():
    return gym.wrappers.ClipAction(gym.make("Pendulum-v1"))


@pytest.mark.parametrize("accelerate", [True, False])
def test_stats_list_the_classes(accelerate):
    with shmvec.Pool([clipped] * 2, num_workers=1, accelerate=accelerate) as pool:
        assert ("ClipAction" in pool.stats()["accelerated"]) == accelerate
