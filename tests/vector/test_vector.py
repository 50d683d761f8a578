"""ShmVectorEnv and make_vec against the rest of AsyncVectorEnv's interface."""

import inspect
import multiprocessing
import os
import pickle
import signal
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import shmvec
from tests.support import Counter, assert_same, counters

forked = partial(shmvec.ShmVectorEnv, context="fork")


def test_arguments_and_attributes_are_upstreams():
    names = list(inspect.signature(AsyncVectorEnv).parameters)
    assert list(inspect.signature(shmvec.ShmVectorEnv).parameters) == [*names, "options"]
    fns = [partial(gym.make, "CartPole-v1", render_mode="rgb_array")] * 3
    theirs = SyncVectorEnv(fns)
    with shmvec.ShmVectorEnv(fns, False, False, "fork", False, None, "same", "NextStep", 1) as ours:
        want = [fns, False, False, "fork", False, None, "same", AutoresetMode.NEXT_STEP, 1]
        assert [getattr(ours, name) for name in names] == want
        for name in [
            "num_envs",
            "observation_space",
            "action_space",
            "single_action_space",
            "metadata",
            "render_mode",
        ]:
            assert getattr(ours, name) == getattr(theirs, name)
        assert [process.pid for process in ours.processes] == ours.worker_pids
        assert len(ours.processes) == 1
        assert repr(ours) == "ShmVectorEnv(num_envs=3)"
        assert ours.reset(seed=4)[0] is ours.observations
        theirs.reset(seed=4)
        assert ours.np_random_seed == (4, 5, 6)
        assert [rng.random() for rng in ours.np_random] == [rng.random() for rng in theirs.np_random]
        assert_same(ours.render(), theirs.render())


def test_the_state_machine():
    with forked(counters(2)) as envs:
        halves = {"reset": (), "step": ([0, 0],), "call": ("t",)}
        for name, args in halves.items():
            with pytest.raises(NoAsyncCallError) as caught:
                getattr(envs, f"{name}_wait")()
            assert caught.value.name == name
            getattr(envs, f"{name}_async")(*args)
            for other in envs.reset, partial(envs.step, [0, 0]), partial(envs.set_attr, "t", 1):
                with pytest.raises(AlreadyPendingCallError) as caught:
                    other()
                assert caught.value.name == name
            result = getattr(envs, f"{name}_wait")(timeout=60)
        assert result == (1, 1)
    assert envs.closed
    for use in envs.reset, envs.step_wait, partial(envs.step, [0, 0]), partial(envs.get_attr, "t"):
        with pytest.raises(ClosedEnvironmentError):
            use()


def test_a_call_that_times_out_leaves_no_stale_reply():
    with forked(counters(2)) as envs:
        envs.set_attr("nap", lambda: time.sleep(0.2))
        envs.call_async("nap")
        with pytest.raises(multiprocessing.TimeoutError):
            envs.call_wait(0)
        assert envs.get_attr("index") == (0, 1)


def test_calls_and_attributes():
    with forked([lambda: gym.Wrapper(Counter())] * 2) as envs:
        envs.set_attr("length", (1, 2))
        envs.set_attr("new", np.arange(2))
        envs.set_attr("greet", lambda name="you": f"hello {name}")
        assert [env.length for env in envs.get_attr("unwrapped")] == [1, 2]
        assert not hasattr(envs.get_attr("unwrapped")[0], "new")
        assert_same(envs.get_attr("new"), (np.arange(2),) * 2)
        assert envs.get_attr("greet") == ("hello you",) * 2
        assert envs.call("greet", name="me") == ("hello me",) * 2
        for bad in partial(envs.set_attr, "length", [1]), partial(envs.call, "step", 0):
            with pytest.raises(ValueError, match=r"values|call\(\)"):
                bad()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"seed": [1]}, ValueError),
        ({"seed": -1}, ValueError),
        ({"seed": np.int64(1)}, TypeError),
        ({"seed": 1.5}, TypeError),
        ({"options": {"reset_mask": [True, True]}}, TypeError),
        ({"options": {"reset_mask": np.ones(3, bool)}}, ValueError),
        ({"options": {"reset_mask": np.ones(2, int)}}, TypeError),
        ({"options": {"reset_mask": np.zeros(2, bool)}}, ValueError),
    ],
)
def test_a_bad_reset_resets_nothing(arguments, error):
    with shmvec.ShmVectorEnv(counters(2), num_workers=0) as envs:
        with pytest.raises(error, match=r"seed|reset_mask"):
            envs.reset(**arguments)
        assert envs.get_attr("episode") == (-1, -1)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"worker": print}, ValueError),
        ({"max_concurrency": 0}, ValueError),
        ({"observation_mode": "some"}, ValueError),
        ({"observation_mode": (1, 2)}, TypeError),
    ],
)
def test_bad_constructor_arguments(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        shmvec.ShmVectorEnv(counters(2), **arguments)


def test_a_masked_reset_keeps_the_other_envs_statistics():
    with forked(counters(2, length=3), autoreset_mode="Disabled") as inner:
        envs = wrappers.RecordEpisodeStatistics(inner)
        envs.reset()
        envs.step([0, 0])
        envs.reset(options={"reset_mask": np.array([True, False])})
        envs.step([0, 0])
        assert envs.step([0, 0])[4]["episode"]["l"].tolist() == [0, 3]
        assert inner.get_attr("options") == ([None, {}], [None])


def test_vector_wrappers_work_on_top():
    def wrapped(envs):
        envs = wrappers.ClipReward(wrappers.RescaleAction(envs, -1.0, 1.0), -5, 0)
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.FlattenObservation(envs)))
        return wrappers.DictInfoToList(envs)

    fns = [partial(gym.make, "Pendulum-v1", max_episode_steps=5)] * 3
    with forked(fns) as inner:
        ours, theirs = wrapped(inner), wrapped(SyncVectorEnv(fns))
        assert_same(ours.reset(seed=0), theirs.reset(seed=0))
        for _ in range(15):
            actions = ours.action_space.sample()
            assert_same(ours.step(actions.copy()), theirs.step(actions))


