"""Write an env in numba, and step thousands of it at once.

A puck slides on ice in a gusty wind. The agent pushes it, and must stop it on a goal.
"""

import math
import time

import numpy as np
from gymnasium import spaces

import shmvec

DT = 0.1


def reset(state, params, rng):
    """Each function is about one env. All randomness comes from `rng`, that env's own stream."""
    sin, cos = shmvec.sincos(rng.uniform(-math.pi, math.pi))
    state.x, state.y = params.distance * cos, params.distance * sin  # The goal is at the origin.
    state.vx = state.vy = 0.0


def step(state, params, action, rng):
    state.vx += DT * (min(max(action[0], -1.0), 1.0) + params.wind * rng.uniform(-1.0, 1.0))
    state.vy += DT * (min(max(action[1], -1.0), 1.0) + params.wind * rng.uniform(-1.0, 1.0))
    state.x += DT * state.vx
    state.y += DT * state.vy
    parked = state.x**2 + state.y**2 + state.vx**2 + state.vy**2 < 0.01
    return (1.0 if parked else 0.0), parked  # The reward, and whether the episode has terminated.


# With no `observe` function, the observation is the state's fields in order.
puck = shmvec.CompiledEnv(
    reset,
    step,
    observation_space=spaces.Box(-np.inf, np.inf, (4,), np.float32),
    action_space=spaces.Box(-1.0, 1.0, (2,), np.float32),
    state={"x": 0.0, "y": 0.0, "vx": 0.0, "vy": 0.0},
    params={"wind": 0.2, "distance": 1.0},
    reset_options=["distance"],
    max_episode_steps=100,
)


def main(num_envs=4096, steps=500):
    gains = np.array([[-2, 0], [0, -2], [-2, 0], [0, -2]], np.float32)  # A spring and a damper.
    with shmvec.ShmVectorEnv([puck] * num_envs) as envs:
        for wind in 0.2, 5.0:
            envs.set_attr("wind", wind)  # A list would give each env its own.
            obs, _ = envs.reset(seed=0)
            parked = timed_out = 0
            start = time.perf_counter()
            for _ in range(steps):
                obs, _, terminated, truncated, _ = envs.step(obs @ gains)
                parked += np.count_nonzero(terminated)
                timed_out += np.count_nonzero(truncated & ~terminated)
            rate = num_envs * steps / (time.perf_counter() - start)
            print(
                f"wind {wind}: parked in {parked / (parked + timed_out):.0%} of episodes, {rate:,.0f} steps/s"
            )


if __name__ == "__main__":
    main()
