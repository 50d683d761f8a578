"""The classic control tasks, written from their equations, with Gymnasium's constants and limits.

Every branch here is a choice between two values, which compiles to a blend and so vectorises.
"""

import math
from typing import Any

import numba
import numpy as np
from gymnasium import spaces

from shmvec.compiled.trig import sincos

Outcome = tuple[float, bool]

_helper = numba.njit(forceinline=True, error_model="numpy")


@_helper
def _clip(x: float, low: float, high: float) -> float:
    """NaN passes through, so that a policy that has diverged shows."""
    return low if x < low else high if x > high else x


@_helper
def _wrap(angle: float) -> Any:
    return angle - 2 * math.pi * np.rint(angle * (0.5 / math.pi))


@_helper
def _draw(rng: Any, low: float, high: float) -> Any:
    if not 0 <= high - low < math.inf:
        raise ValueError(
            "the bounds of the start state must be finite, with low <= high (and x_init, y_init >= 0); "
            "one that is not given keeps its default"
        )
    return rng.uniform(low, high)


def _within(*limits: float) -> spaces.Box:
    high = np.array(limits, np.float32)
    return spaces.Box(-high, high)


# CartPole (Barto, Sutton and Anderson, 1983): a pole hinged on a cart, by Euler's method.

_TRACK, _TILT = 2.4, 12 * 2 * math.pi / 360


def _cartpole_reset(state: Any, params: Any, rng: Any) -> None:
    state.x = _draw(rng, params.low, params.high)
    state.x_dot = _draw(rng, params.low, params.high)
    state.theta = _draw(rng, params.low, params.high)
    state.theta_dot = _draw(rng, params.low, params.high)


def _cartpole_step(state: Any, params: Any, action: int, rng: Any) -> Outcome:
    gravity, mass, pole_mass, half_length, dt = 9.8, 1.1, 0.1, 0.5, 0.02
    lever = pole_mass * half_length / mass
    sin, cos = sincos(state.theta)
    push = (10.0 / mass if action == 1 else -10.0 / mass) + lever * state.theta_dot**2 * sin
    # The loop waits on its longest chain of operations, so the division starts as early as it can.
    scale = dt / (4 / 3 * half_length - lever * cos * cos)
    torque = gravity * sin - cos * push
    state.x += dt * state.x_dot
    state.x_dot = (state.x_dot + dt * push) - lever * cos * torque * scale
    state.theta += dt * state.theta_dot
    state.theta_dot += torque * scale
    fell = (abs(state.x) > _TRACK) | (abs(state.theta) > _TILT)
    return ((-1.0 if fell else 0.0) if params.sutton_barto_reward else 1.0), fell


# CartPoles that release 0.1.0 pickled have no field `fallen`, and go on using the two functions above.
_place_cart, _push_cart = _helper(_cartpole_reset), _helper(_cartpole_step)


def _upright_reset(state: Any, params: Any, rng: Any) -> None:
    _place_cart(state, params, rng)
    state.fallen = 0.0


def _upright_step(state: Any, params: Any, action: int, rng: Any) -> Outcome:
    """An episode that is stepped past its end is paid for its first fall only."""
    reward, fell = _push_cart(state, params, action, rng)
    reward = min(reward, 0.0) if fell & (state.fallen != 0) else reward
    state.fallen = 1.0 if fell else state.fallen
    return reward, fell


def _cartpole_observe(state: Any, params: Any, obs: Any) -> None:
    obs[0], obs[1], obs[2], obs[3] = state.x, state.x_dot, state.theta, state.theta_dot


# Pendulum: a rod of unit mass and length, driven at its pivot, by semi-implicit Euler.


def _pendulum_reset(state: Any, params: Any, rng: Any) -> None:
    state.theta = _draw(rng, -params.x_init, params.x_init)
    state.theta_dot = _draw(rng, -params.y_init, params.y_init)


def _pendulum_step(state: Any, params: Any, action: Any, rng: Any) -> Outcome:
    dt, torque = 0.05, _clip(action[0], -2.0, 2.0)
    cost = _wrap(state.theta) ** 2 + 0.1 * state.theta_dot**2 + 0.001 * torque**2
    acceleration = 1.5 * params.g * sincos(state.theta)[0] + 3.0 * torque
    state.theta_dot = _clip(state.theta_dot + dt * acceleration, -8.0, 8.0)
    state.theta += dt * state.theta_dot
    return -cost, False


def _pendulum_observe(state: Any, params: Any, obs: Any) -> None:
    obs[1], obs[0] = sincos(state.theta)
    obs[2] = state.theta_dot


# Acrobot (Sutton and Barto, 1998): two links driven at the elbow, by one Runge-Kutta step. Masses,
# lengths and moments of inertia are 1, and each centre of mass is halfway along its link.


def _acrobot_reset(state: Any, params: Any, rng: Any) -> None:
    state.theta1 = _draw(rng, params.low, params.high)
    state.theta2 = _draw(rng, params.low, params.high)
    state.theta1_dot = _draw(rng, params.low, params.high)
    state.theta2_dot = _draw(rng, params.low, params.high)


@_helper
def _acrobot_slope(y: Any, slope: Any, dt: float, torque: float) -> tuple[float, float, float, float]:
    """The derivative of both angles and both speeds, at `y + dt * slope`."""
    sin1, cos1 = sincos(y[0] + dt * slope[0])
    sin2, cos2 = sincos(y[1] + dt * slope[1])
    speed1, speed2 = y[2] + dt * slope[2], y[3] + dt * slope[3]
    m11, m12, m22 = 3.5 + cos2, 1.25 + 0.5 * cos2, 1.25  # The mass matrix.
    lower_weight = 0.5 * 9.8 * (sin1 * cos2 + cos1 * sin2)
    force1 = 0.5 * sin2 * speed2 * (speed2 + 2 * speed1) - 1.5 * 9.8 * sin1 - lower_weight
    force2 = torque - 0.5 * sin2 * speed1**2 - lower_weight
    scale = 1 / (m11 * m22 - m12**2)
    return speed1, speed2, scale * (m22 * force1 - m12 * force2), scale * (m11 * force2 - m12 * force1)


