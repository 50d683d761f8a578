"""Pool's subsets and first-ready batches."""

import contextlib
import os
import signal
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import shmvec
from tests.support import assert_same, counters


@pytest.mark.parametrize("workers", [0, 2])
def test_subsets_come_in_the_callers_order(workers):
    with shmvec.Pool(counters(5), num_workers=workers, start_method="fork") as pool:
        pool.reset(seed=10)
        batch = pool.step([7, 8, 9], env_ids=[4, 0, 3])
        assert batch.env_ids.tolist() == [4, 0, 3]
        assert batch.obs.tolist() == [[4, 0, 1, 7], [0, 0, 1, 8], [3, 0, 1, 9]]
        batch = pool.reset(seed=[5, None], options=[{"a": 1}, {"b": 2}], env_ids=[3, 1])
        assert batch.obs[:, :2].tolist() == [[3, 1], [1, 1]]
        pool.reset(seed=100, env_ids=2)
        assert pool.get_attr("seeds") == [[10], [11, None], [12, 102], [13, 5], [14]]
        assert pool.get_attr("options", [3, 1]) == [[None, {"a": 1}], [None, {"b": 2}]]
        pool.set_attr("length", 2, env_ids=[4])
        assert pool.step([0] * 5).terminated.tolist() == [False] * 4 + [True]
        assert [obs[0] for obs in pool.call("_observe", 0, env_ids=[2, 1])] == [2, 1]
        assert pool.stats()["steps"] == 8


@pytest.mark.parametrize(("size", "workers"), [(1, 3), (2, 0), (3, 2), (4, 5), (5, 1), (7, 3)])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_each_envs_first_ready_trajectory_is_its_serial_one(size, workers, mode):
    make = partial(gym.make, "Taxi-v4", max_episode_steps=6)
    serial = [SyncVectorEnv([make], autoreset_mode=mode) for _ in range(7)]
    due = [(*env.reset(seed=3 + index), 0.0, False) for index, env in enumerate(serial)]
    visits, rng = np.zeros(7, int), np.random.default_rng(0)
    options = {"batch_size": size, "num_workers": workers, "autoreset_mode": mode, "start_method": "fork"}
    with shmvec.Pool([make] * 7, **options) as pool:
        pool.async_reset(seed=3)
        while visits.min() < 15:
            batch = pool.recv()
            assert len(set(batch.env_ids)) == size
            actions = rng.integers(6, size=size)
            pool.send(actions, batch.env_ids)
            for row, env in enumerate(batch.env_ids):
                obs, info, reward, truncated = due[env]
                assert (batch.obs[row], batch.rewards[row], batch.truncated[row]) == (obs, reward, truncated)
                assert_same(batch.infos["action_mask"][row], info["action_mask"][0])
                if "final_obs" in info:
                    assert_same(batch.infos["final_obs"][row], info["final_obs"][0])
                obs, reward, _, truncated, info = serial[env].step(actions[row : row + 1])
                due[env] = obs, info, reward, truncated
            visits[batch.env_ids] += 1


def test_a_ready_env_is_never_passed_over_by_a_later_one():
    with shmvec.Pool(counters(6), batch_size=1, num_workers=0) as pool:
        pool.async_reset()
        order = []
        for _ in range(18):
            order += (env_ids := pool.recv().env_ids).tolist()
            pool.send([0], env_ids)
    assert order == list(range(6)) * 3


def test_a_slow_env_holds_up_only_its_own_worker(tmp_path):
    def block(env):
        while env.index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)

    with shmvec.Pool(counters(4, on_step=block), batch_size=2, num_workers=2, start_method="fork") as pool:
        pool.reset()
        pool.send([0] * 4)
        for _ in range(50):
            assert sorted(pool.recv().env_ids) == [2, 3]
            pool.send([0, 0], [2, 3])
        pool.recv()
        with pytest.raises(shmvec.EnvTimeoutError, match="env 0"):
            pool.recv(timeout=0.05)
        (tmp_path / "go").touch()
        assert pool.recv().obs.tolist() == [[0, 0, 1, 0], [1, 0, 1, 0]]


def test_misuse_is_refused_at_once_and_changes_nothing():
    with shmvec.Pool(counters(4), batch_size=2, start_method="fork") as pool:
        with pytest.raises(shmvec.UsageError, match="there are 0"):
            pool.recv()
        pool.reset()
        pool.send([1], [0])
        for env_ids, message in [([0, 1], "already"), ([1, 1], "more than once"), ([1, 4], "no env 4")]:
            for method in pool.send, pool.step:
                with pytest.raises(shmvec.UsageError, match=message):
                    method([9, 9], env_ids)
        with pytest.raises(shmvec.UsageError, match="integers"):
            pool.send([9, 9], [False, True])
        with pytest.raises(ValueError, match="entries"):
            pool.send([9, 9], [1])
        with pytest.raises(shmvec.UsageError, match="there are 1"):
            pool.recv()
        pool.send([2], [1])
        assert pool.pending().tolist() == [0, 1]
        assert pool.recv().obs.tolist() == [[0, 0, 1, 1], [1, 0, 1, 2]]


