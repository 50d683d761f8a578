"""ShmVecEnv against SubprocVecEnv, call by call."""

import contextlib
import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from shmvec import ShmVecEnv, UsageError
from shmvec.workers.ticket import Request
from tests.envs.dialect_envs import Robot
from tests.support import Counter, assert_same, counters
from tests.vector.sb3_envs import Busy, Masked, Paying

#: For the tests to which the start of a worker is nothing but a wait.
forked = partial(ShmVecEnv, start_method="fork")


def subproc(fns):
    return contextlib.closing(SubprocVecEnv(fns, start_method="fork"))


def record(envs, steps):
    """Everything that a seeded run returns, kept without a copy."""
    envs.action_space.seed(1)
    log = [envs.seed(7), envs.reset(), envs.reset_infos]
    for step in range(steps):
        log += [envs.step([envs.action_space.sample() for _ in range(envs.num_envs)]), envs.reset_infos]
        if step == steps // 2:
            log += [envs.reset(), envs.reset_infos]
    return log


@pytest.mark.parametrize(("num_workers", "start"), [(0, None), (1, None), (3, "fork")])
def test_a_whole_run_equals_subproc(num_workers, start):
    with ShmVecEnv([Busy] * 5, start, num_workers=num_workers) as ours, subproc([Busy] * 5) as theirs:
        assert isinstance(ours, VecEnv)
        for name in "num_envs", "observation_space", "action_space", "render_mode", "metadata", "reset_infos":
            assert getattr(ours, name) == getattr(theirs, name)
        for envs in ours, theirs:
            envs.set_options([{"level": 2}, {}, {}, {}, {"level": 3}])
        got, want = record(ours, 60), record(theirs, 60)
    assert_same(got, want)
    endings = {i["TimeLimit.truncated"] for s in got[3:61:2] for i in s[3] if "terminal_observation" in i}
    assert endings == {False, True}


@pytest.mark.parametrize("env_id", ["Blackjack-v1", "Taxi-v4", "Pendulum-v1", "Hopper-v5"])
def test_real_envs_equal_subproc(env_id):
    def make():
        return gym.wrappers.TransformReward(gym.make(env_id, max_episode_steps=9), lambda r: r * 1.0)

    make().close()  # Or each forked worker would import its libraries.
    with forked([make] * 3, num_workers=1) as ours, subproc([make] * 3) as theirs:
        assert_same(record(ours, 30), record(theirs, 30))


@pytest.mark.parametrize(
    ("rewards", "dtype"),
    [
        ([np.float32(0.1)] * 2, np.float32),
        ([np.float32(0.1), 0.1], np.float64),
        ([1, 2], np.float64),  # In integers, PPO's time-limit bootstrap would be cut.
    ],
)
def test_reward_dtypes(rewards, dtype):
    with ShmVecEnv([lambda: Paying(length=2)] * 2, num_workers=0) as envs:
        envs.reset()
        for index, reward in enumerate(rewards):
            envs.set_attr("reward", reward, index)
        for _ in range(2):
            assert_same(envs.step([0, 0])[1], np.array(rewards, dtype))


@pytest.mark.parametrize("restart", ["worker", "env"])
def test_set_attr_warns_once_for_each_name_that_it_hides(restart, recwarn):
    fns = [lambda: TimeLimit(Counter(), 9)] * 2 + [Counter]
    with ShmVecEnv(fns, num_workers=0, restart=restart, max_restarts=int(restart == "env")) as envs:
        envs.set_attr("length", 1, 2)  # It has no wrapper.
        envs.set_attr("new", 1)
        envs.set_attr("_max_episode_steps", 8)
        assert not recwarn
        for name, env in ("length", 0), ("length", 1), ("length", 0), ("index", 1):
            envs.set_attr(name, 7, env)
        assert [str(each.message).split()[2] for each in recwarn] == ["'length'", "'index'"]
        assert "the Counter inside it" in str(recwarn[0].message) and recwarn[0].filename == __file__
        assert [env.length for env in envs.get_attr("env", [0, 1])] == [5, 5]


