"""The Python around the simulator, in Gymnasium's v5 locomotion envs.

Weights and ranges meet numpy's scalars in the stock order, so any type of argument gives the stock result.
"""

from collections.abc import Callable
from functools import partial
from math import hypot
from typing import Any

import numpy as np
from numpy import concatenate, ndarray, square

from shmvec.envs.accelerate.known import Known, accelerates, find
from shmvec.envs.accelerate.methods import Methods
from shmvec.envs.accelerate.ufuncs import clip

Step = tuple[Any, Any, Any, bool, dict[str, Any]]

_SKIPPED = (
    "_get_obs",
    "_get_rew",
    "_step_mujoco_simulation",
    "control_cost",
    "do_simulation",
    "state_vector",
)
_sum = np.add.reduce


def _known(name: str, properties: list[str], digest: str) -> Known:
    return Known(f"gymnasium.envs.mujoco.{name}", ["step", "dt", *_SKIPPED, *properties], [digest])


CHEETAH = _known("half_cheetah_v5:HalfCheetahEnv", [], "9018c6275e75")
HOPPER = _known("hopper_v5:HopperEnv", ["healthy_reward", "is_healthy"], "8bc5c229b224")
WALKER = _known("walker2d_v5:Walker2dEnv", ["healthy_reward", "is_healthy"], "c93154e96221")
ANT = _known(
    "ant_v5:AntEnv", ["healthy_reward", "is_healthy", "contact_forces", "contact_cost"], "1e564ee869a3"
)
HUMANOID = _known("humanoid_v5:HumanoidEnv", ["healthy_reward", "is_healthy", "contact_cost"], "b34b11b4da18")


class _Simulation:
    """Views of an env's model and data, which are slow to ask for, and scratch for its state vector."""

    def __init__(self, env: Any) -> None:
        self.model, self.data, self.options = env.model, env.data, env.model.opt
        self.qpos, self.qvel, self.ctrl = env.data.qpos, env.data.qvel, env.data.ctrl
        self.action_shape = (env.model.nu,)
        self.state = np.empty(len(self.qpos) + len(self.qvel))
        self.position, self.velocity = np.split(self.state, [len(self.qpos)])
        self.state_without_x = self.state[1:]
        # A wrapper may patch its env at any time, and that adds an attribute.
        self.attribute_count = len(vars(env))
        self.is_stock = vars(env).keys().isdisjoint(_SKIPPED)


def _locomotion(locate: Callable[[Any, _Simulation], Any], score: Callable[..., Step]) -> Methods:
    """A `step`, from `locate(env, sim)` and `score(env, sim, action, velocity)`, which gives its result."""
    mujoco = find("gymnasium.envs.mujoco.mujoco_env:mujoco")
    sim: Any = None

    def step(self: Any, action: Any) -> Any:
        nonlocal sim
        model, data, frames = self.model, self.data, self.frame_skip
        if (
            sim is None
            or sim.data is not data
            or sim.model is not model
            or sim.attribute_count != len(self.__dict__)
        ):
            sim = _Simulation(self)
        if not (
            sim.is_stock
            and type(frames) is int
            and type(action) is ndarray
            and action.shape == sim.action_shape
        ):
            return type(self).step(self, action)
        start = locate(self, sim)
        sim.ctrl[...] = action
        mujoco.mj_step(model, data, frames)
        mujoco.mj_rnePostConstraint(model, data)
        result = score(self, sim, action, (locate(self, sim) - start) / (sim.options.timestep * frames))
        if self.render_mode == "human":
            self.render()
        return result

    return {"step": step}


