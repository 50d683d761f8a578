"""Ctrl-C wherever Python can deliver it, in the code that opens and closes things."""

import gc
import os
import signal
from pathlib import Path

import psutil
import pytest

import shmvec
from shmvec.ipc import interpreter, template
from shmvec.workers import handles
from tests.conftest import descriptors
from tests.interrupts import Interrupter
from tests.support import counters, template_of

OPENING = "ipc/descriptors", "ipc/holder", "ipc/segment", "ipc/semaphore", "ipc/linux", "/socket.py"


def holdings():
    gc.collect()
    semaphores = Path("/proc/self/maps").read_text().count("/dev/shm/sem.")
    return len(descriptors()), len(psutil.Process().children()), semaphores


@pytest.mark.parametrize(
    ("start_method", "has_template", "files"),
    [
        ("fork", True, OPENING),
        ("fork", True, ["ipc/template", "ipc/interpreter"]),
        ("fork", False, ["ipc/started", "popen_fork"]),
        (None, False, ["ipc/interpreter"]),
    ],
    ids=["descriptors", "template", "fork", "interpreter"],
)
def test_an_interrupt_anywhere_in_a_restart_leaks_nothing(start_method, has_template, files, monkeypatch):
    names, fresh_name = [], handles.fresh_name
    monkeypatch.setattr(handles, "fresh_name", lambda: names.append(fresh_name()) or names[-1])
    interrupter = Interrupter(*files)
    with shmvec.Pool(counters(1), start_method=start_method, max_restarts=10**6) as pool:
        if not has_template:
            template_of(pool).kill()
            os.kill(pool.worker_pids[0], signal.SIGKILL)
        pool.reset()
        before = holdings()
        places = None
        while places != []:
            os.kill(pool.worker_pids[0], signal.SIGKILL)
            places = list(iter(lambda: interrupter.run(pool.reset), None))
            assert pool.step([7]).obs[0, 2:].tolist() == [1, 7]
            assert holdings() == before, places
    assert len(interrupter.visited) > 10
    assert [name for name in names if Path("/dev/shm", f"sem.{name[1:]}").exists()] == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_second_interrupt_while_an_abandoned_worker_is_reaped_leaks_nothing(monkeypatch):
    reap, armed, interrupted = interpreter.reap, [], []

    def interrupted_reap(pids):
        if pids and armed:
            interrupted.append(armed.pop())
            signal.raise_signal(signal.SIGINT)
        reap(pids)

    def reset():
        try:
            pool.reset()
        except KeyboardInterrupt:
            armed.append(True)
            raise

    for module in interpreter, template:
        monkeypatch.setattr(module, "reap", interrupted_reap)
    interrupter = Interrupter("ipc/template")
    with shmvec.Pool(counters(1), start_method="fork", max_restarts=10**6) as pool:
        before = holdings()
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        while interrupter.run(reset):
            gc.collect()
            armed.clear()
        assert holdings() == before
    assert interrupted


def test_an_interrupt_anywhere_in_a_large_message_leaks_nothing():
    interrupter = Interrupter(*OPENING, "ipc/channel")
    with shmvec.Pool(counters(1), start_method="fork") as pool:
        before, value = holdings(), os.urandom(1 << 16)
        while interrupter.run(lambda: (pool.set_attr("large", value), pool.get_attr("large"))):
            pass
        assert pool.get_attr("large") == [value]
        assert holdings() == before
    assert len(interrupter.visited) > 10


@pytest.mark.parametrize("method", ["recycle_workers", "load_state_dict"])
def test_after_an_interrupt_anywhere_all_envs_stand_at_one_step(method):
    interrupter = Interrupter("stepping/states", "workers/group")
    with shmvec.Pool(counters(2, length=10**6), num_workers=2, start_method="fork") as pool:
        pool.reset()
        state, t, place = pool.state_dict(), 0, True
        arguments = [state] if method == "load_state_dict" else []
        while place:
            place = interrupter.run(lambda: getattr(pool, method)(*arguments))
            rewards = pool.step([0, 0]).rewards.tolist()
            assert rewards in [[t + 1] * 2, *[[1, 1]] * len(arguments)], place
            t = pool.step([0, 0]).rewards[0]
        assert pool.stats()["restarts"] == 0
    assert len(interrupter.visited) > 50