@pytest.mark.filterwarnings("error")
def test_set_attr_hides_nothing_of_an_env_of_another_api():
    with ShmVecEnv([Robot], num_workers=0) as envs:
        envs.set_attr("obs_dim", 7)
        assert envs.get_attr("env")[0].obs_dim == 7


@pytest.mark.filterwarnings("ignore:set_attr put")
def test_attributes_and_methods_equal_subproc():
    fns = [lambda index=index: TimeLimit(Paying(index), 9) for index in range(4)]

    def calls(envs):
        envs.set_attr("index", [7, 8], [1, -1])
        return [
            *(envs.get_attr("index", indices) for indices in (None, 2, [3, 0], [-1, 3, 3], range(2), [])),
            [env.index for env in envs.get_attr("env")],  # Only the outermost wrapper was set.
            envs.env_method("grow", indices=[2, 2, 0]),
            envs.env_method("grow", by=10),
            envs.has_attr("grow"),
            envs.has_attr("missing"),
            envs.env_is_wrapped(TimeLimit, [1]),
            envs.env_is_wrapped(gym.Wrapper),
            envs.env_is_wrapped(RecordEpisodeStatistics),
        ]

    with forked(fns, num_workers=2) as ours, subproc(fns) as theirs:
        assert calls(ours) == calls(theirs)


def test_workers_do_not_load_torch():
    with ShmVecEnv([Paying], num_workers=1) as envs:
        envs.reset()
        envs.step([0])
        assert envs.env_is_wrapped(Monitor) == [False]  # evaluate_policy asks this.
        assert envs.env_method("has_loaded", "torch") == [False]
        assert [process.pid for process in envs.processes] == envs.worker_pids


def test_a_wrapper_class_of_the_caller_is_recognised():
    class Local(gym.Wrapper):
        pass

    with ShmVecEnv([lambda: Local(Counter()), Counter], num_workers=1) as envs:
        assert envs.env_is_wrapped(Local) == [True, False]


def test_mistakes_are_named_and_cost_nothing():
    with forked(counters(3), num_workers=2) as envs:
        envs.reset()
        with pytest.raises(AttributeError, match="'missing'"):
            envs.get_attr("missing")
        with pytest.raises(IndexError, match="there is no env 3"):
            envs.get_attr("index", [3])
        with pytest.raises(TypeError, match="indices must be"):
            envs.get_attr("index", 1.0)
        with pytest.raises(ValueError, match="2 entries, but 3 envs"):
            envs.step([1, 2])
        with pytest.raises(UsageError, match="call step_async first"):
            envs.step_wait()
        envs.set_options([{}])
        with pytest.raises(ValueError, match="set_options got 1 dicts"):
            envs.reset()
        assert envs.step([4, 5, 6])[0].tolist() == [[0, 0, 1, 4], [1, 0, 1, 5], [2, 0, 1, 6]]
    assert envs.closed
    envs.close()
    for use in envs.reset, envs.step_wait, lambda: envs.step([0, 0, 0]), lambda: envs.get_attr("index"):
        with pytest.raises(OSError, match="ShmVecEnv is closed"):
            use()


def test_dict_actions_come_as_a_list():
    with ShmVecEnv([Busy], num_workers=0) as envs, pytest.raises(ValueError, match="not a dict of batches"):
        envs.step({"push": np.zeros((1, 2)), "cell": [0]})


def test_calls_and_resets_during_a_step_get_their_own_replies():
    with forked(counters(2), num_workers=2) as envs:
        envs.reset()
        envs.step_async([1, 1])
        assert envs.waiting
        assert envs.get_attr("t") == [1, 1]
        assert envs.step_wait()[0][:, 3].tolist() == [1, 1]
        envs.step_async([2, 2])
        assert envs.reset().tolist() == [[0, 1, 0, -1], [1, 1, 0, -1]]
        assert not envs.waiting
        for action in 3, 5:
            envs.step_async([action, action])
            assert envs.step([action + 1] * 2)[0][:, 2:].tolist() == [[action - 1, action + 1]] * 2


