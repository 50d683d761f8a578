import logging
import os
import signal

import numpy as np
import pytest

import shmvec
from tests.interrupts import Interrupter
from tests.snapshots.pool_envs import CARTPOLE, Connected, LateTorch, Supplying, steps
from tests.support import Counter, assert_same, counters, is_running


@pytest.mark.parametrize(
    "options", [{}, {"max_restarts": 1}, {"caller_steps": True}, {"start_method": "fork"}], ids=str
)
def test_episodes_go_on_in_new_processes(options):
    make = [CARTPOLE] * 3
    with (
        shmvec.ShmVectorEnv(make, num_workers=2, **options) as envs,
        shmvec.ShmVectorEnv(make, num_workers=0) as same,
    ):
        assert_same(envs.reset(seed=0), same.reset(seed=0))
        for count in 9, 10:
            old = envs.worker_pids
            assert_same(steps(envs, count), steps(same, count))
            envs.recycle_workers()
            same.recycle_workers()
            assert len(envs.worker_pids) == len(old)
            assert not any(map(is_running, old))
        assert_same(steps(envs, 30), steps(same, 30))
        assert (envs.stats()["restarts"], envs.stats()["steps"]) == (0, 3 * 49)


def test_an_env_that_cannot_be_saved_reports_a_restart_and_its_neighbour_goes_on(caplog):
    with shmvec.RolloutCollector([Counter, Connected], 2, num_workers=1, seed=0) as collector:
        seeds = []
        for first in 1, 3:
            rollout = collector.collect(lambda obs: np.zeros(2, int))
            assert rollout.rewards[:, 0].tolist() == [first, first + 1]
            assert rollout.restarted.tolist() == [[False, first == 3], [False, False]]
            with caplog.at_level(logging.WARNING, "shmvec"):
                collector.recycle_workers()
            seeds += collector.get_attr("seeds", 1)[0]
        assert len(set(seeds)) == 2
        assert collector.stats()["restarts"] == 0
    assert "recycling ends the episode of env 1" in caplog.text


def test_results_that_are_pending_stay():
    with shmvec.Pool(counters(2, on_step=lambda env: {"text": "x"}), num_workers=2) as pool:
        pool.reset()
        pool.send([4, 5])
        pool.recycle_workers()
        batch = pool.recv()
        assert (batch.obs[:, 3].tolist(), batch.infos["text"].tolist()) == ([4, 5], ["x", "x"])
        assert pool.step([0, 0]).rewards.tolist() == [2, 2]


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_factory_that_fails_costs_a_restart_and_no_episode(max_restarts, tmp_path):
    def make():
        if (tmp_path / "fail").exists():
            (tmp_path / "fail").unlink()
            raise ValueError("no licence")
        return Counter()

    with shmvec.Pool([make], num_workers=1, max_restarts=max_restarts) as pool:
        pool.reset()
        pool.step([0])
        (tmp_path / "fail").touch()
        if not max_restarts:
            with pytest.raises(ValueError, match="no licence"):
                pool.recycle_workers()
            return
        pool.recycle_workers()
        assert (pool.step([0]).rewards.tolist(), pool.stats()["restarts"]) == ([2], 1)


def test_a_factory_that_fails_costs_the_other_workers_no_restart(tmp_path):
    def make():
        if shmvec.env_index() == 1 and (failure := next(tmp_path.iterdir(), None)):
            failure.unlink()
            raise ValueError("no licence")
        return Counter()

    with shmvec.Pool([make] * 3, num_workers=3, max_restarts=1) as pool:
        pool.reset()
        pool.step([0] * 3)
        for name in "together", "by itself":
            (tmp_path / name).touch()
        pool.recycle_workers()
        assert pool.step([0] * 3).rewards.tolist() == [2] * 3
        assert [worker["restarts"] for worker in pool.stats()["workers"]] == [0, 1, 0]


def test_a_new_env_that_cannot_take_the_state_reports_a_restart(tmp_path):
    class Other(Counter):
        pass

    def make():
        return Other() if os.path.exists(tmp_path / "changed") else Counter()

    with shmvec.Pool([make], num_workers=1) as pool:
        pool.reset()
        (tmp_path / "changed").touch()
        pool.recycle_workers()
        assert pool.step([0]).infos["restarted"].all()


def test_an_env_whose_load_raises_reports_a_restart_and_its_neighbour_goes_on():
    def refuse(call):
        if call == "load":
            raise OSError("no licence")

    with shmvec.Pool([lambda: Supplying(refuse), Counter], num_workers=1) as pool:
        pool.reset()
        pool.step([0, 0])
        pool.recycle_workers()
        batch = pool.step([0, 0])
        assert (batch.infos["restarted"].tolist(), batch.rewards.tolist()) == ([True, False], [0, 2])
        with pytest.raises(OSError, match="no licence") as raised:
            pool.load_state_dict(pool.state_dict())
        assert "env 0," in raised.value.__notes__[0]


def test_a_worker_that_dies_as_it_saves_or_loads_costs_only_a_restart(tmp_path):
    def die_once(call):
        if (tmp_path / call).exists():
            (tmp_path / call).unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    with shmvec.Pool([lambda: Supplying(die_once), Counter], num_workers=2, max_restarts=3) as pool:
        pool.reset()
        state, expected = pool.state_dict(), steps(pool, 2)
        (tmp_path / "load").touch()
        pool.load_state_dict(state)
        assert_same(steps(pool, 2), expected)
        for method, t in (pool.state_dict, 3), (pool.recycle_workers, 4):
            (tmp_path / "save").touch()
            method()
            batch = pool.step([0, 0])
            assert (batch.infos["restarted"].tolist(), batch.rewards.tolist()) == ([True, False], [0, t])
        assert pool.stats()["restarts"] == 3


def test_an_env_that_imports_torch_as_it_steps_draws_the_same_numbers():
    with shmvec.Pool([LateTorch], num_workers=1) as pool:
        pool.reset()
        pool.step([0])
        state, expected = pool.state_dict(), steps(pool, 2)
        pool.load_state_dict(state)
        pool.recycle_workers()
        assert_same(steps(pool, 2), expected)


@pytest.mark.parametrize("method", ["state_dict", "load_state_dict"])
def test_an_interrupt_leaves_an_env_in_the_callers_process_its_attributes(method):
    interrupter = Interrupter("accelerate/methods")
    with shmvec.Pool([CARTPOLE], num_workers=0) as pool:
        pool.reset()
        state, expected, place = pool.state_dict(), steps(pool, 2), True
        arguments = [state] if method == "load_state_dict" else []
        while place:
            place = interrupter.run(lambda: getattr(pool, method)(*arguments))
            pool.load_state_dict(state)
            assert_same(steps(pool, 2), expected)
    assert any(code.co_name == "refill" for code, *_ in interrupter.visited)
