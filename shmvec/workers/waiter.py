"""How a worker waits for its next order, and on which core."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from os import sched_yield

from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed
from shmvec.ipc.semaphore import MOST_UNTAKEN, Semaphore
from shmvec.ipc.spinner import Spinner
from shmvec.workers.protocol import BELL, DEPTH, DISMISSED, FINISHED, ISSUED, ISSUED_AT, QUEUE, RELAY

_IDLE_SECONDS = 0.25  # How soon a sleeping worker notices a lost token, or a client that has gone.
_LOOK_NS = 3_000_000  # How often it checks that it is at home.


class Waiter:
    """Spins briefly, then sleeps.

    With a worker for each core, the scheduler sees one busy process too many, and often leaves a
    core to the waiting caller and two workers on another. So such a worker has a `home`, where it
    is woken and to which it returns. It is never pinned while its envs run.
    """

    def __init__(self, words: memoryview, go: Semaphore, channel: Channel, home: int | None) -> None:
        self._words, self._go, self._channel, self._home = words, go, channel, home
        self._spinner = Spinner()

    def orders(self) -> Iterator[None]:
        """Yield once for each order, when it is in the queue, until the worker is dismissed."""
        words, spinner = self._words, self._spinner
        next_look = math.inf if self._home is None else 0
        taken = words[FINISHED]  # The last order whose token has been taken, or given up on.
        for seq in itertools.count(taken + 1):
            issued = words[ISSUED] >= seq or spinner.until(words, ISSUED, seq) >= seq
            if not issued or seq - taken > MOST_UNTAKEN:
                posted = seq - taken if issued else seq - taken - 1
                if self._go.take_up_to(posted) < posted or not issued:
                    self._sleep(seq)
                taken = seq
            if words[ISSUED_AT] > next_look:
                next_look = words[ISSUED_AT] + _LOOK_NS
                self._go_home()
            yield
            if words[DISMISSED]:
                return

    def _go_home(self) -> None:
        if self._home is not None and linux.current_core() != self._home:
            with linux.held_to(self._home):
                pass

    def _sleep(self, seq: int) -> None:
        words = self._words
        with contextlib.nullcontext() if self._home is None else linux.held_to(self._home):
            taken = self._take(seq)
            if taken and not (
                words[QUEUE + 2 * (seq % DEPTH)] & (BELL | RELAY) or self._spinner.is_resting()
            ):
                sched_yield()  # Being woken may have taken the core from a client with others to wake.
                self._spinner.came_back(words[ISSUED_AT])
        while not taken:
            self._channel.peek()  # Raises if the client has gone.
            if words[DISMISSED]:
                raise ChannelClosed
            taken = self._take(seq)

    def _take(self, seq: int) -> bool:
        """Take order `seq`'s token, or do without if the order has stood in the queue for a whole wait."""
        issued = self._words[ISSUED] >= seq
        return (self._go.take(_IDLE_SECONDS) or issued) and self._words[ISSUED] >= seq