def test_a_reset_drops_what_is_in_flight():
    with shmvec.Pool(counters(4), batch_size=2, start_method="fork") as pool:
        pool.reset()
        pool.send([1] * 4)
        pool.async_reset(env_ids=[1, 2])
        rows = sorted(pool.recv().obs.tolist() + pool.recv().obs.tolist())
        assert rows == [[0, 0, 1, 1], [1, 1, 0, -1], [2, 1, 0, -1], [3, 0, 1, 1]]
        pool.send([1] * 4)
        assert not pool.reset().obs[:, 2].any()
        assert not len(pool.pending())


def test_more_jobs_than_a_queue_holds():
    with shmvec.Pool(counters(400), num_workers=1, start_method="fork") as pool:
        pool.reset()
        for env in range(400):
            pool.send([env], [env])
        assert pool.recv().obs[:, 3].tolist() == list(range(400))


def test_a_refused_reset_drops_nothing():
    with shmvec.Pool(counters(2), num_workers=0) as pool:
        pool.reset()
        pool.send([1, 1])
        for reset in pool.reset, pool.async_reset:
            with pytest.raises(ValueError, match="entries"):
                reset(seed=[1])
        assert pool.recv().rewards.tolist() == [1, 1]


def test_envs_in_the_callers_process_do_not_starve():
    options = {"batch_size": 2, "num_workers": 2, "caller_steps": True, "start_method": "fork"}
    with shmvec.Pool(counters(4), **options) as pool:
        pool.async_reset()
        seen = set()
        for _ in range(10):
            time.sleep(0.01)
            seen.update(env_ids := pool.recv().env_ids)
            pool.send([0, 0], env_ids)
    assert seen == {0, 1, 2, 3}


@pytest.mark.parametrize("workers", [0, 2])
def test_polling_sees_only_timeouts_and_results(workers):
    with shmvec.Pool(counters(2, length=999), num_workers=workers, start_method="fork") as pool:
        batch = pool.reset()
        while batch.rewards[0] < 200:
            if not len(pool.pending()):
                pool.send([0, 0])
            with contextlib.suppress(shmvec.EnvTimeoutError):
                batch = pool.recv(timeout=0)
        assert pool.get_attr("t") == [200, 200]


def test_env_ids_may_be_changed_after_use():
    with shmvec.Pool(counters(3), num_workers=0) as pool:
        pool.reset()
        env_ids = np.array([0, 2])
        pool.step([1, 1], env_ids).env_ids[:] = env_ids[:] = 1
        assert pool.step([2, 3], np.array([0, 2])).obs.tolist() == [[0, 0, 2, 2], [2, 0, 2, 3]]


def test_workers_that_wake_each_other_survive_the_loss_of_any():
    count = 24  # Worker 0 wakes workers 4 to 7, and worker 4 wakes 20 to 23.
    fns, ones = counters(count, length=10**9), np.ones(count, int)
    with shmvec.Pool(fns, num_workers=count, max_restarts=4, start_method="fork") as pool:
        steps = pool.reset().obs[:, 2]
        for lost in [], [0], [21], [4, 20]:
            for worker in lost:
                os.kill(pool.worker_pids[worker], signal.SIGKILL)
                steps[worker] = -1
            for _ in range(3):
                steps += 1
                assert pool.step(ones).obs[:, 2].tolist() == steps.tolist()
        relays = pool._stepper.broadcast(lambda session: len(session._relays))
    assert relays == [4] * 5 + [0] * 19


@pytest.mark.parametrize("workers", [0, 1])
def test_more_orders_than_a_queue_holds_survive_a_restart(workers):
    fns = counters(300, on_step=lambda env: env.index == 200 and env.seeds == [200] and 1 / 0)
    with shmvec.Pool(fns, num_workers=workers, batch_size=300, max_restarts=1, start_method="fork") as pool:
        pool.reset(seed=0)
        for env in range(300):
            pool.send([env], [env])
        batch = pool.recv()
    assert batch.env_ids.tolist() == list(range(300))
    assert batch.truncated.tolist() == [False] * 200 + [True] * 100
    assert batch.obs[:200, 3].tolist() == list(range(200))
