"""`recv(at_least=)`, a `batch_size` that changes, and how soon a finished env is ready."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from tests.engine.test_interrupts import interrupted_at
from tests.support import Scripted, assert_same, counters, eventually

FORK = {"start_method": "fork"}


def held_by(file, index):
    """For `on_step`: env `index` does not finish a step while `file` exists."""

    def hold(env):
        while env.index == index and file.exists():
            time.sleep(0.005)

    return hold


def drain(pool):
    batches = []
    while len(pool.pending()):
        batches.append(pool.recv(at_least=1))
    return batches


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pool_can_be_drained(workers):
    with shmvec.Pool(counters(7), batch_size=3, num_workers=workers, **FORK) as pool:
        pool.reset()
        pool.send(np.arange(7))
        batches = drain(pool)
        assert all(1 <= len(batch.env_ids) <= 3 for batch in batches)
        assert sorted(row for batch in batches for row in batch.obs.tolist()) == [
            [env, 0, 1, env] for env in range(7)
        ]
        with pytest.raises(shmvec.UsageError, match=r"needs 1 envs .* there are 0"):
            pool.recv(at_least=1)


def test_all_that_is_ready_comes_up_to_batch_size():
    with shmvec.Pool(counters(5), batch_size=3, num_workers=2, **FORK) as pool:
        pool.reset()
        pool.send([0] * 5)
        pool.get_attr("t")  # It is answered after the steps.
        assert [pool.recv(at_least=n).env_ids.tolist() for n in (0, 1, 0)] == [[0, 1, 2], [3, 4], []]


def test_a_batch_of_no_rows_has_the_usual_shapes():
    space = spaces.Dict(pos=spaces.Box(0, 1, (2,)), word=spaces.Text(3))
    obs = {"pos": np.zeros(2, np.float32), "word": "a"}
    with shmvec.Pool([lambda: Scripted(space, lambda _: obs)] * 2, num_workers=0) as pool:
        flags = np.zeros(0, bool)
        want = (
            {"pos": np.zeros((0, 2), np.float32), "word": ()},
            np.zeros(0),
            flags,
            flags,
            {},
            np.zeros(0, int),
        )
        assert_same(tuple(pool.recv(at_least=0)), want)


def test_sending_to_the_envs_of_an_empty_batch_does_nothing():
    with shmvec.Pool(counters(2), num_workers=0) as pool:
        batch = pool.recv(at_least=0)
        pool.send(np.zeros(0, int), batch.env_ids)
        assert not len(pool.pending())
        with pytest.raises(ValueError, match="1 entries"):
            pool.send([1], batch.env_ids)


@pytest.mark.parametrize(("size", "warm_up"), [(1, 0), (2, 600), (4, 600), (6, 0), (8, 0)])
def test_a_finished_env_does_not_wait_for_the_one_that_steps_after_it(tmp_path, size, warm_up):
    fns = counters(8, on_step=held_by(hold := tmp_path / "hold", 3), length=10**9)
    with shmvec.Pool(fns, batch_size=size, num_workers=1, **FORK) as pool:
        pool.async_reset()
        for _ in range(warm_up):  # Long enough for the envs to be known as cheap.
            pool.send([0] * size, pool.recv().env_ids)
        drain(pool)
        hold.touch()
        pool.send([0] * 8)
        early = []
        while len(early) < 3:
            early += pool.recv(20, at_least=1).env_ids.tolist()
        assert early == [0, 1, 2]
        assert not len(pool.recv(at_least=0).env_ids)
        with pytest.raises(shmvec.EnvTimeoutError, match="env 3"):
            pool.recv(0.01, at_least=1)
        hold.unlink()
        assert [env for batch in drain(pool) for env in batch.env_ids] == [3, 4, 5, 6, 7]


@pytest.mark.parametrize(("size", "seconds", "orders"), [(16, 0, 1), (8, 0.003, 16)])
def test_orders_are_few_in_lockstep_and_many_for_slow_envs(size, seconds, orders):
    fns = counters(16, on_step=lambda env: time.sleep(seconds))
    with shmvec.Pool(fns, batch_size=size, num_workers=0) as pool:
        pool.reset()
        for _ in range(20):
            before = pool.stats()["workers"][0]["jobs"]
            pool.send([0] * 16)
            while len(pool.pending()):
                pool.recv()
        assert pool.stats()["workers"][0]["jobs"] - before == orders


def test_a_native_vector_env_still_steps_as_a_whole():
    def make(n):
        return gym.make_vec("CartPole-v1", n, vectorization_mode="vector_entry_point")

    with shmvec.Pool(shmvec.batched(make, 4), autoreset_mode="NextStep", num_workers=0) as pool:
        pool.async_reset(seed=0)
        for _ in range(3):
            assert pool.recv(at_least=1).env_ids.tolist() == [0, 1, 2, 3]
            pool.send([0] * 4)


def test_setting_batch_size_takes_effect_or_raises():
    with shmvec.Pool(counters(6), batch_size=2, num_workers=2, **FORK) as pool:
        pool.async_reset()
        for size in 5, 1, 6, 3:
            pool.batch_size = size
            env_ids = pool.recv().env_ids
            assert len(env_ids) == pool.batch_size == size
            pool.send([0] * size, env_ids)
        for bad in 0, 7, 2.0, None, True:
            with pytest.raises(ValueError, match="batch_size must be an integer from 1 to 6"):
                pool.batch_size = bad
        for bad in -1, 4, 1.0:
            with pytest.raises(ValueError, match="at_least must be an integer from 0 to 3"):
                pool.recv(at_least=bad)
        assert pool.batch_size == 3
    with pytest.raises(shmvec.UsageError, match="closed"):
        pool.batch_size = 2


def test_polling_alone_restarts_a_dead_worker():
    with shmvec.Pool(counters(4), batch_size=2, num_workers=2, max_restarts=1, **FORK) as pool:
        pool.reset()
        os.kill(pool.worker_pids[1], signal.SIGKILL)
        pool.send([0] * 4)
        truncated = {}

        def poll():
            batch = pool.recv(at_least=0)
            truncated.update(zip(batch.env_ids.tolist(), batch.truncated.tolist(), strict=True))
            return len(truncated) == 4

        assert eventually(poll)
        assert truncated == {0: False, 1: False, 2: True, 3: True}


def test_draining_survives_an_interrupt_anywhere():
    with shmvec.Pool(counters(4, length=10**9), num_workers=2, batch_size=3, **FORK) as pool:
        pool.reset()

        def cycle():
            pool.batch_size = 5 - pool.batch_size
            pool.send([1] * 4)
            drain(pool)

        for line in range(500):
            interrupted_at(line, cycle)
            for batch in drain(pool):
                assert batch.obs[:, 0].tolist() == batch.env_ids.tolist()
            assert len(set(pool.step([1] * 4).obs[:, 2])) == 1  # All of them were sent, or none.
