import copy
import pickle
from math import inf, nan

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmvec.envs.accelerate import accelerate
from tests.accelerate.harness import Twins

quick = settings(max_examples=12)

SPECIAL = [0.0, -0.0, nan, inf, -inf, 1e-30, 1e19, -1e200]
numbers = st.floats(-3, 3) | st.sampled_from([*SPECIAL, 0, 2, True, np.float32(0.3), np.float64(0.7)])
ranges = st.tuples(numbers, numbers) | st.sampled_from([(-inf, inf), (-100, 100), [-0.5, 1.3], (-0.0, 0.0)])
flags = st.sampled_from([True, False, 1, 0])

COMMON = {
    "frame_skip": st.sampled_from([1, 2, 5, np.int64(3)]),
    "forward_reward_weight": numbers,
    "ctrl_cost_weight": numbers,
    "reset_noise_scale": st.sampled_from([0.0, 0.3]),
    "exclude_current_positions_from_observation": flags,
}
HEALTH = COMMON | {"healthy_reward": numbers, "terminate_when_unhealthy": flags, "healthy_z_range": ranges}
CONTACT = HEALTH | {"contact_cost_weight": numbers, "include_cfrc_ext_in_observation": flags}
ARGUMENTS = {
    "HalfCheetah": COMMON | {"xml_file": st.sampled_from(["swimmer.xml", "ant.xml"])},
    "Hopper": HEALTH
    | {"healthy_angle_range": ranges, "healthy_state_range": ranges | st.just((np.full(10, -2.0), 2.0))},
    "Walker2d": HEALTH | {"healthy_angle_range": ranges, "xml_file": st.just("walker2d.xml")},
    "Ant": CONTACT
    | {"main_body": st.sampled_from([2, "torso"]), "contact_force_range": ranges | st.just((None, 0.5))},
    "Humanoid": CONTACT
    | {"contact_cost_range": ranges}
    | {f"include_{part}_in_observation": flags for part in ("cinert", "cvel", "qfrc_actuator")},
}
every_env = pytest.mark.parametrize("name", ARGUMENTS)


@pytest.fixture(autouse=True)
def _keep_mujocos_log_out_of_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def physics(value):
    if isinstance(value, mujoco.MjData):
        return [getattr(value, name).tobytes() for name in ("qpos", "qvel", "ctrl", "cacc", "cfrc_ext")]


def make_twins(name, **arguments):
    twins = Twins(lambda: gym.make(f"{name}-v5", **arguments).unwrapped, [f"{name}Env"], physics)
    twins.reset(seed=0)
    return twins


def play(twins, steps, dtype=np.float32):
    rng = np.random.default_rng(0)
    for _ in range(steps):
        result = twins.step(rng.uniform(-1.5, 1.5, twins.plain.model.nu).astype(dtype))
    assert not isinstance(result, Exception)


@every_env
def test_the_defaults_through_episodes(name):
    Twins(lambda: gym.make(f"{name}-v5", max_episode_steps=60), [f"{name}Env"], physics).run(70)


@every_env
def test_any_arguments_and_actions(name):
    @quick
    @given(st.fixed_dictionaries({}, optional=ARGUMENTS[name]), st.data())
    def check(arguments, data):
        twins = make_twins(name, **arguments)
        for _ in range(2):
            play(twins, 4, data.draw(st.sampled_from([np.float32, np.float64, np.float16, np.int64])))
            action = np.linspace(-1, 1, twins.plain.model.nu, dtype=data.draw(st.sampled_from("fd")))
            with np.errstate(over="ignore"):
                action[-1] = data.draw(st.sampled_from(SPECIAL))
            twins.step(action)
            twins.reset()

    check()


@every_env
def test_odd_actions(name):
    twins = make_twins(name)
    good = np.linspace(-1, 1, twins.plain.model.nu)
    dtypes = [bool, np.int8, np.longdouble, np.complex64, ">f4", object, str]
    for action in [
        *(good.astype(dtype) for dtype in dtypes),
        *(good.tolist(), tuple(good), np.ma.masked_less(good, 0), good[1:], good[None], good[:1], 0.5, None),
    ]:
        twins.step(action)
    twins.do(lambda env: env.step(good[::-1]))


@every_env
@pytest.mark.parametrize("field", ["qpos", "qvel"])
def test_special_states(name, field, monkeypatch):
    """MuJoCo would reset these, so they are put in after it has run."""
    twins, step = make_twins(name), mujoco.mj_step
    for value in [*SPECIAL, 10.0, -10.5, 100.0]:
        for index in (0, 1, 2, -1):

            def step_and_spoil(model, data, nstep, index=index, value=value):
                step(model, data, nstep)
                getattr(data, field)[index] = value

            monkeypatch.setattr(mujoco, "mj_step", step_and_spoil)
            twins.reset()
            play(twins, 1)


def swap_model(env):
    env.model = copy.copy(env.model)
    env.model.opt.timestep /= 2


@every_env
def test_changed_state_takes_effect(name):
    twins = make_twins(name)
    for change in [
        lambda env: setattr(env, "_ctrl_cost_weight", 7.0),
        lambda env: setattr(env, "frame_skip", 2),
        lambda env: setattr(env, "_exclude_current_positions_from_observation", False),
        lambda env: setattr(env.model.opt, "timestep", 0.001),
        lambda env: setattr(env, "data", mujoco.MjData(env.model)),
        swap_model,
        lambda env: setattr(env, "control_cost", lambda action: 3.0),
        lambda env: delattr(env, "control_cost"),
        lambda env: setattr(env, "_get_obs", lambda: np.ones(2)),
    ]:
        play(twins, 2)
        twins.do(change)
    play(twins, 2)


class Window:
    frames = 0

    def render(self, mode):
        self.frames += mode == "human"


@every_env
def test_human_mode_renders_each_step(name):
    env = gym.make(f"{name}-v5", render_mode="human").unwrapped
    env.mujoco_renderer = Window()
    assert accelerate([env]) == [(f"{name}Env",)]
    env.step(env.action_space.sample())
    assert env.mujoco_renderer.frames == 1


def test_copies_step_their_own_simulation():
    twins = make_twins("Hopper")
    play(twins, 3)
    for clone in (copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))):
        assert len(twins.do(lambda env, clone: clone(env).step(np.ones(3)), clone)) == 5


def test_other_versions_and_subclasses_run_as_they_are():
    class Mine(type(gym.make("Hopper-v5").unwrapped)):
        pass

    with pytest.warns(DeprecationWarning, match="out of date"):
        assert accelerate([Mine(), gym.make("Hopper-v4").unwrapped]) == [(), ()]
