"""Runs one subject while a thread sends real signals to its workers and to this process."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable
from types import FrameType
from typing import Any

import psutil

from benchmarks.chaos.model import require

HANG_SECONDS = 60
#: How often each fault is drawn. A stop lasts until `step_timeout` has the worker replaced, so it is rare.
WEIGHTS = {"interrupt": 50, "kill": 20, "pause": 15, "interrupt worker": 5, "stop": 2}
OPTIONS = {"max_restarts": 10**6, "start_timeout": 10}

# A thread could send a signal only while the main thread has released the GIL, so another process sends them.
_SENDER = """
import os, signal, sys, time
for line in sys.stdin:
    time.sleep(float(line))
    if os.getppid() == int(sys.argv[1]):
        os.kill(int(sys.argv[1]), signal.SIGINT)
"""


class Subject:
    """One class under test. A subclass builds `owner`, and puts what must be closed on `stack`."""

    owner: Any
    weights = WEIGHTS
    overlap = 0.3  #: The chance that a fault does not wait for the recovery from the last one.

    def __init__(self, stack: contextlib.ExitStack, rng: random.Random, options: dict[str, Any]) -> None:
        self.stack, self.rng, self.options = stack, rng, options
        self.parent = os.getpid()  #: Of the workers.
        self.failures_due: queue.SimpleQueue[None] = queue.SimpleQueue()  #: An item for each "raise" fault.
        self.rows = 0  #: How many have been checked.
        self.armed = False
        self.interrupts: deque[str] = deque(maxlen=3)  #: Where the last ones hit, for a failure's report.
        self.start()

    def start(self) -> None:
        raise NotImplementedError

    def advance(self) -> None:
        """Make a call through `attempt`, and check what it returns."""
        raise NotImplementedError

    def attempt(self, function: Callable[..., Any], *args: Any) -> tuple[bool, Any]:
        """Call `function`, open to Ctrl-C. Returns whether it finished, and its result."""
        try:
            self.armed = True
            return True, function(*args)
        except KeyboardInterrupt as interrupt:
            places = traceback.walk_tb(interrupt.__traceback__)
            self.interrupts.append(" > ".join(f"{frame.f_code.co_name}:{line}" for frame, line in places))
            return False, None
        finally:
            self.armed = False

    def interruptible(self, frame: FrameType | None) -> bool:
        """Only shmvec and what it calls are under test, not the code that keeps its results."""
        while self.armed and frame is not None:
            if frame.f_globals.get("__name__", "").partition(".")[0] == "shmvec":
                return True
            frame = frame.f_back
        return False


class _Injector(threading.Thread):
    def __init__(
        self, subject: Subject, faults: int, rng: random.Random, on_fault: Callable[[], None]
    ) -> None:
        super().__init__(daemon=True)
        self._subject, self._faults, self._rng, self._on_fault = subject, faults, rng, on_fault
        self._raised: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.counts: Counter[str] = Counter()
        self.workers: set[psutil.Process] = set()  #: All that it has signalled.
        self.cancelled = False

    def on_interrupt(self, _: int, frame: FrameType | None) -> None:
        self._raised.put(raises := self._subject.interruptible(frame))
        if raises:
            raise KeyboardInterrupt

    def run(self) -> None:
        subject, rng, command = (
            self._subject,
            self._rng,
            [sys.executable, "-S", "-c", _SENDER, str(os.getpid())],
        )
        weights = subject.weights
        kinds = list(weights)[: self._faults]  # Even a short run has each kind.
        kinds += rng.choices(list(weights), list(weights.values()), k=self._faults - len(kinds))
        rng.shuffle(kinds)
        with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, bufsize=1) as self._sender:
            for kind in kinds:
                delay, choice, patient = rng.random() * 0.004, rng.random(), rng.random() >= subject.overlap
                while not (self.cancelled or self._inflict(kind, delay, choice)):
                    delay = random.random() * 0.002
                self.counts[kind] += 1
                self._on_fault()
                for _ in range(3 * patient):
                    rows = subject.rows
                    while subject.rows == rows and not self.cancelled:
                        time.sleep(0.001)

    def _inflict(self, kind: str, delay: float, choice: float) -> bool:
        """Returns whether the fault hit. psutil never signals a process id that has been reused."""
        if kind == "interrupt":
            print(delay, file=self._sender.stdin)
            return self._raised.get(timeout=HANG_SECONDS)
        time.sleep(delay)
        if kind == "raise":
            self._subject.failures_due.put(None)
            return True
        if not (pids := [pid for pid in self._subject.owner.worker_pids if pid]):
            return False
        try:
            worker = psutil.Process(pids[int(choice * len(pids))])
            if worker.ppid() != self._subject.parent or worker.status() == psutil.STATUS_ZOMBIE:
                return False
            self.workers.add(worker)
            if kind == "interrupt worker":
                worker.send_signal(signal.SIGINT)
            elif kind == "kill":
                worker.kill()
            else:
                worker.suspend()
                if kind == "pause":
                    time.sleep(5 * delay)
                    worker.resume()
        except psutil.NoSuchProcess:
            return False
        return True


def run(
    kind: type[Subject], faults: int, seed: str, options: dict, on_fault: Callable[[], None]
) -> Counter[str]:
    """Inflict `faults` on a new subject. Returns the count of each kind, of restarts and of rows checked."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
    with contextlib.ExitStack() as stack:
        subject = kind(stack, random.Random(f"calls {seed}"), OPTIONS | options)
        injector = _Injector(subject, faults, random.Random(f"faults {seed}"), on_fault)
        previous = signal.signal(signal.SIGINT, injector.on_interrupt)
        injector.start()
        try:
            calm, next_beat = 0, 0.0
            while calm < 20:
                rows = subject.rows
                subject.advance()
                calm += not injector.is_alive()
                if subject.rows > rows and time.monotonic() > next_beat:
                    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
                    next_beat = time.monotonic() + 1
        except Exception as error:
            error.add_note(
                "\n  ".join(
                    [f"After {dict(injector.counts)}. The last interrupts hit in:", *subject.interrupts]
                )
            )
            raise
        finally:
            injector.cancelled = True
            injector.join()
            signal.signal(signal.SIGINT, previous)
        restarts = subject.owner.stats()["restarts"]
    faulthandler.cancel_dump_traceback_later()
    require(injector.counts.total() == faults, "the faults stopped early", injector.counts)
    require(not any(map(psutil.Process.is_running, injector.workers)), "a worker outlived its owner")
    return injector.counts + Counter({"restarts": restarts, "rows checked": subject.rows})
