"""Gymnasium's Pendulum, on Python floats. They round as float64 does, and cost a fraction of numpy's."""

from math import isfinite, pi
from typing import Any

import numpy as np
from numpy import ndarray

from shmvec.envs.accelerate.known import Known, accelerates
from shmvec.envs.accelerate.methods import Methods
from shmvec.envs.accelerate.ufuncs import clip

_MODULE = "gymnasium.envs.classic_control.pendulum"

PENDULUM = Known(
    f"{_MODULE}:PendulumEnv",
    ["step", "_get_obs", f"{_MODULE}:angle_normalize"],
    ["10bc13013804", "b26bbca4d6e8"],
)

_NUMBERS = {float, int, np.float64}


@accelerates(PENDULUM)
def _pendulum(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    return {"step": _step}


def _step(self: Any, u: Any) -> Any:
    state, mass, length, gravity, dt = self.state, self.m, self.l, self.g, self.dt
    max_torque, max_speed = self.max_torque, self.max_speed
    if not (
        type(u) is type(state) is ndarray
        and u.shape == (1,)
        and state.shape == (2,)
        and u.dtype.char in "fd"
        and state.dtype.char == "d"
        and {type(mass), type(length), type(gravity), type(dt), type(max_torque), type(max_speed)} <= _NUMBERS
        and 1e-9 < mass < 1e9
        and 1e-9 < length < 1e9
        and 0 < max_speed < 1e9
        and self.render_mode != "human"
        and "_get_obs" not in self.__dict__
    ):
        return type(self).step(self, u)
    angle, speed = state.tolist()
    if not abs(angle) + abs(speed) < 1e100:
        return type(self).step(self, u)
    # The torque stays numpy's, since its dtype and numpy's version decide how its terms are rounded.
    within = type(max_torque) is float and -max_torque < u.item() < max_torque
    torque = u[0] if within else clip(u, -max_torque, max_torque)[0]
    effort, push = float(0.001 * torque**2), float(3.0 / (mass * length**2) * torque)
    cost = ((angle + pi) % (2 * pi) - pi) ** 2 + 0.1 * speed**2 + effort
    speed += (3 * gravity / (2 * length) * float(np.sin(angle)) + push) * dt
    if not -max_speed < speed < max_speed and isfinite(speed):
        speed = float(max_speed if speed > 0 else -max_speed)
    angle += speed * dt
    if not isfinite(angle + cost):
        return type(self).step(self, u)
    self.last_u, self.state = torque, np.array([angle, speed])
    return np.array([np.cos(angle), np.sin(angle), speed], np.float32), np.float64(-cost), False, False, {}
