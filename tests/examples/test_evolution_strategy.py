import json

import gymnasium as gym
import numpy as np


def test_the_weights_that_it_finds_balance_the_pole(example):
    output = example("evolution_strategy.py")
    weights = np.array(json.loads(output.partition("weights: ")[2]))
    steps = 0
    with gym.make("CartPole-v1") as env:
        for seed in range(20):
            (obs, _), terminated, truncated = env.reset(seed=seed), False, False
            while not (terminated or truncated):
                obs, _, terminated, truncated, _ = env.step(int(weights @ obs > 0))
                steps += 1
    assert steps / 20 >= 475
