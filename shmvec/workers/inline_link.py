"""The link to a block in the caller's own process."""

from collections.abc import Sequence
from typing import NamedTuple

from shmvec.errors import ShmvecError
from shmvec.ipc.channel import MemoryChannel, Message
from shmvec.pickling.codec import CopyCodec
from shmvec.workers import protocol as p
from shmvec.workers.link import Common, Link, read_word
from shmvec.workers.protocol import DONE, FINISHED, ISSUED
from shmvec.workers.session import Session
from shmvec.workers.ticket import Ticket


class InlineWiring(NamedTuple):
    channel: MemoryChannel
    words: memoryview
    session: Session

    def link(self, worker: int, common: Common) -> Link:
        return InlineLink(worker, common, self)


class InlineLink(Link):
    """A link to a block in this process. Its orders run when the caller waits for them."""

    def __init__(self, worker: int, common: Common, wiring: InlineWiring) -> None:
        super().__init__(worker, common)
        self.codec = CopyCodec(for_requests=True)
        self.channel, self.words, self._session = wiring
        self.spin = self._run_one
        self._setups: dict[int, Ticket] = {}  # By place in the queue.

    def close(self) -> None:
        super().close()
        self.spin = read_word  # The method would keep this link in a cycle.
        self._session.close()

    def sleep_for_any(self, links: Sequence[Link], seconds: float) -> None:
        if self.failure is None:
            super().sleep_for_any(links, seconds)

    def _block(self, number: int) -> None:
        self._run_one(self.words, DONE, number)

    def _run_one(self, words: memoryview, index: int, number: int) -> int:
        if self.hung_up:
            pass
        elif words[p.STARTED] > words[FINISHED]:
            self._end_interrupted()
        elif words[ISSUED] > words[FINISHED]:
            self._session.run_next()
        else:
            words[DONE] = max(words[DONE], self._entry(words[FINISHED])[1])
        return words[DONE]

    def poll(self) -> bool:
        if self.done >= self.last_number() or self.failure is not None:
            return False
        self.wait(self.done + 1)
        return True

    def silence(self) -> float:
        return 0.0

    def _send_request(self, seq: int, ticket: Ticket) -> bool:
        if ticket.order & p.SETUP:
            self._setups[seq] = ticket
        return super()._send_request(seq, ticket)

    def _end_interrupted(self) -> None:
        self.read_mail()
        words = self.words
        seq = words[p.STARTED]
        if self.failure is not None:
            return
        if seq in self._setups:  # It is run again, ahead of the requests that are waiting.
            assert isinstance(self.channel, MemoryChannel)
            self.channel.send_first(Message(seq, *(self._setups[seq].requests or {})[self.worker][:2]))
            words[p.STARTED] = seq - 1
        else:
            message = "an interrupt cut this step short in the caller's process; reset the envs"
            self._answer(number := self._entry(seq)[1], ShmvecError(message))
            words[FINISHED], words[DONE] = seq, number
