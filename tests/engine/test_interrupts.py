"""Ctrl-C and other signals, at real moments and at every line."""

import itertools
import linecache
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shmvec
from shmvec.ipc import started
from tests.support import Counter, counters, run_script, start_script

PACKAGE = str(Path(shmvec.__file__).parent)


def interrupted_at(line, function):
    """Run `function`, raising KeyboardInterrupt at its n-th line in shmvec. Returns whether it got there."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and not opens_finally(frame) and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        # A tracer that raises inside an `except` leaves that exception current. A generator contains that.
        next(function() for _ in [0])
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def opens_finally(frame):
    """Python runs no signal handler between entering a `finally` and the first call in it."""
    before = [linecache.getline(frame.f_code.co_filename, frame.f_lineno - n).split()[:1] for n in (2, 1)]
    return before[1] == ["finally:"] or before == [["finally:"], ["try:"]]


@pytest.mark.parametrize("mail", [False, True], ids=["lane", "jobs"])
@pytest.mark.parametrize("then", ["step", "call"])
def test_a_step_happens_for_all_envs_or_for_none(mail, then):
    fns = counters(4, length=10**9, on_step=lambda env: {"t": str(env.t) if mail else env.t})
    with shmvec.Pool(fns, num_workers=2, start_method="fork") as pool:
        pool.reset()
        outcomes = set()
        for line in itertools.count():
            for _ in range(2):
                t = int(pool.step(np.full(4, 1)).obs[0, 2])
            if not interrupted_at(line, lambda: pool.step(np.full(4, 2))):
                break
            if then == "call":
                assert pool.get_attr("t", env_ids=0)[0] in (t, t + 1)
            batch = pool.step(np.full(4, 3))
            now = int(batch.obs[0, 2])
            assert batch.obs.tolist() == [[env, 0, now, 3] for env in range(4)]
            assert [int(value) for value in batch.infos["t"]] == batch.rewards.tolist() == [now] * 4
            outcomes.add(now - t)
        with ThreadPoolExecutor() as other_thread:
            other_thread.submit(pool.close).result()
    assert outcomes == {1, 2}


def test_first_ready_stepping_survives_an_interrupt_anywhere():
    with shmvec.Pool(counters(4, length=10**9), num_workers=2, batch_size=2, start_method="fork") as pool:
        pool.async_reset()
        latest = np.full(4, -1)

        def cycle():
            batch = pool.recv()
            assert batch.obs[:, 0].tolist() == batch.env_ids.tolist()
            assert (batch.obs[:, 2] > latest[batch.env_ids]).all()
            latest[batch.env_ids] = batch.obs[:, 2]
            pool.send([1, 1], batch.env_ids)

        for line in range(400):
            interrupted_at(line, cycle)
            if len(idle := np.setdiff1d(range(4), pool.pending())):
                pool.send(np.ones(len(idle), int), idle)
            cycle()
        assert latest.min() > 0


def test_ctrl_c_in_a_terminal_reaches_only_the_parent(tmp_path):
    source = """
        import time, shmvec
        from tests.support import counters
        slow = lambda env: env.t == 1 and (print("in step", flush=True) or time.sleep(1))
        with shmvec.Pool(counters(2, on_step=slow), num_workers=2) as pool:
            pool.reset()
            try:
                pool.step([1, 1])
            except KeyboardInterrupt:
                print(pool.step([2, 2]).obs[:, 2:].tolist())
    """
    with start_script(source, tmp_path, process_group=0) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate()
    assert (out.splitlines()[-1], err) == ("[[2.0, 2.0], [2.0, 2.0]]", "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGALRM])
@pytest.mark.parametrize("error", [TimeoutError, SystemExit])
def test_a_handlers_exception_gets_through_a_wait(number, error):
    parent = os.getpid()

    def signal_parent(env):
        if env.t == 1:
            time.sleep(0.1)
            os.kill(parent, number)
            time.sleep(0.3)

    def handler(*_):
        raise error

    with shmvec.Pool(counters(1, on_step=signal_parent), start_method="fork") as pool:
        pool.reset()
        previous = signal.signal(number, handler)
        try:
            with pytest.raises(error):
                pool.step([1])
        finally:
            signal.signal(number, previous)
        assert pool.step([2]).obs.tolist() == [[0, 0, 2, 2]]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_an_exit_in_the_callers_process_restarts_nothing():
    with shmvec.Pool(counters(1, on_step=lambda _: sys.exit(3)), num_workers=0, max_restarts=1) as pool:
        pool.reset()
        with pytest.raises(SystemExit):
            pool.step([0])
        assert pool.stats()["restarts"] == 0


def test_a_start_method_keeps_a_native_handler_and_hands_a_deferred_one_its_frame(tmp_path):
    source = """
        import faulthandler, os, signal, sys, shmvec
        from tests.support import counters
        signal.signal(signal.SIGINT, lambda number, frame: print("in", frame.f_code.co_name))
        faulthandler.register(signal.SIGINT, sys.stdout, chain=True)
        def forked():
            signal.raise_signal(signal.SIGINT)
        os.register_at_fork(after_in_parent=forked)
        shmvec.Pool(counters(1), start_method="fork").close()
        print("closed")
        signal.raise_signal(signal.SIGINT)
    """
    during, after = run_script(source, tmp_path).split("closed")
    assert "in forked" in during
    assert "most recent call first" in after


def test_a_second_ctrl_c_ends_a_start_that_hangs():
    reached = []
    with pytest.raises(KeyboardInterrupt), started._ctrl_c_deferred():
        for count in 1, 2:
            signal.raise_signal(signal.SIGINT)
            reached.append(count)
    assert reached == [1]


def test_an_interrupt_while_a_replacement_in_the_callers_process_is_set_up():
    interrupts = [KeyboardInterrupt]

    class Env(Counter):
        def reset(self, *, seed=None, options=None):
            if seed and interrupts:
                raise interrupts.pop()
            return super().reset(seed=seed)

    with shmvec.Pool(
        [lambda: Env(on_step=lambda env: env.seeds == [0] and 1 / 0)], num_workers=0, max_restarts=1
    ) as pool:
        pool.reset(seed=0)
        with pytest.raises(KeyboardInterrupt):
            pool.step([0])
        pool.reset()
        assert pool.step([5]).obs[0, 2:].tolist() == [1, 5]
