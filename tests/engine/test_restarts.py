import ctypes
import os
import signal

import numpy as np
import pytest

import shmvec
from tests.support import Counter, assert_same, counters

ONES = np.ones(4, int)
FAULTS = {"raises": lambda: 1 / 0, "dies": os.abort, "hangs": lambda: ctypes.CDLL(None).sleep(600) and None}


def fragile(fault="dies", **options):
    """Env 3 fails when its `fail` is set, which is never repeated on its replacement."""

    class Fragile(Counter):
        fail = False

        def arm(self):
            self.fail = True

    fns = [
        lambda index=index: Fragile(index, 99, lambda env: FAULTS[fault]() if env.fail else None)
        for index in range(4)
    ]
    pool = shmvec.Pool(fns, **{"num_workers": 2, "max_restarts": 1, "start_method": "fork"} | options)
    pool.reset(seed=0)
    pool.step(ONES)
    pool.step(ONES)
    pool.call("arm", env_ids=3)
    return pool


@pytest.mark.parametrize("fault", FAULTS)
def test_the_lost_envs_report_a_truncation_and_the_others_go_on(fault, caplog):
    with fragile(fault, step_timeout=1, start_method=None if fault == "dies" else "fork") as pool:
        before = pool.worker_pids
        batch = pool.step(ONES)
        assert batch.obs.tolist() == [[0, 0, 3, 1], [1, 0, 3, 1], [2, 0, 0, -1], [3, 0, 0, -1]]
        assert batch.rewards.tolist() == [3, 3, 0, 0]
        assert batch.truncated.tolist() == batch.infos["restarted"].tolist() == [False, False, True, True]
        assert not batch.terminated.any()
        assert_same(batch.infos["final_obs"][3], batch.obs[3])
        batch = pool.step(ONES)
        assert batch.obs[:, 2].tolist() == [4, 4, 1, 1]
        assert batch.infos == {}
        assert [old == new for old, new in zip(before, pool.worker_pids, strict=True)] == [True, False]
        assert [worker["restarts"] for worker in pool.stats()["workers"]] == [0, 1]
    assert pool.stats()["restarts"] == 1
    assert ["restarting worker 1" in line and "env 3" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize(("mode", "after"), [("NextStep", [3, 1, 0, -1]), ("Disabled", [3, 0, 1, 1])])
def test_the_autoreset_mode_goes_on_as_usual(mode, after):
    with fragile(autoreset_mode=mode) as pool:
        assert pool.step(ONES).truncated.tolist() == [False, False, True, True]
        assert pool.step(ONES).obs[3].tolist() == after


def test_new_seeds_are_fresh_and_reproducible():
    def seeds():
        found = []
        with fragile(max_restarts=2) as pool:
            for _ in range(2):
                pool.step(ONES)
                found += [history[0] for history in pool.get_attr("seeds", [2, 3])]
                pool.call("arm", env_ids=3)
        return found

    first = seeds()
    assert len({0, 1, 2, 3, *first}) == 8
    assert seeds() == first


def test_attributes_and_kept_options_are_set_again():
    with fragile() as pool:
        pool.set_attr("length", 50)
        pool.set_attr("length", 7, env_ids=2)
        pool.reset(options={"level": 2}, env_ids=2, keep_options=True)
        pool.set_attr("options", [], env_ids=2)
        assert pool.step(ONES).infos["restarted"][2]
        assert pool.get_attr("length") == [50, 50, 7, 50]
        assert pool.get_attr("options", [2, 3]) == [[{"level": 2}], [None]]


def test_an_env_outside_the_failed_step_reports_at_its_own_next_step():
    with fragile() as pool:
        assert pool.step([1], env_ids=[3]).infos["restarted"].all()
        assert pool.step(ONES).infos["restarted"].tolist() == [False, False, True, False]


def test_a_reset_after_a_death_is_an_ordinary_reset():
    with fragile() as pool:
        os.kill(pool.worker_pids[1], signal.SIGKILL)
        assert pool.reset(seed=10).infos == {}
        assert [history[-1] for history in pool.get_attr("seeds")] == [10, 11, 12, 13]
        assert not pool.step(ONES).truncated.any()


def test_a_call_that_kills_its_worker_is_not_run_again():
    with fragile() as pool:
        with pytest.raises(shmvec.WorkerDiedError):
            pool.call("step", 0, env_ids=3)
        assert pool.step(ONES).infos["restarted"].tolist() == [False, False, True, True]


def test_first_ready_batches_report_restarts():
    with fragile(batch_size=2) as pool:
        batches = []
        for _ in range(2):  # Env 2 is in a job of its own, which ends before the crash.
            pool.send(ONES)
            batches += pool.recv(), pool.recv()
    assert sorted(np.concatenate([batch.env_ids[batch.truncated] for batch in batches])) == [2, 3]


def test_with_no_restart_left_the_error_is_raised():
    with fragile() as pool:
        pool.step(ONES)
        pool.call("arm", env_ids=3)
        with pytest.raises(shmvec.WorkerDiedError, match="SIGABRT"):
            pool.step(ONES)
        with pytest.raises(shmvec.UsageError, match="can only be closed"):
            pool.step(ONES)


def test_a_replacement_that_cannot_be_built_uses_up_the_restarts(tmp_path):
    def once():
        (tmp_path / "built").touch(exist_ok=False)
        return Counter()

    with shmvec.Pool([once], max_restarts=3, start_method="fork") as pool:
        pool.reset()
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        with pytest.raises(FileExistsError):
            pool.step([0])
        assert pool.stats()["restarts"] == 3


def test_restarts_work_in_the_callers_process_too():
    fns = counters(2, on_step=lambda env: env.seeds == [1] and 1 / 0)
    with shmvec.Pool(fns, num_workers=0, max_restarts=1) as pool:
        pool.reset(seed=0)
        assert pool.step([0, 0]).infos["restarted"].all()
        assert pool.step([0, 0]).rewards.tolist() == [1, 1]
