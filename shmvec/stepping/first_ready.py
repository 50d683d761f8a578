"""First-ready stepping: envs are sent off in any groups, and come back as they finish."""

from typing import Any

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.errors import ShmvecError, UsageError
from shmvec.stepping.results import SCRATCH, Batch
from shmvec.stepping.selection import Selection, bit_mask
from shmvec.stepping.stepper import Stepper, StepTicket
from shmvec.workers.faults import name_envs
from shmvec.workers.session import Session

#: A ticket for one worker, those of its envs that have not been handed out, and the same as bits.
_Entry = tuple[StepTicket, Array, int]

_SMALL_BATCH = 4  # Up to this size, each env has an order of its own, whatever that costs.
_CHEAP_NS = 50_000  # A worker whose envs step this fast gains less from a second order than that costs.
_ORDER_NS = 2_500_000  # Beyond two, an order should hold this much work: each wakes the caller for a spin.
_MOST_PIECES = 32
_ORDERS_PER_ESTIMATE = 256  # For each worker.
_NO_ENVS = np.zeros(0, np.int64)


class FirstReady:
    """`_entries` changes by single stores, so an interrupt cannot leave it half changed.

    The envs of one order become ready together. So a worker's envs are sent in several pieces, as many as
    their cost allows.
    """

    def __init__(self, stepper: Stepper, batch_size: int) -> None:
        self._stepper, self._group, self.batch_size = stepper, stepper.group, batch_size
        self._entries: list[_Entry] = []  # Oldest first.
        self._step_in_turn = all(stepper.broadcast(Session.steps_in_turn))
        self._in_lockstep = False  # Whether the last `recv` waited for all envs.
        self._round_ns = _MOST_PIECES * _ORDER_NS  # A step of all envs of the slowest worker, once measured.
        self._counted = np.zeros((len(stepper.splits), 2), np.int64)  # Env steps and busy nanoseconds, then.
        self._orders_left = _ORDERS_PER_ESTIMATE * len(stepper.splits)
        self._choose_pieces()

    def resize(self, batch_size: int) -> None:
        self.batch_size, self._in_lockstep = batch_size, False
        self._choose_pieces()

    def pending(self) -> Array:
        """The ids of the envs that are in flight or ready."""
        return np.sort(np.concatenate([_NO_ENVS, *(env_ids for _, env_ids, _ in self._sent())]))

    def require_idle(self, selection: Selection | None) -> None:
        if self._entries:
            env_ids, _, bits = selection or self._stepper.selector.everything
            for entry in self._sent():
                if entry[2] & bits:
                    busy = env_ids[np.isin(env_ids, self.pending())]
                    raise UsageError(f"{name_envs(busy.tolist())}: already stepping; recv the result first")

    def discard(self, seed: Any, options: Any, selection: Selection | None) -> None:
        """Ahead of a reset, wait for these envs if they are in flight, and drop their results."""
        if self._entries:
            self._stepper.check_reset(seed, options, selection)
            dropped, _, bits = selection or self._stepper.selector.everything
            entries = []
            for entry in self._sent():
                ticket, env_ids, held = entry
                if not held & bits:
                    entries.append(entry)
                elif held & ~bits:
                    self._stepper.wait(ticket)
                    entries.append((ticket, env_ids[~np.isin(env_ids, dropped)], held & ~bits))
                else:
                    self._group.wait(ticket)
            self._entries = entries

    def reset(self, seed: Any, options: Any, env_ids: Any) -> None:
        selection = self._select(env_ids)
        self.discard(seed, options, selection)
        self._start(self._stepper.prepare_share_resets(seed, options, selection), selection)

    def send(self, actions: Any, env_ids: Any) -> None:
        if type(env_ids) is np.ndarray and env_ids.shape == (0,):  # Those of a batch of no rows.
            for leaf in self._stepper.action_tree.leaves:
                if count := len(leaf.pick(actions)):
                    raise ValueError(f"{leaf.name} has {count} entries, but env_ids is empty")
            return
        if self._orders_left <= 0:
            self._estimate_cost()
        selection = self._select(env_ids)
        self.require_idle(selection)
        self._orders_left -= len(selection.shares)
        self._start(self._stepper.prepare_share_steps(actions, selection), selection)

    def recv(self, timeout: float, at_least: int) -> Batch:
        entries, pending = self._sent(), 0
        for entry in entries:
            pending += len(entry[1])
        if pending < at_least:
            raise UsageError(
                f"recv needs {at_least} envs in flight or ready, but there are {pending}; "
                "call async_reset, send actions to the envs that you have received, or pass at_least"
            )
        if self._in_lockstep != (at_least == self._stepper.num_envs):
            self._in_lockstep = not self._in_lockstep
            self._choose_pieces()
        while not self.wait(at_least, timeout):
            if error := self._group.timed_out([entry[0] for entry in entries], timeout):
                raise error
        return self.take(self.batch_size)

    def wait(self, count: int, timeout: float) -> bool:
        """Wait until `count` envs are ready. Returns False if the time runs out first."""
        links, entries = self._group.links, self._sent()

        def enough() -> bool:
            missing = count
            for ticket, env_ids, _ in entries:
                if links[ticket.workers[0]].done >= ticket.number:
                    missing -= len(env_ids)
            return missing <= 0

        return self._group.wait_any(enough, timeout)

    def take(self, wanted: int) -> Batch:
        """Hand out up to `wanted` of the envs that `wait` has seen to be ready.

        Oldest first, so a ready env can be passed over only by those sent before it.
        """
        group, taken, rest = self._group, [], []
        for entry in self._entries:
            ticket, env_ids, held = entry
            if wanted and group.links[ticket.workers[0]].done >= ticket.number:
                if ticket.replies is not None or ticket.number in group.unclaimed:
                    self._stepper.take_in(ticket)
                if ticket.failed:  # `take_in` raises that only once, and the rows are half written.
                    raise ShmvecError(f"{name_envs(env_ids.tolist())}: a step was cut short; reset the envs")
                if len(env_ids) > wanted:
                    env_ids, left = env_ids[:wanted], env_ids[wanted:]
                    rest.append((ticket, left, held & ~bit_mask(env_ids)))
                taken.append(env_ids)
                wanted -= len(env_ids)
            else:
                rest.append(entry)
        env_ids = taken[0].copy() if len(taken) == 1 else np.concatenate(taken or [_NO_ENVS])
        batch = Batch._make((*self._stepper.reader.read(SCRATCH, env_ids), env_ids))
        self._entries = rest
        return batch

    def _estimate_cost(self) -> None:
        splits = self._stepper.splits
        counted = np.array([link.counters()[:2] for link in self._group.links])
        costs = [
            busy_ns * len(envs) // steps
            for envs, (steps, busy_ns) in zip(splits, (counted - self._counted).tolist(), strict=True)
            if steps > 0
        ]
        self._round_ns = max(costs, default=self._round_ns)
        self._counted, self._orders_left = counted, _ORDERS_PER_ESTIMATE * len(splits)
        self._choose_pieces()

    def _choose_pieces(self) -> None:
        """With two orders in its queue, a worker has one to run while the caller answers the other. With
        more, a slow env holds back fewer of those that step before it."""
        stepper = self._stepper
        pieces = 1 if self._round_ns < _CHEAP_NS else 2
        if self._in_lockstep or (self.batch_size == stepper.num_envs and not self._step_in_turn):
            pieces = 1
        elif self._step_in_turn and self.batch_size <= _SMALL_BATCH:
            pieces = stepper.num_envs
        elif self._step_in_turn:
            pieces = max(pieces, min(self._round_ns // _ORDER_NS, _MOST_PIECES))
        self._pieces = pieces

    def _sent(self) -> list[_Entry]:
        """The entries, less the last ones if an interrupt came before they were sent."""
        if self._entries and not self._entries[-1][0].sent:
            self._group.resume()
            self._entries = [entry for entry in self._entries if entry[0].sent]
        return self._entries

    def _select(self, env_ids: Any) -> Selection:
        selector = self._stepper.selector
        return selector.select(selector.everything.env_ids if env_ids is None else env_ids, self._pieces)

    def _start(self, tickets: list[StepTicket], selection: Selection) -> None:
        entries = self._sent().copy()
        for ticket, share in zip(tickets, selection.shares):  # noqa: B905
            entries.append((ticket, share.env_ids, share.bits))
        self._entries = entries
        self._group.send(tickets[0], tickets[1:])
