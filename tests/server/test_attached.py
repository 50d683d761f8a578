import copy
import json
import os

import gymnasium as gym
import numpy as np
import psutil
import pytest

import shmvec
from shmvec.server.remote import ask_status
from tests.server.envs import Contact, Jammed, Masked, Tuning, Walk, Weather
from tests.server.support import assert_equals_a_serial_run, restarts_of, serving, stand_still
from tests.support import assert_same, eventually, is_running

pytestmark = pytest.mark.usefixtures("walk")


@pytest.fixture(scope="module")
def masked(sockets, tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("masked"), "masked", env="tests.server.envs:Masked", workers=2
    ) as server:
        yield server


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_trajectories_equal_a_serial_run(mode):
    with shmvec.connect("walk", autoreset_mode=mode) as envs:
        assert envs.metadata["autoreset_mode"].value == mode
        assert_equals_a_serial_run(envs, seed=3)


def test_it_is_a_vector_env_with_gymnasiums_defaults():
    serial = gym.vector.SyncVectorEnv([Walk] * 4)
    with shmvec.connect("walk") as envs:
        assert isinstance(envs, gym.vector.VectorEnv)
        assert envs.metadata["autoreset_mode"] is serial.metadata["autoreset_mode"]
        assert (envs.observation_space, envs.action_space) == (serial.observation_space, serial.action_space)
        assert list(envs.single_observation_space) == ["position", "image", "note"]
        assert envs.metadata["renderer"].text == "<a handle>"


def test_steps_go_on_while_the_server_process_is_suspended(walk):
    with shmvec.connect("walk") as envs:
        psutil.Process(walk.pid).suspend()
        try:
            assert_equals_a_serial_run(envs, seed=4)
        finally:
            psutil.Process(walk.pid).resume()


def test_the_next_trainer_gets_the_same_envs_and_leaves_earlier_arrays_alone():
    with shmvec.connect("walk") as first:
        first.set_attr("weather", Weather.WET)
        held = [first.reset(seed=0)[0], stand_still(first)[0]]
        assert not held[0]["image"].flags.owndata
    copies = copy.deepcopy(held)
    with shmvec.connect("walk") as second:
        assert second.worker_pids == first.worker_pids
        assert second.get_attr("weather") == (Weather.WET,) * 4
        assert second.stats()["steps"] == 0
        assert_equals_a_serial_run(second, seed=1)
    assert_same(held, copies)


def test_workers_keep_nothing_of_past_trainers(walk):
    def holdings():
        with shmvec.connect("walk") as envs:
            envs.reset(seed=0)
            workers = list(map(psutil.Process, envs.worker_pids))
            return [(worker.num_fds(), len(shared_maps(worker))) for worker in workers]

    def shared_maps(process):
        return [each for each in process.memory_maps(grouped=False) if "s" in each.perms]

    first = holdings()
    assert [holdings() for _ in range(5)][-1] == first


def test_a_second_trainer_is_told_who_holds_it():
    with shmvec.connect("walk") as envs:
        with pytest.raises(shmvec.ShmvecError, match=rf"\(pid {os.getpid()}\) has been attached for"):
            shmvec.connect("walk")
        assert_equals_a_serial_run(envs, seed=0, steps=3)


def test_calls_and_their_errors_cross():
    with shmvec.connect("walk") as envs:
        envs.reset(seed=5)
        result = envs.call("oddities")[0]
        assert_same(result["contact"], Contact("foot", np.float32(2)))
        assert result["tuning"] == Tuning(0.5, (1, 2))
        assert (result["handle"].type_name, result["handle"].text) == ("Handle", "<a handle>")
        twin = Walk()
        twin.reset(seed=5)
        assert envs.np_random[0].random() == twin.np_random.random()
        with pytest.raises(Jammed, match="axle 3 is jammed") as jammed:
            envs.call("fail", "jam")
        assert jammed.value.axle == 3
        assert "raise Jammed(3)" in str(jammed.value.__cause__)
        with pytest.raises(FileNotFoundError) as missing:
            envs.call("fail", "open")
        assert (missing.value.errno, missing.value.filename) == (2, "/nonexistent/track.xml")
        with pytest.raises(TypeError, match="no code crosses"):
            envs.set_attr("pause", lambda: 0)
        with pytest.raises(TypeError, match="no code crosses"):
            envs.reset(options={"hook": print})
        assert_equals_a_serial_run(envs, seed=0, steps=3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_workers": 3}, shmvec.UsageError, "num_workers cannot be chosen when attaching"),
        ({"front": shmvec.EpisodeSampler}, shmvec.UsageError, "front must be one of"),
        ({"max_restarts": -1}, ValueError, "max_restarts must be"),
        ({"wait": -1}, ValueError, "wait must be"),
        ({"autoreset_mode": "Soon"}, ValueError, "Soon"),
        ({"max_restart": 1}, TypeError, "did you mean 'max_restarts'"),
    ],
)
def test_bad_arguments_leave_the_server_free(arguments, error, message):
    with pytest.raises(error, match=message) as caught:  # Its traceback keeps every frame alive.
        shmvec.connect("walk", **arguments)
    assert ask_status("walk")["trainer"] is None, caught


