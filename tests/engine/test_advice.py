"""Errors that name their cure."""

import errno
import os

import gymnasium as gym
import posix_ipc
import pytest

import shmvec
from tests.support import Counter, counters


def told(caught):
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


@pytest.mark.parametrize("ask", [lambda _: breakpoint(), lambda _: input()], ids=["breakpoint", "input"])
def test_asking_for_the_keyboard(ask, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    with shmvec.Pool(counters(1, on_step=ask)) as pool, pytest.raises(Exception, check=bool) as caught:
        pool.reset()
        pool.step([0])
    assert "num_workers=0" in told(caught)


@pytest.mark.parametrize(("workers", "refuse"), [(0, lambda: 1 / 0), (1, lambda: 1 / 0), (1, os.abort)])
def test_a_simulator_that_allows_one_instance(workers, refuse):
    def make():
        return Counter() if shmvec.env_index() == 0 else refuse()

    with pytest.raises((ZeroDivisionError, shmvec.WorkerDiedError)) as caught:
        shmvec.Pool([make] * 2, num_workers=workers)
    assert "num_workers=len(env_fns)" in told(caught)
    with pytest.raises((ZeroDivisionError, shmvec.WorkerDiedError)) as caught:
        shmvec.Pool([refuse] * 2, num_workers=workers)
    assert "num_workers" not in told(caught)


class Costly(Counter):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward, 0.5, *rest


@pytest.mark.parametrize(
    "make", [Costly, lambda: gym.wrappers.TimeLimit(Costly(), 9)], ids=["bare", "wrapped"]
)
def test_a_step_that_returns_six_values(make):
    with shmvec.Pool([make], num_workers=0) as pool, pytest.raises(ValueError) as caught:
        pool.reset()
        pool.step([0])
    assert "such as a cost, into the info" in told(caught)
    assert "env 0" in told(caught)


def test_a_read_only_dev_shm(monkeypatch):
    """Mounting one takes privileges, so only what the system answers is changed."""

    class Refused:
        close = posix_ipc.Semaphore.close

        def __init__(self, *_):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(posix_ipc, "Semaphore", Refused)
    monkeypatch.setattr(posix_ipc, "SharedMemory", Refused)
    with pytest.raises(shmvec.ShmvecError, match=r"/dev/shm must be writable.*--tmpfs /dev/shm"):
        shmvec.Pool(counters(1))
    with shmvec.Pool(counters(1), num_workers=0) as pool:
        assert pool.reset().obs.tolist() == [[0, 0, 0, -1]]


def test_env_index_outside_a_factory():
    with pytest.raises(shmvec.UsageError, match="factory"):
        shmvec.env_index()
    with (
        shmvec.Pool(counters(1, on_step=lambda _: shmvec.env_index())) as pool,
        pytest.raises(shmvec.UsageError),
    ):
        pool.reset()
        pool.step([0])


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_worker_init_is_raised(workers):
    with pytest.raises(ZeroDivisionError):
        shmvec.Pool(counters(2), num_workers=workers, worker_init=lambda worker: 1 / 0)
