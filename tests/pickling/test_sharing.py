"""What multiprocessing can hand to a child is shared with the envs, however it is sent."""

import ctypes
import gc
import multiprocessing
import os
import socket
import threading

import numpy as np
import pytest

import shmvec
from tests.support import Probe, eventually, run_script

SPAWN, FORK = multiprocessing.get_context("spawn"), multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("error:an env factory")


@pytest.fixture(params=["factory", "set_attr", "call", "inline"])
def holding(request):
    """A function from an object to a pool of three envs that hold it."""

    def make(held):
        options = {"num_workers": 0 if request.param == "inline" else 2}
        if request.param == "factory":
            return shmvec.Pool([lambda: Probe(held)] * 3, **options)
        pool = shmvec.Pool([Probe] * 3, **options)
        if request.param == "call":
            pool.call("__setattr__", "held", held)
        else:
            pool.set_attr("held", held)
        return pool

    return make


def increment(value, times=20):
    for _ in range(times):
        with value.get_lock():
            value.value += 1


def test_proxies_pipes_sockets_and_values(holding):
    (near, far), (here, there), value = multiprocessing.Pipe(), socket.socketpair(), SPAWN.Value("i", 0)

    def use(env):
        settings, pipe, end, counter = env.held
        pipe.send(settings["level"])
        end.send(b"x")
        increment(counter)

    with SPAWN.Manager() as manager, near, far, here, there:
        settings = manager.dict(level=1)
        with holding((settings, far, there, value)) as pool:
            settings["level"] = 7
            pool.call("run", use)
        assert ([near.recv() for _ in range(3)], here.recv(9), value.value) == ([7] * 3, b"xxx", 60)


def test_locks_of_the_fork_context_in_calls():
    value, queue, event, lock = FORK.Value("i", 0), FORK.Queue(), FORK.Event(), FORK.Lock()
    threads = threading.active_count()

    def use(env):
        value, queue, event, lock = env.held
        increment(value)
        queue.put((event.wait(5), lock.acquire(timeout=0.01)))

    with shmvec.Pool([Probe] * 3, num_workers=2) as pool, lock:
        pool.set_attr("held", (value, queue, event, lock))
        event.set()
        pool.call("run", use)
        assert [queue.get(timeout=20) for _ in range(3)] == [(True, False)] * 3
    assert value.value == 60
    assert eventually(lambda: gc.collect() is None or threading.active_count() == threads)


@pytest.mark.filterwarnings("always:an env factory")
@pytest.mark.parametrize("make", [lambda: FORK.Array("d", 1), lambda: np.frombuffer(FORK.RawArray("d", 1))])
def test_what_only_a_fork_shares_makes_the_workers_fork(make):
    shared = make()
    with (
        pytest.warns(UserWarning, match="forked"),
        shmvec.Pool([lambda: Probe(shared)] * 4, num_workers=2) as pool,
    ):
        shared[0] = 5
        assert pool.call("run", lambda env: env.held[0]) == [5] * 4


def test_a_replacement_shares_them_too():
    queue, value = SPAWN.Queue(), SPAWN.RawValue(ctypes.c_int, 0)
    with shmvec.Pool([lambda: Probe(queue)], max_restarts=1) as pool:
        pool.set_attr("value", value)
        os.kill(pool.worker_pids[0], 9)
        pool.reset()
        value.value = 4
        pool.call("run", lambda env: env.held.put(env.value.value))
        assert queue.get(timeout=20) == 4


def test_more_pipes_than_one_message_holds():
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(260)]
    with shmvec.Pool([lambda end=end: Probe(end) for _, end in pipes], num_workers=2) as pool:
        pool.call("run", lambda env: env.held.send(1))
    assert sum(near.recv() for near, _ in pipes) == 260


def test_shared_memory_outlives_the_workers_that_opened_it(tmp_path):
    source = """
        import time, shmvec
        from multiprocessing.shared_memory import SharedMemory
        from tests.support import Probe
        with shmvec.Pool([Probe]) as early:
            memory = SharedMemory(create=True, size=8)
            name = memory.name
            early.set_attr("held", memory)
        with shmvec.Pool([lambda: Probe(SharedMemory(name))]) as pool:
            memory.buf[0] = 9
            print(pool.call("run", lambda env: env.held.buf[0]))
        SharedMemory(name).close()
        memory.unlink()
    """
    assert run_script(source, tmp_path) == "[9]\n"