def test_terminate_skips_the_envs_close(tmp_path):
    envs = forked(counters(1))
    envs.set_attr("close", (tmp_path / "closed").touch)
    envs.close(terminate=True)
    assert not envs.processes[0].is_alive()
    assert not (tmp_path / "closed").exists()


def test_make_vec_has_gymnasiums_shape():
    arguments = {"wrappers": [gym.wrappers.TimeAwareObservation], "g": 3.0}
    theirs = gym.make_vec("Pendulum-v1", 3, "sync", **arguments)
    with shmvec.make_vec("Pendulum-v1", 3, vector_kwargs={"num_workers": 1}, **arguments) as ours:
        assert (ours.spec.id, len(ours.worker_pids), ours.get_attr("g")) == ("Pendulum-v1", 1, (3.0,) * 3)
        assert_same(ours.reset(seed=0), theirs.reset(seed=0))
    with pytest.raises(gym.error.NameNotFound):
        shmvec.make_vec("Nothing-v0")


def test_it_can_stand_in_under_gymnasiums_make_vec(monkeypatch):
    monkeypatch.setattr(gym.vector, "AsyncVectorEnv", shmvec.ShmVectorEnv)
    with gym.make_vec("CartPole-v1", 2, "async", vector_kwargs={"context": "fork"}) as envs:
        assert repr(envs) == "ShmVectorEnv(CartPole-v1, num_envs=2)"
        assert envs.reset()[0].shape == (2, 4)


def test_each_env_gets_its_own_reset_options_and_keeps_them_if_asked():
    a, b, c = ({"level": level} for level in "abc")
    with forked(counters(3, length=1), autoreset_mode="SameStep", num_workers=2) as envs:

        def last_options():
            return [seen[-1] for seen in envs.get_attr("options")]

        def after_an_episode():
            envs.step([0, 0, 0])
            return last_options()

        envs.reset(options=[1, 2, 3])  # Only a list of dicts is spread over the envs.
        assert last_options() == [[1, 2, 3]] * 3
        envs.reset(options=[a, None, b])
        assert last_options() == [a, None, b] and after_an_episode() == [None] * 3
        envs.reset(options=(a, b, c), keep_options=True)
        assert after_an_episode() == [a, b, c]
        envs.reset_async(options=a | {"reset_mask": np.array([False, True, False])}, keep_options=True)
        envs.reset_wait()
        envs.reset(options=c)
        assert after_an_episode() == [a, a, c]
        for bad, message in ([b, b], "2 entries"), ([b, b, {"reset_mask": np.ones(3, bool)}], "single dict"):
            with pytest.raises(ValueError, match=message):
                envs.reset(options=bad, keep_options=True)
        with pytest.raises(ValueError, match="negative"):
            envs.reset(seed=-5, options=b, keep_options=True)
        assert after_an_episode() == [a, a, c]
        envs.reset(keep_options=True)
        assert after_an_episode() == [None] * 3


def test_kept_options_outlive_a_restart():
    with forked(counters(2), num_workers=1, max_restarts=1) as envs:
        envs.reset(options=[{"level": 1}, {"level": 2}], keep_options=True)
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        assert envs.step([0, 0])[4]["restarted"].all()
        envs.step([0, 0])
        assert [seen[-1] for seen in envs.get_attr("options")] == [{"level": 1}, {"level": 2}]


def test_action_bounds_may_differ():
    def pendulum(bound):
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-bound), np.float32(bound))

    serial = [pendulum(bound) for bound in (1, 10, 100)]
    with shmvec.ShmVectorEnv([partial(pendulum, bound) for bound in (1, 10, 100)], num_workers=0) as envs:
        assert envs.action_space.high.tolist() == [[1], [10], [100]]
        assert envs.single_action_space == serial[0].action_space
        assert_same(envs.reset(seed=0)[0], np.array([env.reset(seed=i)[0] for i, env in enumerate(serial)]))
        for _ in range(5):
            actions = envs.action_space.sample()
            want = [env.step(action)[0] for env, action in zip(serial, actions, strict=True)]
            assert_same(envs.step(actions)[0], np.array(want))


def test_discrete_actions_may_differ_in_number_but_not_in_kind():
    def acting_in(space):
        env = Counter()
        env.action_space = space
        return env

    discrete = [partial(acting_in, gym.spaces.Discrete(n)) for n in (2, 5)]
    with shmvec.ShmVectorEnv(discrete, num_workers=0) as envs:
        assert envs.action_space == gym.spaces.MultiDiscrete([2, 5])
    with pytest.raises(shmvec.ShmvecError, match="only in their bounds"):
        forked([*discrete, partial(acting_in, gym.spaces.Box(0, 1, (), np.int64))], num_workers=1)


def test_pickling_says_what_to_do_though_the_factories_are_lambdas():
    envs = shmvec.ShmVectorEnv([lambda: Counter()], num_workers=0)
    with envs, pytest.raises(TypeError, match="cannot copy or pickle this object"):
        pickle.dumps(envs)
