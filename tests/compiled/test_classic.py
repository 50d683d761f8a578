"""The built-in envs against Gymnasium's."""

import re

import gymnasium as gym
import numba
import numpy as np
import pytest
from llvmlite import binding
from scipy import stats

import shmvec
from shmvec import CompiledEnv, Pool, make_vec
from shmvec.compiled.classic import BUILT_IN
from tests.support import assert_same

#: For one step from the same state, both absolute and relative.
TOLERANCE = 1e-6
#: Each env's fields, with ranges that reach its walls, its speed limits and its goal.
STATES = {
    "CartPole-v1": {"x": (-2.5, 2.5), "x_dot": (-3, 3), "theta": (-0.25, 0.25), "theta_dot": (-3, 3)},
    "Pendulum-v1": {"theta": (-80, 80), "theta_dot": (-8, 8)},
    "Acrobot-v1": {
        "theta1": (-np.pi, np.pi),
        "theta2": (-np.pi, np.pi),
        "theta1_dot": (-4 * np.pi, 4 * np.pi),
        "theta2_dot": (-9 * np.pi, 9 * np.pi),
    },
    "MountainCar-v0": {"position": (-1.2, 0.6), "velocity": (-0.07, 0.07)},
    "MountainCarContinuous-v0": {"position": (-1.2, 0.6), "velocity": (-0.07, 0.07)},
}
SETTINGS = [
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("Pendulum-v1", {"g": 3.7}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.03}),
]
each_env = pytest.mark.parametrize("name", STATES)


def inline(name, count, mode="NextStep", **settings):
    options = {"num_workers": 0, "autoreset_mode": mode}
    return make_vec(f"shmvec/{name}", count, vector_kwargs=options, **settings)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=TOLERANCE, atol=TOLERANCE)


@pytest.mark.parametrize(("name", "settings"), [(name, {}) for name in STATES] + SETTINGS)
def test_a_step_agrees_with_gymnasium(name, settings):
    count, rng = 1003, np.random.default_rng(0)
    states = rng.uniform(*zip(*STATES[name].values(), strict=True), (count, len(STATES[name])))
    theirs = gym.make(name, **settings).unwrapped
    with inline(name, count, **settings) as envs:
        envs.reset()
        for field, column in zip(STATES[name], states.T, strict=True):
            envs.set_attr(field, list(column))
        envs.action_space.seed(0)
        actions = envs.action_space.sample()
        actions = 1.5 * actions if actions.dtype.kind == "f" else actions  # Some are out of bounds.
        obs, rewards, terminated, truncated, infos = envs.step(actions)
        after = np.array([envs.get_attr(field) for field in STATES[name]]).T
    want = []
    for env in range(count):
        theirs.reset()
        theirs.state = states[env]
        want_obs, want_reward, want_terminated, *_ = theirs.step(actions[env])
        want.append([*want_obs, want_reward, *theirs.state, want_terminated])
    assert_close(np.column_stack([obs, rewards, after, terminated]), want)
    assert terminated.any() == (name != "Pendulum-v1")
    assert not truncated.any() and infos == {}


@each_env
def test_an_episode_follows_gymnasium_to_its_end(name):
    """Gymnasium is put on the same state before each step, since a swinging arm amplifies rounding."""
    mine, theirs = CompiledEnv.builtin(f"shmvec/{name}")(), gym.make(name)
    mine.reset(seed=1), theirs.reset(), theirs.action_space.seed(1)
    flags, got, want = [False], [], []
    while not any(flags):
        theirs.unwrapped.state = np.array([getattr(mine, field) for field in STATES[name]])
        action = theirs.action_space.sample()
        obs, reward, *flags, _ = mine.step(action)
        want_obs, want_reward, *want_flags, _ = theirs.step(action)
        got.append([*obs, reward])
        want.append([*want_obs, want_reward])
        assert flags == want_flags
    assert_close(got, want)


@each_env
@pytest.mark.parametrize("with_options", [False, True])
def test_start_states_have_gymnasiums_distribution(name, with_options):
    options = {"x_init": 0.5, "y_init": 2} if name == "Pendulum-v1" else {"low": 0.01, "high": 0.2}
    options = options if with_options else None
    theirs = gym.make(name).unwrapped
    theirs.reset(seed=0)
    want = np.array([theirs.reset(options=options)[0] for _ in range(2000)])
    with inline(name, 2000) as envs:
        got, _ = envs.reset(seed=0, options=options)
    assert stats.ks_2samp(got, want, method="asymp").pvalue.min() > 1e-3
    varied = want.std(axis=0) > 0
    correlations = (np.corrcoef(sample[:, varied].T) for sample in (got, want))
    np.testing.assert_allclose(*correlations, atol=0.12)


@each_env
def test_spaces_and_specs_are_gymnasiums(name):
    theirs = gym.make(name)
    with inline(name, 3) as envs:
        assert envs.single_observation_space == theirs.observation_space
        assert envs.single_action_space == theirs.action_space
        assert envs.spec.id == f"shmvec/{name}"
        assert envs.spec.max_episode_steps == theirs.spec.max_episode_steps
        assert envs.spec.reward_threshold == theirs.spec.reward_threshold


