"""The orders in which a policy in the caller's process acts: for each group in turn, or for the ready ones.

Sending is one atomic commit, and all that a turn does before it can be done again. So the tickets that were
sent are the whole record of how far a rollout has come.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec.errors import EnvTimeoutError, ShmvecError, UsageError
from shmvec.rollouts.builder import RolloutBuilder
from shmvec.rollouts.data import PolicyContext
from shmvec.rollouts.loop import CUT_SHORT, REENTERED, Policy, take_turns
from shmvec.rollouts.rings import RolloutRing
from shmvec.rollouts.turns import Turn
from shmvec.stepping.stepper import Stepper, StepTicket
from shmvec.workers.protocol import BELL
from shmvec.workers.ticket import Ticket

_CHECK_SECONDS = 0.1


class Schedule:
    """Steps the envs of one rollout."""

    def __init__(self, stepper: Stepper, ring: RolloutRing, builder: RolloutBuilder) -> None:
        self._stepper, self.ring, self.builder = stepper, ring, builder
        self.is_over = False  #: Whether the collector has finished or dropped the rollout.
        #: If set, it is called while waiting, and may raise to stop the rollout.
        self.check: Callable[[], None] | None = None

    def has_stepped(self) -> bool:
        raise NotImplementedError

    def run(self, policy: Any, context: bool) -> None:
        """Take the steps that are left, and give them all to the builder."""
        raise NotImplementedError


class _InCaller(Schedule):
    """The policy runs in this process, and each step of a group is a ticket."""

    _sent: list[StepTicket] | dict[int, StepTicket]  # By the number of the turn.

    def receive(self, turn: Turn) -> None:
        ticket = self._sent[turn.previous]
        if self.check is not None:
            self._wait_checking(ticket, self.check)
        self._stepper.group.wait(ticket)
        if ticket.replies is not None:
            self._stepper.take_in(ticket)
        if ticket.failed:  # `take_in` raises that only once, and the rows are half written.
            raise ShmvecError(CUT_SHORT)
        self.builder.receive(turn)

    def _wait_checking(self, ticket: Ticket, check: Callable[[], None]) -> None:
        group = self._stepper.group
        while True:
            check()
            try:
                return group.wait(ticket, _CHECK_SECONDS)
            except EnvTimeoutError:
                if group.refusal is not None:  # It is a worker's `step_timeout` that has run out.
                    raise


class InTurn(_InCaller):
    """Every group takes step t before any takes step t + 1."""

    def __init__(self, stepper: Stepper, ring: RolloutRing, builder: RolloutBuilder) -> None:
        super().__init__(stepper, ring, builder)
        self._sent: list[StepTicket] = []
        self._tree = builder.settings.actions

    def has_stepped(self) -> bool:
        self._stepper.group.resume()
        if self._sent and not self._sent[-1].sent:  # An interrupt came before its commit.
            self._sent.pop()
        return bool(self._sent)

    def run(self, policy: Policy, context: bool) -> None:
        if not self.has_stepped():
            self.builder.outputs.clear()
        take_turns(self, self.ring.turns[len(self._sent) :], policy, context)

    def send(self, turn: Turn, columns: list[Any]) -> None:
        stepper, tree = self._stepper, self._tree
        actions = columns[0] if tree.is_leaf else tree.nest(columns)
        self._sent.append(ticket := stepper.prepare_step(actions, turn.selection, turn.place))
        stepper.group.send(ticket)

    def context(self, turn: Turn) -> PolicyContext:
        return self.builder.context(turn.cell, turn.group.env_ids)


class WhenReady(_InCaller):
    """Each group, which is some envs of one worker, goes at its own pace. One call acts for several."""

    def __init__(
        self, stepper: Stepper, ring: RolloutRing, builder: RolloutBuilder, groups: int, batch_size: int
    ) -> None:
        super().__init__(stepper, ring, builder)
        self._groups, self._batch_size = groups, batch_size
        self._sent: dict[int, StepTicket] = {}

    def has_stepped(self) -> bool:
        self._stepper.group.resume()
        self._sent = {number: ticket for number, ticket in self._sent.items() if ticket.sent}
        return bool(self._sent)

    def run(self, policy: Policy, context: bool) -> None:
        if not self.has_stepped():
            self.builder.outputs.clear()
        turns, sent, groups = self.ring.turns, self._sent, self._groups
        end = len(turns) - groups
        # The next turn of each group that has steps left. Sorted, those furthest behind come first.
        due = [n for n in range(end) if n not in sent and (n < groups or n - groups in sent)]
        while due:
            batch = self._wait_for_batch([turns[number] for number in due])
            self._act(batch, policy, context)
            taken = {turn.number for turn in batch}
            due = sorted(n for n in (n + groups if n in taken else n for n in due) if n < end)
        for turn in turns[end:]:
            self.receive(turn)

    def _wait_for_batch(self, due: list[Turn]) -> list[Turn]:
        group, sent, batch = self._stepper.group, self._sent, list[Turn]()

        def is_full() -> bool:
            if self.check is not None:
                self.check()
            batch.clear()
            room, links, ready = self._batch_size, group.links, 0
            for turn in due:
                ticket = sent.get(turn.previous)
                if ticket is None or links[ticket.workers[0]].done >= ticket.number:
                    ready += (size := len(turn.terminated))
                    if size <= room:
                        batch.append(turn)
                        room -= size
            return ready >= self._batch_size or len(batch) == len(due)

        group.wait_any(is_full)
        return batch

    def _act(self, batch: list[Turn], policy: Policy, context: bool) -> None:
        builder, stepper, sent = self.builder, self._stepper, self._sent
        for turn in batch:
            if turn.t:
                self.receive(turn)
        env_ids = np.concatenate([turn.group.env_ids for turn in batch])
        steps = np.array([turn.t for turn in batch for _ in range(len(turn.terminated))])
        cell = steps, env_ids
        obs = builder.observations.show(cell, steps, env_ids)
        output = policy(obs, builder.context(cell, env_ids)) if context else policy(obs)
        if self.is_over:
            raise UsageError(REENTERED)
        columns, tickets, stop = builder.outputs.store(cell, len(env_ids), output), [], 0
        for turn in batch:
            rows = slice(stop, stop := stop + len(turn.terminated))
            actions = stepper.action_tree.nest([None if each is None else each[rows] for each in columns])
            sent[turn.number] = ticket = stepper.prepare_step(actions, turn.selection, turn.place)
            ticket.order |= BELL
            tickets.append(ticket)
        stepper.group.send(tickets[0], tickets[1:])


def ready_groups(splits: Sequence[range], batch_size: int) -> list[slice]:
    """Groups for `WhenReady`. A worker gets two or more, so that it has one to step while the policy acts for
    the other. Their size divides `batch_size`, so that batches are full."""
    most = max(len(splits[0]) // 2, 1)
    size = max(each for each in range(1, min(most, batch_size) + 1) if batch_size % each == 0)
    return [slice(first, min(first + size, envs.stop)) for envs in splits for first in envs[::size]]
