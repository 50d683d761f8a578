"""Gymnasium's wrappers, accelerated and plain. tests/legacy runs this file too."""

import gymnasium as gym

from tests.accelerate.harness import Twins


def test_clip_action():
    Twins(lambda: gym.wrappers.ClipAction(gym.make("Pendulum-v1")), ["ClipAction"]).run(250)