def _acrobot_step(state: Any, params: Any, action: int, rng: Any) -> Outcome:
    dt, torque = 0.2, -1.0 if action == 0 else 0.0 if action == 1 else 1.0
    y = state.theta1, state.theta2, state.theta1_dot, state.theta2_dot
    a = _acrobot_slope(y, y, 0.0, torque)
    b = _acrobot_slope(y, a, dt / 2, torque)
    c = _acrobot_slope(y, b, dt / 2, torque)
    d = _acrobot_slope(y, c, dt, torque)
    state.theta1 = _wrap(y[0] + dt / 6 * (a[0] + 2 * (b[0] + c[0]) + d[0]))
    state.theta2 = _wrap(y[1] + dt / 6 * (a[1] + 2 * (b[1] + c[1]) + d[1]))
    state.theta1_dot = _clip(y[2] + dt / 6 * (a[2] + 2 * (b[2] + c[2]) + d[2]), -4 * math.pi, 4 * math.pi)
    state.theta2_dot = _clip(y[3] + dt / 6 * (a[3] + 2 * (b[3] + c[3]) + d[3]), -9 * math.pi, 9 * math.pi)
    swung_up = -sincos(state.theta1)[1] - sincos(state.theta1 + state.theta2)[1] > 1.0
    return (0.0 if swung_up else -1.0), swung_up


def _acrobot_observe(state: Any, params: Any, obs: Any) -> None:
    obs[1], obs[0] = sincos(state.theta1)
    obs[3], obs[2] = sincos(state.theta2)
    obs[4], obs[5] = state.theta1_dot, state.theta2_dot


# MountainCar (Moore, 1990): a weak car in a valley, with a wall on the left that stops it dead.


def _car_reset(state: Any, params: Any, rng: Any) -> None:
    state.position, state.velocity = _draw(rng, params.low, params.high), 0.0


@_helper
def _drive(state: Any, params: Any, push: float, goal: float) -> Any:
    velocity = _clip(state.velocity + (push - 0.0025 * sincos(3 * state.position)[1]), -0.07, 0.07)
    state.position = position = _clip(state.position + velocity, -1.2, 0.6)
    state.velocity = velocity = 0.0 if (position == -1.2) & (velocity < 0) else velocity
    return (position >= goal) & (velocity >= params.goal_velocity)


def _car_step(state: Any, params: Any, action: int, rng: Any) -> Outcome:
    return -1.0, _drive(state, params, -0.001 if action == 0 else 0.0 if action == 1 else 0.001, 0.5)


def _continuous_car_step(state: Any, params: Any, action: Any, rng: Any) -> Outcome:
    effort = action[0]
    arrived = _drive(state, params, 0.0015 * _clip(effort, -1.0, 1.0), 0.45)
    return (100.0 if arrived else 0.0) - 0.1 * effort**2, arrived


def _car(step: Any, action_space: spaces.Space[Any], max_episode_steps: int) -> dict[str, Any]:
    return {
        "reset": _car_reset,
        "step": step,
        "observation_space": spaces.Box(
            np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32)
        ),
        "action_space": action_space,
        "state": {"position": 0.0, "velocity": 0.0},
        "params": {"goal_velocity": 0.0, "low": -0.6, "high": -0.4},
        "reset_options": ["low", "high"],
        "max_episode_steps": max_episode_steps,
    }


#: The arguments of `CompiledEnv` for each built-in env, by id.
BUILT_IN: dict[str, dict[str, Any]] = {
    "shmvec/CartPole-v1": {
        "reset": _upright_reset,
        "step": _upright_step,
        "observe": _cartpole_observe,
        "observation_space": _within(2 * _TRACK, math.inf, 2 * _TILT, math.inf),
        "action_space": spaces.Discrete(2),
        "state": {"x": 0.0, "x_dot": 0.0, "theta": 0.0, "theta_dot": 0.0, "fallen": 0.0},
        "params": {"sutton_barto_reward": False, "low": -0.05, "high": 0.05},
        "reset_options": ["low", "high"],
        "max_episode_steps": 500,
    },
    "shmvec/Pendulum-v1": {
        "reset": _pendulum_reset,
        "step": _pendulum_step,
        "observe": _pendulum_observe,
        "observation_space": _within(1, 1, 8),
        "action_space": _within(2),
        "state": {"theta": 0.0, "theta_dot": 0.0},
        "params": {"g": 10.0, "x_init": math.pi, "y_init": 1.0},
        "reset_options": ["x_init", "y_init"],
        "max_episode_steps": 200,
    },
    "shmvec/Acrobot-v1": {
        "reset": _acrobot_reset,
        "step": _acrobot_step,
        "observe": _acrobot_observe,
        "observation_space": _within(1, 1, 1, 1, 4 * math.pi, 9 * math.pi),
        "action_space": spaces.Discrete(3),
        "state": {"theta1": 0.0, "theta2": 0.0, "theta1_dot": 0.0, "theta2_dot": 0.0},
        "params": {"low": -0.1, "high": 0.1},
        "reset_options": ["low", "high"],
        "max_episode_steps": 500,
    },
    "shmvec/MountainCar-v0": _car(_car_step, spaces.Discrete(3), 200),
    "shmvec/MountainCarContinuous-v0": _car(_continuous_car_step, _within(1), 999),
}
