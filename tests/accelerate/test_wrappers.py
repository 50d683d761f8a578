"""Gymnasium's wrappers and Pendulum, accelerated and plain. tests/legacy runs this file too."""

import contextlib
import copy
import functools
import sys
import time
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

from shmvec.envs.accelerate import accelerate
from tests.accelerate import stacks
from tests.accelerate.harness import Twins
from tests.accelerate.stacks import OLD, Awkward, as_made, awkward, control_stack, layer, pick

CONTROL = [
    "TransformReward", "NormalizeReward", "TransformObservation", "NormalizeObservation", "ClipAction",
    "RecordEpisodeStatistics", "FlattenObservation", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker",
]  # fmt: skip


def pendulum():
    return control_stack(gym.make("Pendulum-v1", max_episode_steps=30))


def play(twins, steps, seed, chance, form):
    rng, shape = np.random.default_rng(seed), twins.plain.action_space.shape
    twins.reset(seed=seed)
    for _ in range(steps):
        with np.errstate(all="ignore"):
            action = form(awkward(rng, shape, float, chance))
        result = twins.step(action)
        if isinstance(result, tuple) and (result[2] or result[3]) and rng.random() < 0.9:
            twins.reset()


def test_the_usual_stack_is_accelerated_from_top_to_bottom():
    twins = Twins(pendulum, [*CONTROL, "PendulumEnv"])
    assert list(twins.accelerated) == [*CONTROL, "PendulumEnv"]
    assert isinstance(twins.step(np.zeros(1)), gym.error.ResetNeeded)
    twins.run(100)


def test_the_usual_steps_stay_out_of_the_stock_code():
    """Or a guard that always fails would pass every other test."""
    env = pendulum()
    accelerate([env])
    env.reset(seed=0)
    for _ in range(3):
        env.step(np.ones(1, np.float32))
    called = set()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_qualname))
    try:
        env.step(np.ones(1, np.float32))
    finally:
        sys.setprofile(None)
    assert "_standardizer.<locals>.standardize" in called
    slow = (
        "RunningMeanStd.update",
        "_wrapfunc",
        "PendulumEnv.step",
        "_flatten_box_multibinary",
        "TimeLimit.step",
    )
    assert not called & {*slow, "RecordEpisodeStatistics.step"}


@settings(max_examples=120)
@given(
    stacks.ENVS, st.lists(stacks.WRAPPERS, min_size=1, max_size=5), stacks.ACTION_FORMS, st.integers(0, 99)
)
def test_random_stacks(arguments, chosen, form, seed):
    def make():
        env = Awkward(**copy.deepcopy(arguments))
        for wrap, *rest in chosen:
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                env = wrap(env, *rest)  # Not every wrapper fits every space.
        return env

    play(Twins(make), 12, seed, arguments["chance"], form)


@pytest.mark.parametrize("dtype", "efdBl")
@pytest.mark.parametrize("reward_type", stacks.REWARD_TYPES[:5])
def test_long_runs_of_the_normalisers(dtype, reward_type):
    def make():
        env = Awkward(spaces.Box(0, 9, (2, 9), dtype), reward_type)
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))

    Twins(make, ["NormalizeReward", "NormalizeObservation"]).run(60)


@pytest.mark.parametrize("special", stacks.SPECIAL)
@pytest.mark.parametrize("dtype", "fd")
def test_each_special_value_after_ordinary_ones(special, dtype):
    class Spiked(Awkward):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            if action[0] == 2:
                with np.errstate(all="ignore"):
                    obs[0] = reward = special
            return obs, reward, *rest

    twins = Twins(lambda: control_stack(Spiked(spaces.Box(0, 9, (3,), dtype))), CONTROL[:7])
    twins.run(3)
    for action in [2.0, 0.0], [0.0, special], [0.0, 0.0]:
        twins.step(np.array(action))


_PARAMETERS = st.dictionaries(
    pick(["g", "m", "l", "dt", "max_speed", "max_torque"]),
    st.floats(0.01, 20) | pick([0, 0.0, 3, -1.5, 1e300, np.inf, np.nan, np.float32(0.7), np.float64(1.1)]),
    max_size=2,
)


@settings(max_examples=60)
@given(_PARAMETERS, pick([0, 0.1]), stacks.ACTION_FORMS, st.integers(0, 99))
def test_pendulum(parameters, chance, form, seed):
    twins = Twins(lambda: gym.make("Pendulum-v1").unwrapped, ["PendulumEnv"])
    twins.do(lambda env: vars(env).update(parameters))
    play(twins, 25, seed, chance, form)


@pytest.mark.parametrize("dtype", "fd")
def test_pendulum_rounds_alike_for_thousands_of_steps(dtype):
    fast, plain = envs = [gym.make("Pendulum-v1").unwrapped for _ in range(2)]
    accelerate([fast])
    for env in envs:
        env.reset(seed=1)
    for action in np.random.default_rng(0).normal(0.5, 1.5, (5000, 1)).astype(dtype):
        (obs, reward, *_), (plain_obs, plain_reward, *_) = fast.step(action), plain.step(action)
        assert (obs.tobytes(), reward, *fast.state) == (plain_obs.tobytes(), plain_reward, *plain.state)


