"""Collects one rollout on a thread, for `collect_async`."""

import atexit
import contextvars
import math
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from shmvec.buffers.actions import is_tensor
from shmvec.policy.weights import is_array
from shmvec.rollouts.changes import Changes, is_parameter
from shmvec.rollouts.data import Rollout
from shmvec.rollouts.device import grad_mode, has_grad

_POLL_SECONDS = 0.05
_STOP_SECONDS = 10.0  # For the policy's call in hand to return.


class Background:
    """The caller can be interrupted anywhere, so it uses neither `Thread.join` nor an `Event`: an interrupt
    can leave those wrong or locked."""

    def __init__(self, collect: Callable[[Callable[[], None]], Rollout]) -> None:
        """`collect(check)` runs on the thread. It calls `check` while it waits, which raises to stop it."""
        self.future: Future[Rollout] = Future()
        self.is_claimed = False  #: Whether the caller has got the future.
        self.has_rollout = False
        self._is_over = self._is_stopped = False
        self._first = dict[str, str]()  # Whether the thread began, or the caller gave it up before that.
        self._running = threading.Lock()
        self._running.acquire()
        arguments = self._run, collect, has_grad()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=arguments, name="shmvec-collect", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def wait(self, timeout: float = math.inf) -> bool:
        """Returns whether it has ended. Its own thread does not wait."""
        if not self.is_claimed and self._first.setdefault("was", "caller") == "caller":
            return True
        deadline = time.monotonic() + (0 if threading.current_thread() is self._thread else timeout)
        while not self._is_over and time.monotonic() < deadline:
            self._running.acquire(timeout=_POLL_SECONDS)
        return self._is_over

    def stop(self) -> None:
        self._is_stopped = True
        self.wait(_STOP_SECONDS)

    def _check(self) -> None:
        if self._is_stopped:
            raise CancelledError("the collector was closed before this rollout was complete")

    def _run(self, collect: Callable[[Callable[[], None]], Rollout], grad: bool) -> None:
        if self._first.setdefault("was", "thread") != "thread":
            return
        atexit.register(self.stop)  # A daemon thread that is inside torch at exit aborts the process.
        outcome: Rollout | BaseException | None = None
        try:
            if self.future.set_running_or_notify_cancel():
                with grad_mode(grad):
                    outcome = collect(self._check)
                self.has_rollout = True
        except BaseException as error:
            outcome = error
        atexit.unregister(self.stop)
        self._is_over = True  # Before the future's callbacks run, which may use the collector.
        self._running.release()
        if isinstance(outcome, BaseException):
            self.future.set_exception(outcome)
        elif outcome is not None:
            self.future.set_result(outcome)


def watch_weights(policy: Any, state_rows: int | None) -> Callable[[], None]:
    """Returns a function that warns if a learner has changed the policy's weights since this call.

    Arrays with `state_rows` rows are taken for recurrent state, which the policy itself changes.
    """

    def is_weight(value: Any) -> bool:
        return (
            is_parameter(value) if is_tensor(value) else is_array(value) and state_rows not in value.shape[:2]
        )

    def warn() -> None:
        if name := changes.first():
            warnings.warn(
                f"the policy's {name!r} changed while collect_async was running, so the rollout mixes old "
                "and new weights; pass in_workers=True, which copies the policy at the call, or act with a "
                "copy of the network that you update between rollouts",
                RuntimeWarning,
                stacklevel=1,
            )

    changes = Changes(policy, is_weight)
    return warn