@each_env
def test_a_row_does_not_depend_on_its_place_in_a_vector(name):
    factory = CompiledEnv.builtin(f"shmvec/{name}")
    serial = gym.vector.SyncVectorEnv([factory] * 19)
    serial.action_space.seed(0)
    with inline(name, 19) as envs:
        assert_same(envs.reset(seed=4), serial.reset(seed=4))
        for _ in range(40):
            actions = serial.action_space.sample()
            assert_same(envs.step(actions), serial.step(actions))


@pytest.mark.parametrize(
    ("name", "role"), [(name, "step") for name in BUILT_IN] + [("shmvec/Acrobot-v1", "observe")]
)
def test_the_inner_loop_is_vectorised(name, role):
    cached = getattr(shmvec.CompiledEnv.builtin(name)._loops, role)
    (signature,) = cached.signatures
    fresh = numba.njit(signature)(cached.py_func)  # Code from the disk cache cannot be inspected.
    assert re.search(r"fmul <\d+ x double>", fresh.inspect_llvm(signature))
    if binding.get_host_cpu_features().get("avx2"):
        assert re.search(r"vmulpd\s.*%[yz]mm", fresh.inspect_asm(signature))


def test_sincos_is_as_exact_as_it_claims():
    rng = np.random.default_rng(0)
    for x in (*rng.uniform(-7, 7, 3000), *rng.uniform(-1e6, 1e6, 3000), *(np.pi / 4 * np.arange(-9, 9))):
        sin, cos = shmvec.sincos(x)
        assert max(abs(sin - np.sin(x)), abs(cos - np.cos(x))) <= 3e-16
    assert np.isnan([shmvec.sincos(np.nan), shmvec.sincos(np.inf)]).all()


def test_make_vec_takes_limits_wrappers_and_its_own_spec():
    def first_truncation(envs):
        with envs:
            envs.reset()
            return next((t for t in range(1, 300) if envs.step(np.zeros((2, 1)))[3].all()), None)

    assert first_truncation(inline("Pendulum-v1", 2, max_episode_steps=-1)) is None
    assert first_truncation(envs := inline("Pendulum-v1", 2, max_episode_steps=7)) == 7
    assert first_truncation(make_vec(envs.spec)) == 7
    with pytest.warns(UserWarning, match="far slower"):
        wrapped = inline("Pendulum-v1", 2, wrappers=[lambda env: gym.wrappers.TimeLimit(env, 3)])
    assert first_truncation(wrapped) == 3


def test_bad_ids_and_settings_are_refused():
    with pytest.raises(gym.error.NameNotFound, match="choose from shmvec/CartPole-v1"):
        make_vec("shmvec/CartPole-v9", 2)
    with pytest.raises(TypeError, match=r"unknown setting 'gravity'.*'g'"):
        make_vec("shmvec/Pendulum-v1", 2, gravity=1.0)
    with pytest.raises(ValueError, match="max_episode_steps must be an integer from 1"):
        make_vec("shmvec/Pendulum-v1", 2, max_episode_steps=0)
    with pytest.raises(ValueError, match="draw nothing"):
        make_vec("shmvec/Pendulum-v1", 2, render_mode="human")


def test_workers_are_started_only_where_they_pay():
    factory = CompiledEnv.builtin("shmvec/Acrobot-v1")
    with Pool([factory] * 16) as pool:
        assert pool.worker_pids == []
    assert factory.default_workers(10**7, cores=4) == 4
    assert factory.default_workers(10**7, cores=1) == 0


@each_env
def test_bounds_that_gymnasium_refuses_are_refused(name):
    bad = [{"low": 0.2}, {"low": 1, "high": -1}, {"high": np.inf}, {"low": np.nan}]
    good = {"low": 0.0, "high": 0.0}
    if name == "Pendulum-v1":
        bad, good = [{"x_init": -1}, {"y_init": -1}, {"x_init": np.inf}, {"y_init": np.nan}], {"y_init": 0.0}
    for options in bad:
        with pytest.raises((ValueError, OverflowError)):
            gym.make(name).reset(options=options)
        with inline(name, 2) as envs, pytest.raises(ValueError, match="must be finite, with low <= high"):
            envs.reset(options=options)
    with inline(name, 2) as envs:
        assert not envs.reset(options=good)[0][:, -1].any()


@pytest.mark.filterwarnings("ignore:.*already returned terminated")
@pytest.mark.parametrize("sutton_barto_reward", [False, True])
def test_cartpole_is_paid_as_in_gymnasium_after_it_has_fallen(sutton_barto_reward):
    mine = CompiledEnv.builtin("shmvec/CartPole-v1")(sutton_barto_reward=sutton_barto_reward)
    theirs = gym.make("CartPole-v1", sutton_barto_reward=sutton_barto_reward).unwrapped
    for angles in (0, 1, 1, 0, 1), (1, 1):  # It may be stood up again, and may start fallen.
        mine.reset(), theirs.reset()
        for angle in angles:
            mine.theta = theirs.state[2] = angle
            assert mine.step(0)[1:3] == theirs.step(0)[1:3]
