"""First-ready stepping: envs are sent off in any groups, and come back as they finish."""

from typing import Any

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.errors import ShmvecError, UsageError
from shmvec.stepping.results import SCRATCH, Batch
from shmvec.stepping.selection import Selection, bit_mask
from shmvec.stepping.stepper import Stepper, StepTicket
from shmvec.workers.faults import name_envs

#: A ticket for one worker, those of its envs that have not been handed out, and the same as bits.
_Entry = tuple[StepTicket, Array, int]

_CHEAP_NS = 50_000  # A worker whose envs step this fast gains less from a second order than that costs.
_SENDS_PER_ESTIMATE = 128  # For each worker.


class FirstReady:
    """`_entries` changes by single stores, so an interrupt cannot leave it half changed."""

    def __init__(self, stepper: Stepper, batch_size: int) -> None:
        self._stepper, self._group, self._batch_size = stepper, stepper.group, batch_size
        self._entries: list[_Entry] = []  # Oldest first.
        self._pieces = 1 if batch_size == stepper.num_envs else 2  # The orders for all of a worker's envs.
        self._sends_left = _SENDS_PER_ESTIMATE * len(stepper.splits)
        self._counted = np.zeros(2, np.int64)  # Env steps and busy nanoseconds, at the last estimate.

    def pending(self) -> Array:
        """The ids of the envs that are in flight or ready."""
        return np.sort(np.concatenate([np.zeros(0, np.int64), *(env_ids for _, env_ids, _ in self._sent())]))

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
        self._sends_left -= 1
        if self._sends_left <= 0:
            self._choose_pieces()
        selection = self._select(env_ids)
        self.require_idle(selection)
        self._start(self._stepper.prepare_share_steps(actions, selection), selection)

    def recv(self, timeout: float) -> Batch:
        group, entries = self._group, self._sent()
        pending = 0
        for entry in entries:
            pending += len(entry[1])
        if pending < self._batch_size:
            raise UsageError(
                f"recv needs {self._batch_size} envs in flight or ready, but there are {pending}; "
                "call async_reset, or send actions to the envs that you have received"
            )
        while not group.wait_any(self._has_batch, timeout):
            if error := group.timed_out([entry[0] for entry in entries], timeout):
                raise error
        # Oldest first, so a ready env can be passed over only by those sent before it.
        taken, rest, wanted = [], [], self._batch_size
        for entry in entries:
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
        env_ids = taken[0].copy() if len(taken) == 1 else np.concatenate(taken)
        batch = Batch._make((*self._stepper.reader.read(SCRATCH, env_ids), env_ids))
        self._entries = rest
        return batch

    def _has_batch(self) -> bool:
        links, missing = self._group.links, self._batch_size
        for ticket, env_ids, _ in self._entries:
            if links[ticket.workers[0]].done >= ticket.number:
                missing -= len(env_ids)
        return missing <= 0

    def _choose_pieces(self) -> None:
        """With two orders in its queue, a worker has one to run while the caller answers the other."""
        splits = self._stepper.splits
        counted = np.sum([link.counters()[:2] for link in self._group.links], axis=0)
        steps, busy_ns = (counted - self._counted).tolist()
        self._counted, self._sends_left = counted, _SENDS_PER_ESTIMATE * len(splits)
        if steps > 0 and self._batch_size < self._stepper.num_envs:
            self._pieces = 1 if busy_ns * len(splits[0]) < _CHEAP_NS * steps else 2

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
