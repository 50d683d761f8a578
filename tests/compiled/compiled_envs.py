"""Compiled envs that the tests share."""

import numpy as np
from gymnasium import spaces

from shmvec import CompiledEnv


def reset(state, params, rng):
    state.visits[:] = 0
    state.t, state.noise = params.start, rng.normal()
    state.cell = rng.integers(0, 6)


def step(state, params, action, rng):
    state.t += 1
    state.noise = params.scale * rng.random()
    state.visits[action, state.cell] += 1
    return state.noise + action, state.noise < 0.15


def observe(state, params, obs):
    obs[0, 0], obs[0, 1] = state.t, state.noise
    obs[1, 0], obs[1, 1] = state.visits.sum(), state.cell


#: Draws in every step, ends at random or by its time limit, and has an array in its state.
dice = CompiledEnv(
    reset,
    step,
    observe,
    observation_space=spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
    action_space=spaces.Discrete(3),
    state={"t": 0, "noise": 0.0, "cell": 0, "visits": np.zeros((3, 6), np.uint8)},
    params={"start": 0, "scale": 1.0},
    reset_options=["start"],
    max_episode_steps=6,
)
