"""Puts Ctrl-C off until the local worker is between two steps, since an env cannot go on from half of one."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from shmvec.ipc import linux

PATIENCE_SECONDS = 3.0  #: A step that takes longer after Ctrl-C may be hung, and is interrupted.


def hold_interrupts(work: Callable[[Callable[[], bool]], None]) -> None:
    """Run `work(is_interrupted)`, and only then raise a KeyboardInterrupt that a signal caused meanwhile.

    A second one is raised at once. Signal handlers run when they always do: only their exception waits.
    """
    handlers = _interrupting_handlers()
    restores = {number: linux.save_action(number) for number in handlers}
    held: list[KeyboardInterrupt] = []
    timers: list[threading.Timer] = []
    working = holding = True

    def hold(number: int, frame: Any) -> None:
        try:
            handlers[number](number, frame)
        except KeyboardInterrupt as interrupt:
            if not holding or (held and working):
                raise
            held.append(interrupt)
            if working:
                again = threading.get_ident(), number
                timers.append(threading.Timer(PATIENCE_SECONDS, signal.pthread_kill, again))
                timers[0].start()

    try:
        for number in handlers:
            signal.signal(number, hold)
        work(lambda: bool(held))
    finally:
        working = False
        for timer in timers:
            timer.cancel()
        try:
            for number, handler in handlers.items():
                if signal.getsignal(number) is hold:  # An env may have set its own.
                    signal.signal(number, handler)
                    restores[number]()
        finally:
            holding = False
        if held:
            raise held.pop()


def _interrupting_handlers() -> dict[int, Any]:
    """That of Ctrl-C, and of any signal that has been made to act like it."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {
        number: handler
        for number in range(1, 32)
        if (handler := signal.getsignal(number)) is signal.default_int_handler
        or (number == signal.SIGINT and callable(handler))
    }
