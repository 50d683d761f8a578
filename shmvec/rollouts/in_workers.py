"""A rollout in which each worker runs its own copy of the policy, and fills its envs' columns in place.

A worker has a builder of its own, and keeps it until the next rollout. So the call can always be sent again:
a worker goes on from where its policy raised, or gives the same part once more. A replacement begins at
step 0, whose row then reports the restart.
"""

import itertools
import pickle
import warnings
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.records import ALL
from shmvec.envs.block import EnvsFailed
from shmvec.errors import ShmvecError
from shmvec.policy.randomness import GlobalStreams, Streams, derive_seed
from shmvec.policy.sync import Sender, Update, fresh_copy
from shmvec.rollouts.balance import Balancer
from shmvec.rollouts.builder import Part, RolloutBuilder
from shmvec.rollouts.changes import Changes
from shmvec.rollouts.data import PolicyContext
from shmvec.rollouts.device import grad_mode, has_grad
from shmvec.rollouts.inputs import Settings, Source, Start
from shmvec.rollouts.loop import CUT_SHORT, Policy, take_turns
from shmvec.rollouts.rings import RolloutRing
from shmvec.rollouts.schedules import Schedule
from shmvec.rollouts.turns import Group, Turn, plan_turns
from shmvec.stepping.stepper import Stepper
from shmvec.workers.session import BlockBroken, Session

_serials = itertools.count()


class _Share(NamedTuple):
    """All that a worker needs to begin its columns."""

    serial: int
    ring_id: int
    settings: Settings
    start: Start
    infos: dict[Any, Any]  #: Those of `start.obs`.
    scaling: bytes  #: Pickled, since loading it imports numba, which `step_timeout` should not count.


class PolicyCopy(NamedTuple):
    update: Update
    is_watched: bool  #: Whether to find out if the policy changes itself.
    has_grad: bool


class PolicyCopier:
    """Copies a collector's policies for its workers."""

    def __init__(self, stepper: Stepper) -> None:
        stepper.broadcast(Session.import_modules, [__name__], key=__name__)
        self._sender = Sender()
        self._last_code: Any = None

    def copy(self, policy: Policy) -> PolicyCopy:
        """Watching costs a few percent of a short rollout, so only the first with each policy is watched."""
        function = getattr(policy, "func", policy)
        code = getattr(function, "__code__", type(function))
        copy = PolicyCopy(self._sender.snapshot(policy), code is not self._last_code, has_grad())
        self._last_code = code
        return copy


class _Reply(NamedTuple):
    part: Part
    pickled_infos: dict[int, list[Any]]  #: The leaves of the last infos that are not in the step buffers.
    changed: str | None  #: The name of something that the policy changed in itself.


class InWorkers(Schedule):
    def __init__(self, stepper: Stepper, ring: RolloutRing, builder: RolloutBuilder) -> None:
        super().__init__(stepper, ring, builder)
        self._envs = [slice(envs.start, envs.stop) for envs in stepper.splits]
        serial, infos, ids = next(_serials), stepper.reader.tables.info, builder.observations.env_ids
        scaling = pickle.dumps(builder.scaling and builder.scaling.frozen())
        self._shares = [
            _Share(
                serial, ring.id, builder.settings, builder.start.of(envs), infos.merged(ids[envs]), scaling
            )
            for envs in self._envs
        ]
        self._steps_before = stepper.group.stats()["steps"]
        self._replies: list[_Reply] = []

    def has_stepped(self) -> bool:
        self._stepper.group.settle()
        return bool(self._stepper.group.stats()["steps"] != self._steps_before)

    def run(self, policy: PolicyCopy, context: bool) -> None:
        stepper, group = self._stepper, self._stepper.group
        if not self._replies:
            stored = [policy.update.stored]
            requests = {
                worker: group.request(worker, _fill_columns, share, policy, context, descriptors=stored)
                for worker, share in enumerate(self._shares)
            }
            balancer = Balancer(stepper, self.builder.shape[0])
            ticket = group.submit(requests, retries=None)
            while not group.wait_any(lambda: group.is_done(ticket), 0):
                if self.check is not None:
                    self.check()
                group.sleep(balancer.tend())
            group.wait(ticket)
            self._replies = group.results([ticket])
        for envs, reply in zip(self._envs, self._replies, strict=True):
            stepper.reader.absorb(envs.start, [reply.pickled_infos, {}, {}, {}])
        self.builder.absorb([(envs, each.part) for envs, each in zip(self._envs, self._replies, strict=True)])
        changed = [reply.changed for reply in self._replies if reply.changed]
        if changed and policy.is_watched:  # If a filter makes it an error, the next call gives the rollout.
            warnings.warn(
                f"the policy changed its {changed[0]!r} in the workers, whose copies last one rollout; "
                "return it among the extras and set it in your policy, or leave in_workers off",
                RuntimeWarning,
                stacklevel=1,
            )