@pytest.mark.parametrize(
    ("trouble", "limits"), [("crash", {}), ("raise", {}), ("hang", {"step_timeout": 1.0})]
)
def test_a_restart_while_attached_is_that_of_an_owned_pool(trouble, limits, tmp_path):
    def run(pool):
        pool.set_attr("weather", Weather.WET)
        results = [pool.reset(seed=2)]
        pool.call("__setattr__", "trouble", trouble, env_ids=3)
        results += [stand_still(pool) for _ in range(4)]
        return results, pool.get_attr("weather"), pool.stats()["restarts"]

    restarts = restarts_of("walk")
    with shmvec.connect("walk", shmvec.Pool, max_restarts=1, **limits) as pool:
        kept, lost = pool.worker_pids
        got = run(pool)
        assert pool.worker_pids == [worker["pid"] for worker in ask_status("walk")["workers"]]
        assert pool.worker_pids[0] == kept and not is_running(lost)
    assert got[0][1].infos["restarted"].tolist() == [False, False, True, True]
    assert restarts_of("walk") == restarts + 1
    options = {"worker_environ": {"WALK_FOLDER": str(tmp_path)}, "start_method": "fork"} | limits
    with shmvec.Pool([Walk] * 4, num_workers=2, max_restarts=1, **options) as owned:
        assert_same(got, run(owned))


def test_a_crash_without_restarts_fails_that_trainer_alone():
    with shmvec.connect("walk") as envs:
        envs.reset(seed=0)
        envs.set_attr("trouble", [None, "crash", None, None])
        with pytest.raises(shmvec.WorkerDiedError, match="exited with code 7 while env 1") as caught:
            stand_still(envs)
        assert (caught.value.env_ids, caught.value.exitcode) == ([0, 1], 7)
    with shmvec.connect("walk") as following:
        assert following.worker_pids[1] == envs.worker_pids[1]
        assert_equals_a_serial_run(following, seed=0, steps=5)


def test_envs_that_raise_stay_loaded_unless_they_cannot_reset():
    with shmvec.connect("walk") as envs:
        envs.reset(seed=0)
        envs.set_attr("trouble", "raise")
        with pytest.raises(KeyError, match="no such gear"):
            stand_still(envs)
    with shmvec.connect("walk", shmvec.Pool) as pool:
        assert pool.worker_pids == envs.worker_pids
        with pytest.raises(ValueError, match="the level will not load"):
            pool.reset(options={"trouble": True}, env_ids=0)
    with shmvec.connect("walk") as last:
        assert [a == b for a, b in zip(last.worker_pids, envs.worker_pids, strict=True)] == [False, True]
        assert_equals_a_serial_run(last, seed=0, steps=5)


def test_a_worker_stuck_in_a_departed_trainers_step_is_replaced(walk):
    hanging = walk.log.parent / "hanging"
    hanging.unlink(missing_ok=True)
    with shmvec.connect("walk", shmvec.Pool) as pool:
        pool.reset(seed=0)
        pool.set_attr("trouble", "hang", env_ids=0)
        pool.send(np.zeros(4, int))
        assert eventually(hanging.exists)
    with shmvec.connect("walk") as envs:
        assert [a == b for a, b in zip(envs.worker_pids, pool.worker_pids, strict=True)] == [False, True]
        assert_equals_a_serial_run(envs, seed=0, steps=5)


def test_first_ready_batches_of_a_pool():
    serial = [Walk() for _ in range(4)]
    with shmvec.connect("walk", shmvec.Pool, batch_size=2, autoreset_mode="Disabled") as pool:
        pool.async_reset(seed=10)
        want = [env.reset(seed=10 + index)[0] for index, env in enumerate(serial)]
        for _ in range(30):
            batch = pool.recv()
            for row, env in enumerate(batch.env_ids):
                assert_same(batch.obs["position"][row], want[env]["position"])
                want[env] = serial[env].step(1)[0]
            pool.send(np.ones(2, int), batch.env_ids)


def test_rollouts_equal_those_of_an_owned_collector(masked):
    def run(collector):
        rollouts = [collector.collect(lambda obs: (obs[:, 2] < 0).astype(int)) for _ in range(2)]
        return [(each.obs, each.rewards, each.terminated, each.next_obs) for each in rollouts]

    with (
        shmvec.connect("masked", shmvec.RolloutCollector, 24, seed=1, groups=2) as attached,
        shmvec.RolloutCollector([Masked] * 4, 24, seed=1, num_workers=0) as owned,
    ):
        assert_same(run(attached), run(owned))


def test_sb3_steps_and_masks_equal_those_of_an_owned_vec_env(masked):
    from stable_baselines3.common.monitor import Monitor

    def run(envs):
        envs.seed(4)
        results = [envs.reset(), envs.env_is_wrapped(Monitor), envs.env_is_wrapped(gym.wrappers.TimeLimit)]
        results += [envs.has_attr("action_masks"), envs.has_attr("reset_masks")]
        return results + [(stand_still(envs), envs.env_method("action_masks")) for _ in range(15)]

    with (
        shmvec.connect("masked", shmvec.ShmVecEnv) as attached,
        shmvec.ShmVecEnv([Masked] * 4, num_workers=0) as owned,
    ):
        assert_same(run(attached), run(owned))


def test_a_timeline_of_attached_workers(tmp_path):
    with shmvec.connect("walk") as envs:
        envs.reset(seed=0)
        with envs.trace(tmp_path / "trace.json"):
            stand_still(envs)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sorted(event["tid"] for event in events if event["name"] == "step") == [1, 2]