@accelerates(CHEETAH)
def _cheetah(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    return _locomotion(_x_position, _score_cheetah)


@accelerates(HOPPER)
def _hopper(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    return _locomotion(_x_position, partial(_score_planar, _is_hopper_healthy))


@accelerates(WALKER)
def _walker(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    return _locomotion(_x_position, partial(_score_planar, lambda env, sim: env.is_healthy))


@accelerates(ANT)
def _ant(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    return _locomotion(lambda env, sim: sim.data.body(env._main_body).xpos[:2].copy(), _score_ant)


@accelerates(HUMANOID)
def _humanoid(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    module = find("gymnasium.envs.mujoco:humanoid_v5")
    return _locomotion(lambda env, sim: module.mass_center(sim.model, sim.data), _score_humanoid)


def _x_position(env: Any, sim: _Simulation) -> Any:
    return sim.qpos[0]


def _score_cheetah(env: Any, sim: _Simulation, action: Any, velocity: Any) -> Step:
    qpos = sim.position[...] = sim.qpos
    sim.velocity[...] = sim.qvel
    obs = (sim.state_without_x if env._exclude_current_positions_from_observation else sim.state).copy()
    forward = env._forward_reward_weight * velocity
    effort = env._ctrl_cost_weight * _sum_of_squares(action)
    reward = forward - effort
    info = {"x_position": qpos[0], "x_velocity": velocity, "reward_forward": forward, "reward_ctrl": -effort}
    return obs, reward, False, False, info


def _score_planar(
    is_healthy: Callable[[Any, Any], Any], env: Any, sim: _Simulation, action: Any, velocity: Any
) -> Step:
    """Hopper and Walker2d differ only in what they call healthy."""
    qpos = sim.position[...] = sim.qpos
    clip(sim.qvel, -10.0, 10.0, sim.velocity)
    obs = (sim.state_without_x if env._exclude_current_positions_from_observation else sim.state).copy()
    forward = env._forward_reward_weight * velocity
    healthy = is_healthy(env, sim)
    survival = healthy * env._healthy_reward
    effort = env._ctrl_cost_weight * _sum_of_squares(action)
    reward = forward + survival - effort
    info = {
        "x_position": qpos[0],
        "z_distance_from_origin": qpos[1] - env.init_qpos[1],
        "x_velocity": velocity,
        "reward_forward": forward,
        "reward_ctrl": -effort,
        "reward_survive": survival,
    }
    return obs, reward, not healthy and env._terminate_when_unhealthy, False, info


def _is_hopper_healthy(env: Any, sim: _Simulation) -> Any:
    low, high = env._healthy_state_range
    if not (type(low) is type(high) is float):
        return env.is_healthy
    qpos = sim.qpos
    (z_low, z_high), (angle_low, angle_high) = env._healthy_z_range, env._healthy_angle_range
    high_enough, upright = z_low < qpos[1] < z_high, angle_low < qpos[2] < angle_high
    for value in qpos.tolist()[2:] + sim.qvel.tolist():
        if not low < value < high:
            return False
    return all((high_enough, upright))


def _score_ant(env: Any, sim: _Simulation, action: Any, velocity: Any) -> Step:
    qpos, qvel, forces = sim.qpos, sim.qvel, _clip(sim.data.cfrc_ext, env._contact_force_range)
    parts = [qpos[2:] if env._exclude_current_positions_from_observation else qpos, qvel]
    if env._include_cfrc_ext_in_observation:
        parts.append(forces[1:].ravel())
    x_velocity = velocity[0]
    forward = x_velocity * env._forward_reward_weight
    low, high = env._healthy_z_range
    state = concatenate((qpos, qvel))
    healthy = np.isfinite(state).all() and low <= state[2] <= high
    survival = healthy * env._healthy_reward
    effort = env._ctrl_cost_weight * _sum_of_squares(action)
    impact = env._contact_cost_weight * _sum(square(forces), None)
    reward = forward + survival - (effort + impact)
    info = {
        "x_position": qpos[0],
        "y_position": qpos[1],
        "distance_from_origin": _length(qpos[:2]),
        "x_velocity": x_velocity,
        "y_velocity": velocity[1],
        "reward_forward": forward,
        "reward_ctrl": -effort,
        "reward_contact": -impact,
        "reward_survive": survival,
    }
    return concatenate(parts), reward, not healthy and env._terminate_when_unhealthy, False, info


def _score_humanoid(env: Any, sim: _Simulation, action: Any, velocity: Any) -> Step:
    data, qpos, forces = sim.data, sim.qpos, sim.data.cfrc_ext
    parts = [qpos[2:] if env._exclude_current_positions_from_observation else qpos, sim.qvel]
    if env._include_cinert_in_observation is True:
        parts.append(data.cinert[1:].ravel())
    if env._include_cvel_in_observation is True:
        parts.append(data.cvel[1:].ravel())
    if env._include_qfrc_actuator_in_observation is True:
        parts.append(data.qfrc_actuator[6:])
    if env._include_cfrc_ext_in_observation is True:
        parts.append(forces[1:].ravel())
    x_velocity = velocity[0]
    forward = env._forward_reward_weight * x_velocity
    healthy = env.is_healthy
    survival = healthy * env._healthy_reward
    effort = env._ctrl_cost_weight * _sum(square(sim.ctrl))
    impact = _clip(env._contact_cost_weight * _sum(square(forces), None), env._contact_cost_range)
    reward = forward + survival - (effort + impact)
    info = {
        "x_position": qpos[0],
        "y_position": qpos[1],
        "tendon_length": data.ten_length.copy(),
        "tendon_velocity": data.ten_velocity.copy(),
        "distance_from_origin": _length(qpos[:2]),
        "x_velocity": x_velocity,
        "y_velocity": velocity[1],
        "reward_survive": survival,
        "reward_forward": forward,
        "reward_ctrl": -effort,
        "reward_contact": -impact,
    }
    return concatenate(parts), reward, not healthy and env._terminate_when_unhealthy, False, info


def _sum_of_squares(vector: Any) -> Any:
    """`np.sum(np.square(vector))`. Right after a simulator has run, scalars cost less than two ufuncs do."""
    # Under 8 numbers, numpy adds from left to right. It is left to warn of an overflow in its own words.
    if not (0 < len(vector) < 8 and vector.dtype.char in "fd" and hypot(*vector.tolist()) < 1e18):
        return _sum(square(vector))
    total = vector[0]
    total *= total
    for index in range(1, len(vector)):
        value = vector[index]
        total += value * value
    return total


def _clip(values: Any, bounds: Any) -> Any:
    low, high = bounds
    if type(low) is type(high) is float and type(values) in (ndarray, np.float64):
        return clip(values, low, high)
    return np.clip(values, low, high)


def _length(vector: Any) -> Any:
    # As `np.linalg.norm` does it: BLAS may fuse the multiply and the add, which Python would not.
    return np.sqrt(vector.dot(vector))