def _fill_columns(session: Session, share: _Share, copy: PolicyCopy, context: bool) -> _Reply:
    serial, kept = session.state.get(_Columns, (None, None))
    if serial != share.serial:
        with session.starting():
            kept = _Columns(session, share)
        session.state[_Columns] = share.serial, kept
    if isinstance(kept, _Reply):
        return kept
    streams = Streams(derive_seed(share.start.seed, kept.t), session.envs.start)
    with (
        fresh_copy(session, copy.update, streams, once=True) as policy,
        GlobalStreams(streams.seed_of("globals")),
    ):
        changes = Changes(policy) if copy.is_watched else None
        with grad_mode(copy.has_grad):
            kept.fill(policy, context)
        reply = _Reply(kept.builder.part(), kept.source.info.pickled, changes.first() if changes else None)
    session.state[_Columns] = share.serial, reply  # Without the builder, which holds the ring.
    return reply


class _Columns:
    """A worker's share of one rollout. A step is complete when it has been sent."""

    is_over = False  # A copy of the policy cannot reach the collector.

    def __init__(self, session: Session, share: _Share) -> None:
        self._session, self._first_infos, envs = session, share.infos, session.envs
        leaves = enumerate(share.settings.obs.leaves)
        pickled_obs = {index: np.empty(len(envs), object) for index, leaf in leaves if leaf.dtype is None}
        self.source = Source(*session.readers(), pickled_obs, session.schemas, lambda: True, envs.start)
        ring = session.ring(share.ring_id).slot((ALL, slice(envs.start, envs.stop)))
        self.builder = RolloutBuilder(
            share.settings, self.source, ring, share.start, pickle.loads(share.scaling)
        )
        if self.builder.scaling is not None:
            self.builder.observations.as_seen(share.start.obs)  # Loads the kernel.
        self._turns = plan_turns(share.ring_id, ring, [Group(slice(0, None), np.arange(len(envs)), None)])
        self.t = self._begun = 0  # The steps that are complete, and those begun.

    def fill(self, policy: Policy, context: bool) -> None:
        if self._begun > self.t:
            raise ShmvecError(CUT_SHORT)
        if not self.t:
            self.builder.outputs.clear()
        take_turns(self, self._turns[self.t :], policy, context)

    def receive(self, turn: Turn) -> None:
        self.builder.receive(turn)

    def context(self, turn: Turn) -> PolicyContext:
        infos = None if turn.t else deepcopy(self._first_infos)
        return self.builder.context(turn.cell, turn.group.env_ids, infos)

    def send(self, turn: Turn, columns: list[Any]) -> None:
        session, count = self._session, len(turn.terminated)
        # An env may keep or change its action.
        actions = [
            column.copy()
            if leaf.dtype is not None
            else [None] * count
            if column is None
            else deepcopy(column)
            for leaf, column in zip(self.builder.settings.actions.leaves, columns, strict=True)
        ]
        view = session.view(*turn.place)
        session.beat(count)
        self._begun = turn.t + 1
        try:
            session.block.step(range(count), actions, view)
        except Exception as error:  # It fails the worker, as in any other step.
            whole: Any = {None: error}
            raise BlockBroken(error.errors if isinstance(error, EnvsFailed) else whole) from None
        if pickled := session.take_pickled():
            *records, observations = pickled
            for table, leaves in zip(self.source[:3], records, strict=True):
                table.pickled.update(leaves)
            for index, values in observations.items():
                for row, value in values.items():
                    self.source.pickled_obs[index][row] = value
        self.t = turn.t + 1
