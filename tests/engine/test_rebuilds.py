"""restart="env"."""

import os
import time

import numpy as np
import pytest

import shmvec
from tests.support import Counter, assert_same

ONES = np.ones(4, int)
PLACES = pytest.mark.parametrize("workers", [0, 2])


class Fragile(Counter):
    failing = ""

    def __init__(self):
        super().__init__(shmvec.env_index(), 99)

    def arm(self, method="step"):
        self.failing = method

    def step(self, action):
        return super().step(action) if self.failing != "step" else 1 / 0

    def reset(self, **arguments):
        return super().reset(**arguments) if self.failing != "reset" else 1 / 0


def running(make=Fragile, **options):
    pool = shmvec.Pool([make] * 4, **{"restart": "env", "max_restarts": 1, "start_method": "fork"} | options)
    pool.reset(seed=0)
    pool.step(ONES)
    pool.step(ONES)
    return pool


@PLACES
def test_only_the_env_that_raised_is_rebuilt(workers, caplog):
    with running(num_workers=workers, start_method=None) as pool:
        pids = pool.worker_pids
        pool.set_attr("length", 50)
        pool.call("arm", env_ids=2)
        batch = pool.step(ONES)
        assert batch.obs.tolist() == [[0, 0, 3, 1], [1, 0, 3, 1], [2, 0, 0, -1], [3, 0, 3, 1]]
        assert batch.rewards.tolist() == [3, 3, 0, 3]
        assert batch.truncated.tolist() == batch.infos["restarted"].tolist() == [False, False, True, False]
        assert_same(batch.infos["final_obs"][2], batch.obs[2])
        assert pool.step(ONES).obs[:, 2].tolist() == [4, 4, 1, 4]
        assert (pool.get_attr("length"), pool.worker_pids, pool.stats()["restarts"]) == ([50] * 4, pids, 1)
    assert ["ZeroDivisionError" in line and "env 2" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize(("mode", "after"), [("NextStep", [2, 1, 0, -1]), ("Disabled", [2, 0, 1, 1])])
def test_the_autoreset_mode_goes_on_as_usual(mode, after):
    with running(autoreset_mode=mode) as pool:
        pool.call("arm", env_ids=2)
        assert pool.step(ONES).truncated.tolist() == [False, False, True, False]
        assert pool.step(ONES).obs[2].tolist() == after


def test_new_seeds_are_fresh_and_do_not_depend_on_the_workers():
    def seeds(workers):
        found = []
        with running(max_restarts=4, num_workers=workers) as pool:
            for _ in range(2):
                pool.call("arm", env_ids=[0, 3])
                pool.step(ONES)
                found += [history[0] for history in pool.get_attr("seeds", [0, 3])]
        return found

    assert len({0, 1, 2, 3, *seeds(1)}) == 8
    assert seeds(1) == seeds(4)


def test_a_reset_that_raises_is_run_on_the_new_env():
    with running() as pool:
        pool.call("arm", "reset", env_ids=1)
        assert pool.reset(seed=10).infos == {}
        assert [history[-1] for history in pool.get_attr("seeds")] == [10, 11, 12, 13]
        assert not pool.step(ONES).truncated.any()


@pytest.mark.parametrize(("workers", "first_ready"), [(0, False), (2, False), (2, True)])
def test_all_workers_draw_on_one_budget(workers, first_ready):
    with running(num_workers=workers) as pool:
        pool.call("arm", env_ids=0)
        pool.step(ONES)
        pool.step(ONES)
        pool.call("arm", env_ids=3)
        with pytest.raises(ZeroDivisionError) as caught:
            (pool.send(ONES), pool.recv()) if first_ready else pool.step(ONES)
        assert "env 3" in caught.value.__notes__[0]
        with pytest.raises(shmvec.UsageError, match="can only be closed"):
            pool.step(ONES)


def test_a_crash_still_replaces_the_worker_from_the_same_budget():
    with running(num_workers=2, max_restarts=3) as pool:
        pool.set_attr("length", 50)
        for _ in range(2):
            pool.call("arm", env_ids=0)
            assert pool.step(ONES).truncated.tolist() == [True, False, False, False]
            assert pool.get_attr("length") == [50] * 4
            os.kill(pool.worker_pids[0], 9)
            if pool.stats()["restarts"] < 3:
                assert pool.step(ONES).truncated.tolist() == [True, True, False, False]
        with pytest.raises(shmvec.WorkerDiedError):
            pool.step(ONES)


def test_a_slow_and_flaky_construction_is_tried_again_under_start_timeout(tmp_path):
    def flaky():
        if (tmp_path / "fail").exists():
            (tmp_path / "fail").unlink()
            time.sleep(1.2)
            raise ConnectionError
        return Fragile()

    with running(flaky, max_restarts=2, step_timeout=0.8) as pool:
        (tmp_path / "fail").touch()
        pool.call("arm", env_ids=1)
        assert pool.step(ONES).truncated.tolist() == [False, True, False, False]
        assert pool.stats()["restarts"] == 2


def test_a_rollout_marks_the_rebuilt_env():
    with shmvec.RolloutCollector([Fragile] * 2, 3, num_workers=1, restart="env", max_restarts=1) as collector:
        collector.call("arm", env_ids=1)
        rollout = collector.collect(lambda obs: np.ones(2, int))
    assert rollout.restarted.tolist() == [[False, True], [False, False], [False, False]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"restart": "envs"}, '"worker" or "env"'),
        ({"close_timeout": 0}, "positive"),
        ({"worker_init": 3}, "function"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shmvec.Pool([Fragile], **options)
