"""One order for some workers, and what came back."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from shmvec.ipc.channel import Message
from shmvec.workers.protocol import BELL, CALL, REQUEST


class Request(NamedTuple):
    """What goes to one worker by the control channel, along with an order."""

    payload: Any
    descriptors: Sequence[Any] = ()
    #: Once it has succeeded, replacements of the worker run it too, until these keys are used again.
    keys: Sequence[Hashable] = ()


class Ticket:
    """Tickets are sent in the order of their numbers. A worker publishes the number of the last that it has
    finished, so no other record of what is in flight is needed."""

    __slots__ = "number", "order", "replies", "requests", "sent", "workers"

    def __init__(self, number: int, order: int, workers: Sequence[int]) -> None:
        self.number = number
        self.order = order
        self.workers = workers
        self.sent = False  #: After an interrupt, this is right once `WorkerGroup.resume` has run.
        self.requests: Mapping[int, Request] | None = None  #: By worker.
        #: By worker: its reply, or why it has none. A step has one only if some of its results were pickled.
        self.replies: dict[int, Message | Exception] | None = None

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise TypeError("a vector env cannot be copied while a step is pending; take its result first")

    def answer(self, worker: int, reply: Message | Exception) -> None:
        if self.replies is None:
            self.replies = {}
        self.replies[worker] = reply


class CallTicket(Ticket):
    """`retries` is how many more workers may run it after a failure. None is any number, as for a step."""

    __slots__ = ("retries",)

    def __init__(self, number: int, requests: Mapping[int, Request], retries: int | None) -> None:
        super().__init__(number, CALL | REQUEST | BELL, list(requests))
        self.requests, self.retries = requests, retries
