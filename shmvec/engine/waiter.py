"""How a worker waits for its next job, and on which core."""

import contextlib
from os import sched_yield
from time import perf_counter_ns

from shmvec.engine.protocol import BELL, CROWDED, DEPTH, DISMISSED, ISSUED, ISSUED_AT, QUEUE
from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed
from shmvec.ipc.semaphore import Semaphore, spin_until

_IDLE_SECONDS = 0.25  # How soon a sleeping worker notices a lost token, or a client that has gone.
_LOOK_NS = 300_000  # How often it checks that it is at home.
_LATE_NS = 300_000  # A job that starts later than this counts as lost time.
_TOO_MUCH_NS = 10_000_000  # So much lost time means a rival,
_CROWDED_NS = 250_000_000  # and no spinning for this long.


class Waiter:
    """Spins briefly, then sleeps. Two refinements keep the scheduler from undoing that.

    With a worker for each core, the scheduler sees one busy process too many, and often leaves a
    core to the waiting caller and two workers on another. So such a worker has a `home`, where it
    is woken and to which it returns. It is never pinned while its envs run.

    A yield hands an unrelated busy process a whole time slice, whereas a sleeper that is woken takes
    the core from it. So a worker that is repeatedly late for its job stops yielding for a while.
    """

    def __init__(self, words: memoryview, go: Semaphore, channel: Channel, home: int | None) -> None:
        self._words, self._go, self._channel, self._home = words, go, channel, home
        self._lost = self._late_at = self._crowded_until = self._next_look = 0

    def wait(self, seq: int) -> None:
        """Return once job `seq` is in the queue."""
        words = self._words
        if self._crowded_until or not (spin_until(words, ISSUED, seq) and self._go.take()):
            self._sleep(seq)
        now = perf_counter_ns()
        if now - words[ISSUED_AT] > _LATE_NS:
            self._note(now, now - words[ISSUED_AT])
        if now > self._next_look and self._home is not None:
            self._next_look = now + _LOOK_NS
            if linux.current_core() != self._home:
                with linux.held_to(self._home):
                    pass

    def _note(self, now: int, late: int) -> None:
        """Lost time is forgiven at an eighth of the clock's pace, and one hiccup counts for little."""
        self._lost = max(self._lost - (now - self._late_at) // 8, 0) + min(late, _TOO_MUCH_NS // 5)
        self._late_at = now
        if self._lost > _TOO_MUCH_NS:
            self._lost, self._crowded_until, self._words[CROWDED] = 0, now + _CROWDED_NS, 1

    def _sleep(self, seq: int) -> None:
        words = self._words
        if not (words[ISSUED] >= seq and self._go.take()):
            with contextlib.nullcontext() if self._home is None else linux.held_to(self._home):
                taken = self._take(seq)
                if not (self._crowded_until or words[QUEUE + 2 * (seq % DEPTH)] & BELL):
                    sched_yield()  # Being woken may have taken the core from a client with others to wake.
            while not taken:
                self._channel.peek()  # Raises if the client has gone.
                if words[DISMISSED]:
                    raise ChannelClosed
                taken = self._take(seq)
        if self._crowded_until and perf_counter_ns() > self._crowded_until:
            self._crowded_until = words[CROWDED] = 0

    def _take(self, seq: int) -> bool:
        """Take job `seq`'s token, or do without if the job has stood in the queue for a whole wait."""
        issued = self._words[ISSUED] >= seq
        return (self._go.take(_IDLE_SECONDS) or issued) and self._words[ISSUED] >= seq