def test_the_other_wrappers():
    def make():
        env = as_made(Awkward(spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Box(0, 1)]))), 7)
        env = wrappers.RescaleAction(wrappers.FlattenObservation(env), -1, 1)
        return (
            env
            if OLD
            else wrappers.TransformAction(wrappers.ClipReward(env, -1, 1), stacks.clipper(0, 1), None)
        )

    Twins(
        make, ["FlattenObservation", *(["RescaleAction"] if OLD else ["ClipReward", "TransformAction"])]
    ).run(40)


FUNCTION = "f" if OLD else "func"
CHANGES = [
    ("NormalizeObservation", "epsilon", 0.5),
    ("NormalizeObservation", "update_running_mean", False),
    ("NormalizeObservation", "obs_rms.mean", np.arange(3.0)),
    ("NormalizeObservation", "obs_rms.var", np.float32(2)),
    ("NormalizeObservation", "obs_rms.count", 7),
    ("NormalizeObservation", "obs_rms.count", 1e9),
    ("NormalizeObservation", "obs_rms.update", lambda batch: None),
    ("NormalizeObservation", "obs_rms.update_from_moments", lambda *moments: None),
    ("NormalizeObservation", "normalize" if OLD else "observation", np.negative),
    ("NormalizeReward", "gamma", 0.1),
    ("NormalizeReward", "epsilon", -1e9),
    ("NormalizeReward", "update_running_mean", False),
    ("NormalizeReward", "return_rms.var", np.float64(0)),
    ("NormalizeReward", "return_rms.mean", np.ones(1)),
    ("NormalizeReward", "return_rms.update", lambda batch: None),
    ("NormalizeReward", "returns" if OLD else "discounted_reward", 3.0),
    ("NormalizeReward", "normalize", np.negative),
    ("TransformReward", FUNCTION, np.negative),
    ("TransformObservation", FUNCTION, np.negative),
    ("ClipAction", "func", np.negative),
    ("FlattenObservation", "func", np.negative),
    ("FlattenObservation", "env", Awkward()),
    ("RecordEpisodeStatistics", "episode_returns", np.ones(1)),
    ("TimeLimit", "_max_episode_steps", 7),
    ("TimeLimit", "env", Awkward()),
    ("OrderEnforcing", "_has_reset", False),
    ("OrderEnforcing", "env", Awkward()),
    ("OrderEnforcing", "step", lambda action: (np.ones(3), 1, False, False, {})),
    ("PassiveEnvChecker", "step", lambda action: (np.ones(3), 1, False, False, {})),
    ("PassiveEnvChecker", "checked_step", False),
    ("PendulumEnv", "step", lambda action: [np.ones(3), 1, False, False, {}]),
    ("PendulumEnv", "_get_obs", lambda: np.ones(3)),
    ("PendulumEnv", "state", (0.1, 0.2)),
    ("PendulumEnv", "state", np.array([1e200, 0])),
    ("PendulumEnv", "action_space.high", np.zeros(1, np.float32)),
    ("PendulumEnv", "action_space.low", None),
    ("PendulumEnv", "action_space", spaces.Box(0, 0.1)),
    ("PendulumEnv", "observation_space", spaces.Box(0, 1, (3,), np.float64)),
]


@pytest.mark.parametrize(
    ("name", "path", "value"), CHANGES, ids=[f"{name}.{path}" for name, path, _ in CHANGES]
)
def test_a_later_change_takes_effect(name, path, value):
    def change(env):
        *owners, attribute = path.split(".")
        own = copy.deepcopy(value)
        if isinstance(own, Awkward):
            own.reset(seed=0)
        setattr(functools.reduce(getattr, owners, layer(env, name)), attribute, own)

    twins = Twins(pendulum, CONTROL)
    twins.run(4)
    assert twins.do(change) is None
    for action in np.linspace(-3, 3, 4, dtype=np.float32):
        twins.step(action[None])
    twins.reset()


def test_a_clipping_function_sees_its_variables_change():
    limit = 0.1
    twins = Twins(
        lambda: wrappers.TransformReward(Awkward(), lambda r: np.clip(r, limit, 99)), ["TransformReward"]
    )
    twins.run(2)
    limit = 98
    assert twins.step(np.zeros(2))[1] == 98


def test_a_clipping_function_may_import_and_warn():
    """C code, such as `time.strptime`, imports through the globals of the function that calls it."""

    def transform(value, parse=time.strptime):
        return np.clip(value / 0 + parse("7", "%H")[3], 0, 1)

    twins = Twins(lambda: stacks.transform_observation(pendulum(), transform), ["TransformObservation"])
    assert isinstance(twins.reset(seed=0), tuple)