def test_step_goes_through_the_halves_of_a_subclass():
    class Doubling(ShmVecEnv):
        def step_async(self, actions):
            super().step_async(2 * np.array(actions))

    with Doubling(counters(1), num_workers=0) as envs:
        envs.reset()
        assert envs.step([4])[0][0, 3] == 8


def test_images_need_the_render_mode():
    with ShmVecEnv(counters(2), num_workers=0) as envs, pytest.warns(UserWarning, match="rgb_array"):
        assert envs.get_images() == [None, None]


def test_render_modes_must_agree():
    fns = [lambda mode=mode: gym.make("CartPole-v1", render_mode=mode) for mode in (None, "rgb_array")]
    with pytest.raises(AssertionError, match="render_mode"):
        forked(fns, num_workers=1)


@pytest.mark.filterwarnings("ignore:.*(restart|replac)")
def test_a_restart_is_a_time_limit_and_keeps_attributes_and_masks():
    with forked([Masked] * 2, num_workers=2, max_restarts=1) as envs:
        envs.set_attr("level", 3)
        envs.reset()
        envs.step(np.argmax(envs.env_method("action_masks"), axis=1))
        actions = np.argmax(envs.env_method("action_masks"), axis=1)
        os.kill(envs.worker_pids[1], signal.SIGKILL)
        obs, _, dones, infos = envs.step(actions)
        assert dones[1] and infos[1]["restarted"] and infos[1]["TimeLimit.truncated"]
        assert "restarted" not in infos[0]
        assert_same(envs.env_method("action_masks"), list(obs > 0))
        assert envs.get_attr("level") == [3, 3]


@pytest.mark.parametrize(("num_workers", "form"), [(0, np.asarray), (2, np.asarray), (1, np.ndarray.tolist)])
def test_masks_come_with_the_step(num_workers, form, monkeypatch):
    with (forked if num_workers > 1 else ShmVecEnv)([Masked] * 3, num_workers=num_workers) as envs:
        envs.set_attr("form", form)
        obs = envs.reset()
        masks = envs.env_method("action_masks")
        requests, kept = [], []
        monkeypatch.setattr(
            "shmvec.workers.group.Request", lambda *args: requests.append(args) or Request(*args)
        )
        for _ in range(30):
            obs = envs.step(np.argmax(masks, axis=1))[0]
            masks = envs.env_method("action_masks")
            kept.append((masks, [form(row > 0) for row in obs]))
        assert not requests
        assert envs.get_attr("asked") == [31] * 3
        assert requests
    for got, want in kept:
        assert_same(got, want)


def test_masks_are_never_stale():
    with forked([Masked] * 3, num_workers=2) as envs:

        def step():
            return envs.step(np.argmax(envs.env_method("action_masks"), axis=1))[0] > 0

        envs.reset()
        step()
        obs = envs.reset() > 0
        assert_same(envs.env_method("action_masks"), list(obs))
        step()
        envs.set_attr("mask", np.ones(5, bool), 1)
        assert envs.env_method("action_masks")[1].all()
        envs.set_attr("form", lambda mask: mask.astype(np.int8), 2)
        obs = step()
        assert_same(envs.env_method("action_masks"), [obs[0], obs[1], obs[2].astype(np.int8)])
        envs.set_attr("form", None, 0)
        obs = envs.step(obs.argmax(axis=1))[0]
        with pytest.raises(TypeError, match="not callable"):
            envs.env_method("action_masks")


def test_masks_are_left_alone_once_nobody_asks():
    with ShmVecEnv([Masked], num_workers=0) as envs:
        obs = envs.reset()
        envs.env_method("action_masks")
        for _ in range(9):
            obs = envs.step(obs.argmax(axis=1))[0]
        assert envs.get_attr("asked") == [2]
