"""Which layers are left alone, and what copies of an accelerated env are. tests/legacy runs this file too."""

import copy
import functools
import inspect
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from shmvec.envs.accelerate import accelerate, known, restore
from shmvec.envs.accelerate.methods import is_fast
from shmvec.envs.access import layers
from tests.accelerate.harness import Twins, describe
from tests.accelerate.stacks import Awkward, as_made, control_stack

STATISTICS = sys.modules[type(wrappers.NormalizeReward(Awkward()).return_rms).__module__]
ACTION = np.ones(1, np.float32)


def normalised():
    return wrappers.NormalizeReward(gym.make("Pendulum-v1"))


def started(make=normalised):
    env = make()
    env.reset(seed=0)
    env.step(ACTION)
    return env


def next_steps(env):
    return describe([env.step(ACTION) for _ in range(3)])


def test_a_subclass_runs_as_it_is():
    own = type(
        "NormalizeReward", (wrappers.NormalizeReward,), {"__module__": wrappers.NormalizeReward.__module__}
    )
    twins = Twins(lambda: wrappers.ClipAction(own(gym.make("Pendulum-v1"))), ["ClipAction", "PendulumEnv"])
    assert "NormalizeReward" not in twins.accelerated
    twins.run(5)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (wrappers.NormalizeReward, "step"),
        (wrappers.NormalizeReward, "reset"),
        (gym.Wrapper, "step"),
        (STATISTICS.RunningMeanStd, "update"),
        (STATISTICS.RunningMeanStd, "update_from_moments"),
        (STATISTICS, "update_mean_var_count_from_moments"),
    ],
)
def test_a_patched_class_or_helper_runs_as_it_is(monkeypatch, owner, name):
    stock = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs)))
        assert "NormalizeReward" not in Twins(normalised, ["PendulumEnv"]).accelerated
    Twins(normalised, ["NormalizeReward"])


def test_code_that_is_not_what_its_file_says_runs_as_it_is(monkeypatch):
    function = STATISTICS.RunningMeanStd.update
    constants = tuple(-1 if constant == 0 else constant for constant in function.__code__.co_consts)
    monkeypatch.setattr(
        function, "__code__", function.__code__.replace(co_consts=constants, co_name="update2")
    )
    assert "NormalizeReward" not in Twins(normalised).accelerated


@pytest.mark.parametrize("name", ["step", "reset"])
def test_a_patched_instance_runs_as_it_is(name):
    env, other = normalised(), normalised()
    setattr(env, name, getattr(other, name))
    assert "NormalizeReward" not in accelerate([env])[0]
    restore(env)
    assert getattr(env, name).__self__ is other


def test_a_layer_whose_rule_fails_runs_as_it_is(monkeypatch):
    monkeypatch.setattr("shmvec.envs.accelerate.normalize.find", None)
    assert "NormalizeReward" not in Twins(normalised, ["PendulumEnv"]).accelerated


def test_a_flatten_that_the_user_registered_is_used():
    stock = spaces.flatten.dispatch(spaces.Box)
    spaces.flatten.register(spaces.Box, lambda space, value: -value)
    try:
        twins = Twins(lambda: wrappers.FlattenObservation(Awkward()))
        twins.run(2)
    finally:
        spaces.flatten.register(spaces.Box, stock)
    assert twins.accelerated == ()


def test_a_changed_upstream_wrapper_runs_as_it_is_but_a_changed_docstring_does_not_count(tmp_path):
    root = Path(gym.__file__).parent
    shutil.copytree(root, tmp_path / "gymnasium", ignore=shutil.ignore_patterns("assets", "img"))
    for cls, old, new in (
        (wrappers.NormalizeReward, "* self.gamma *", "* self.gamma**2 *"),
        (wrappers.TimeLimit, '"""Steps through', '"""Goes through'),
    ):
        file = tmp_path / "gymnasium" / Path(inspect.getfile(cls)).relative_to(root)
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
    script = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import gymnasium as gym\n"
        "from shmvec.envs.accelerate import accelerate\n"
        "print(*accelerate([gym.wrappers.NormalizeReward(gym.make('Pendulum-v1'))])[0])"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert printed.split() == ["TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "PendulumEnv"]


def test_a_watch_notices_a_later_patch(monkeypatch):
    accelerate([normalised()])
    watch = known.Watch()
    assert not watch.changed()
    monkeypatch.setattr(STATISTICS, "update_mean_var_count_from_moments", print)
    assert watch.changed()


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda env: pickle.loads(pickle.dumps(env)),
        lambda env: pickle.loads(cloudpickle.dumps(env)),
    ],
)
def test_a_copy_is_an_independent_stock_env(duplicate):
    env, expected = started(), next_steps(started())
    accelerate([env])
    twin = duplicate(env)
    assert not any(is_fast(value) for each in layers(twin) for value in vars(each).values())
    assert next_steps(twin) == expected
    assert next_steps(env) == expected
    assert accelerate([twin]) == accelerate([env])


def test_a_pickle_does_not_need_shmvec():
    env = started(lambda: wrappers.ClipAction(wrappers.NormalizeObservation(normalised())))
    accelerate([env])
    assert b"shmvec" not in cloudpickle.dumps(env)


def test_a_shallow_copy_has_its_own_counters():
    env = started(lambda: gym.make("Pendulum-v1"))
    accelerate([env])
    twin = copy.copy(env)
    twin.step(ACTION)
    assert (env._elapsed_steps, twin._elapsed_steps) == (1, 2)


def test_an_env_can_be_saved_and_put_back_by_its_dict():
    env = started().unwrapped
    accelerate([env])
    saved, expected = copy.deepcopy(vars(env)), next_steps(env)
    vars(env).update(saved)
    assert next_steps(env) == expected
    env.reset(seed=0)
    env.step(ACTION)
    assert next_steps(env) == expected


def test_an_env_can_be_copied_by_its_dict():
    env = started().unwrapped
    accelerate([env])
    twin = object.__new__(type(env))
    vars(twin).update(copy.deepcopy(vars(env), {id(env): twin}))
    assert next_steps(twin) == next_steps(env)


def test_restore_leaves_no_trace():
    env, plain = (control_stack(as_made(Awkward(), 5)) for _ in range(2))
    for _ in range(2):
        assert len(accelerate([env])[0]) == 10
    restore(env)
    assert [list(vars(each)) for each in layers(env)] == [list(vars(each)) for each in layers(plain)]
