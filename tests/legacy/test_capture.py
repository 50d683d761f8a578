"""One env's state on Gymnasium 0.29.1, whose wrappers forward attributes."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from tests.snapshots.captured import Walk, check_goes_on


def as_for_ppo():
    env = wrappers.ClipAction(
        wrappers.RecordEpisodeStatistics(gymnasium.make("Pendulum-v1", max_episode_steps=25))
    )
    env = wrappers.TransformObservation(wrappers.NormalizeObservation(env), lambda x: np.clip(x, -9, 9))
    return wrappers.FrameStack(wrappers.NormalizeReward(env), 2)


class Supplying(Walk):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("fast", [(False, True), (True, False)])
@pytest.mark.parametrize(
    "factory",
    [as_for_ppo, lambda: gymnasium.make("Taxi-v3"), lambda: wrappers.TimeLimit(Supplying(), 7)],
)
def test_an_env_goes_on_in_another_that_was_never_reset(factory, fast):
    check_goes_on(factory(), factory(), fast=fast)
