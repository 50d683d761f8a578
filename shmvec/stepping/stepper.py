"""Turns steps and resets into orders for a group of workers, and finished orders into results.

Every step takes one path: prepare, send, wait, read. The vector env classes and collectors differ only in
what they do between those.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from shmvec.buffers.records import Rows
from shmvec.buffers.rewards import RewardReader
from shmvec.buffers.ring import Ring
from shmvec.buffers.step_buffers import StepBuffers
from shmvec.buffers.tree import Array
from shmvec.envs.block import AUTORESET_MODES, SAME_STEP
from shmvec.envs.rewards import reward_reader
from shmvec.envs.spaces import common_tree
from shmvec.errors import ShmvecError, UsageError
from shmvec.ipc.descriptors import explain_shortage
from shmvec.ipc.process import Child
from shmvec.stepping.calls import EnvCalls
from shmvec.stepping.copies import factories_for_copy
from shmvec.stepping.results import ALL, SCRATCH, InfoStyle, Result, ResultReader, Tables, merged_infos
from shmvec.stepping.selection import Seeds, Selection, Selector, Share, pick, spread_options
from shmvec.stepping.states import EnvStates
from shmvec.workers import protocol as p
from shmvec.workers import rebuilds
from shmvec.workers.gate import IN_USE, ForkGuard, close_unless_busy, exclusive
from shmvec.workers.group import WorkerGroup
from shmvec.workers.options import Options
from shmvec.workers.protocol import BELL, FORMAT, SLOT, SOME, STEP, destination
from shmvec.workers.session import Session
from shmvec.workers.supervisor import Supervision, Supervisor
from shmvec.workers.ticket import Request, Ticket

#: A ring's id and a slot of it.
Place = tuple[int, int]


class StepTicket(Ticket):
    """A step or reset."""

    __slots__ = "failed", "rows", "slot"

    def __init__(self, number: int, order: int, workers: Sequence[int], rows: Rows, slot: int) -> None:
        # It does not call the base class, which would cost a step of cheap envs 1%.
        self.number = number
        self.order = order
        self.workers = workers
        self.sent = self.failed = False
        self.requests = self.replies = None
        self.rows = rows  #: Its envs.
        self.slot = slot  #: Where its results go.


class Stepper:
    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]] | Supervision,
        options: Mapping[str, Any],
        *,
        autoreset_mode: Any = SAME_STEP,
        read_infos: InfoStyle = merged_infos,
        equal_spaces: Sequence[str] = ("observation_space", "action_space"),
        track_float32: bool = False,
        vector_rewards: bool = False,
        cast_rewards: bool = False,
        most_workers: int | None = None,
        lend: bool = True,
        libraries: Sequence[str] = (),
        copyable: bool = False,
    ) -> None:
        """Start workers for `env_fns`, or take over those of a supervisor.

        The spaces of all envs must lie alike in memory, and those named in `equal_spaces` be equal.
        With `track_float32`, `tables.reward_is_float32` is kept. An owner that steps into rings of its own
        sets `lend` false, and saves the memory of the slots that would be lent. Workers import `libraries`
        as they start. Without `vector_rewards`, an env that gives one fails, even if it has a `reward_space`.
        They are float64, or with `cast_rewards` in the dtype of that space.
        An owner sets `copyable` if `copy.deepcopy` works for all else that it has.
        """
        self._settings = {name: value for name, value in locals().items() if name not in ("self", "env_fns")}
        self.autoreset_mode = getattr(autoreset_mode, "value", autoreset_mode)
        if self.autoreset_mode not in AUTORESET_MODES:
            raise ValueError(f"autoreset_mode must be one of {AUTORESET_MODES}, not {autoreset_mode!r}")
        self.options = Options.parse(options)
        if not isinstance(env_fns, Supervision):
            env_fns = Supervisor(env_fns, self.options, most_workers=most_workers, libraries=libraries)
        self.supervisor, self.splits, self.specs = env_fns, env_fns.splits, env_fns.specs
        self.num_envs = len(self.specs)
        self._seeds = Seeds(self.splits)
        self.group = WorkerGroup(self.supervisor, self._seeds.restore_call)
        #: An owner that has `exclusive` methods of its own keeps this as its `_gate`.
        self.gate = self._gate = threading.RLock(), self.group
        self._finalizer = weakref.finalize(self, close_unless_busy, *self.gate)
        self._fork_guard = ForkGuard(self.group)
        self.selector = Selector(self.splits)
        self.calls = EnvCalls(self.gate, self.selector, self.options.restart == "env")
        self.states = EnvStates(self.gate, self.selector, self._seeds, self.autoreset_mode)
        self._ring_ids = itertools.count()
        self._unread: StepTicket | None = None  # The last ticket of `step` or `reset`, until it is read.
        try:
            with explain_shortage():
                vectors = reward_reader(self.specs, cast_rewards) if vector_rewards else None
                self._lay_out(equal_spaces, read_infos, track_float32, lend, vectors)
        except BaseException:
            self.close()
            raise

    def _lay_out(
        self,
        equal_spaces: Sequence[str],
        read_infos: InfoStyle,
        track_float32: bool,
        lend: bool,
        vectors: RewardReader | None,
    ) -> None:
        self.obs_tree = common_tree(self.specs, "observation", "observation_space" in equal_spaces)
        self.action_tree = common_tree(self.specs, "action", "action_space" in equal_spaces)
        self._buffers = StepBuffers(self.obs_tree, self.action_tree, self.num_envs)
        self._actions = self._buffers.actions
        tables = Tables(self._buffers, self.group.schemas, self.autoreset_mode)
        self.reader = ResultReader(self.obs_tree, self.num_envs, tables, read_infos, lend, vectors)
        self.group.connect()
        setup = self.obs_tree.shape, self.action_tree.shape, self.num_envs, self.autoreset_mode, track_float32
        self.broadcast(Session.configure, *setup, descriptors=[self._buffers.arena.descriptor], key="buffers")
        if vectors:
            kinds = [vectors.arena.descriptor]
            self.broadcast(Session.allow_vector_rewards, vectors.shape, descriptors=kinds, key="rewards")
        self._use_ring(self.reader)
        # `step` uses this one again and again.
        self._whole_step = StepTicket(0, STEP, self.group.to_all[1], ALL, SCRATCH)
        if self.options.restart == "env":
            self.broadcast(rebuilds.enable, self.supervisor.max_restarts, key="rebuilds")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "cannot copy or pickle this object, whose envs are in worker processes; make another from the "
            "same env_fns, and pass it this one's state_dict() if it has that method"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stepper":
        """One with new workers, whose envs are in the state of these."""
        if not (self._settings["copyable"] and isinstance(self.supervisor, Supervisor)):
            self.__reduce__()
        try:
            state = self.states.save()
        except UsageError as error:
            raise TypeError(f"cannot copy this vector env: {error}") from error
        twin = Stepper(factories_for_copy(self.supervisor, self.calls), **self._settings)
        try:
            twin.states.loader(state)()
        except BaseException:
            twin.close()
            raise
        memo.update({id(self.gate): twin.gate, id(self.group): twin.group})  # Owners hold these too.
        return twin

    @property
    def scratch(self) -> Place:
        """Where results go that are read by copy."""
        return self.reader.ring_id, SCRATCH

    def step(self, actions: Any, selection: Selection | None = None) -> Result:
        """`start_step` and `finish` in one. This is the hot path, so `exclusive` is spelled out."""
        lock, group = self._gate
        try:
            if not lock.acquire(False):
                raise UsageError(IN_USE)
            if group.refusal is not None:
                raise UsageError(group.refusal)
            reader, ticket = self.reader, self._whole_step
            slot = reader.free_slot() if reader.leases else SCRATCH
            if (
                selection is None
                and self._unread is None
                and slot is not None
                and (action_format := self._actions.write_usual(actions)) is not None
            ):
                ticket.sent = False
                ticket.slot = slot
                ticket.number = next(group.numbers)
                ticket.order = self._step_order | slot << SLOT | action_format << FORMAT
            else:
                ticket = self.prepare_step(actions, selection)
                reader = self.reader
            self._unread = ticket
            group.send(ticket)
            group.wait(ticket)
            if ticket.replies is not None:
                self.take_in(ticket)
            self._unread = None
            return reader.readers[ticket.slot]() if selection is None else reader.read(SCRATCH, ticket.rows)
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:
                pass

    @exclusive
    def reset(self, seed: Any = None, options: Any = None, selection: Selection | None = None) -> Result:
        return self.finish(self._start(self.prepare_reset(seed, options, selection)))

    @exclusive
    def start_step(self, actions: Any, selection: Selection | None = None) -> StepTicket:
        """The first half of `step`. If the next step or reset starts before `finish`, this one is dropped."""
        return self._start(self.prepare_step(actions, selection))

    @exclusive
    def start_reset(self, seed: Any = None, options: Any = None, mask: Array | None = None) -> StepTicket:
        """Envs outside `mask` are not reset, and give their current observations again."""
        return self._start(self.prepare_reset(seed, options, mask=mask))

    @exclusive
    def finish(self, ticket: StepTicket, timeout: float = math.inf) -> Result:
        self.wait(ticket, timeout)
        self._unread = None
        return self.reader.read(ticket.slot, ticket.rows)

    def prepare_step(
        self, actions: Any, selection: Selection | None = None, into: Place | None = None
    ) -> StepTicket:
        """Store the actions, and make the ticket for `group.send`.

        A caller that keeps several in flight gives each a place to go `into`, and sees to it that no env is
        in two at once.
        """
        if self._unread is not None:
            self._drop_unread()
        if selection is None:
            if (action_format := self._actions.write_usual(actions)) is not None:
                return self._ticket(STEP | action_format << FORMAT, None, into)
            action_format, pickled = self._actions.write(actions, ALL, self.num_envs)
        else:
            action_format, pickled = self._actions.write(actions, selection.env_ids, len(selection.env_ids))
        ticket = self._ticket(STEP | action_format << FORMAT, selection, into)
        if pickled:
            self._attach_actions(ticket, (selection or self.selector.everything).shares, pickled)
        return ticket

    def prepare_reset(
        self,
        seed: Any,
        options: Any,
        selection: Selection | None = None,
        into: Place | None = None,
        mask: Array | None = None,
    ) -> StepTicket:
        """As `prepare_step`."""
        attach = self._reset_arguments(seed, options, selection, mask)
        ticket = self._ticket(p.RESET, selection, into)
        attach(ticket, (selection or self.selector.everything).shares)
        return ticket

    def prepare_share_steps(self, actions: Any, selection: Selection) -> list[StepTicket]:
        """As `prepare_step`, with a ticket for each share, so that each can be read when it is ready."""
        if self._unread is not None:
            self._drop_unread()
        action_format, pickled = self._actions.write(actions, selection.env_ids, len(selection.env_ids))
        tickets = self._share_tickets(STEP | action_format << FORMAT, selection)
        for ticket, share in zip(tickets, selection.shares, strict=True) if pickled else ():
            self._attach_actions(ticket, [share], pickled)
        return tickets

    def prepare_share_resets(self, seed: Any, options: Any, selection: Selection) -> list[StepTicket]:
        attach = self._reset_arguments(seed, options, selection, None)
        tickets = self._share_tickets(p.RESET, selection)
        for ticket, share in zip(tickets, selection.shares, strict=True):
            attach(ticket, [share])
        return tickets

    def wait(self, ticket: StepTicket, timeout: float = math.inf) -> None:
        """Afterwards its rows can be read."""
        self.group.wait(ticket, timeout)
        if ticket.replies is not None:
            self.take_in(ticket)

    def take_in(self, ticket: StepTicket) -> None:
        """Give the reader what a finished ticket sent by the control channel. Raises if it failed."""
        try:
            for worker in self.group.replies(ticket):
                self.reader.absorb(self.splits[worker].start, self.group.result(ticket, worker))
        except ShmvecError:
            ticket.failed, ticket.replies = True, None  # So that it is raised once.
            raise
        ticket.replies = None  # They can be large, and its envs may be in a newer ticket by the next call.

    def check_reset(self, seed: Any, options: Any, selection: Selection | None) -> None:
        """Raise what a reset with these arguments would, for a caller that has something to give up first."""
        env_ids = (selection or self.selector.everything).env_ids
        self._seeds.spread(seed, env_ids)
        spread_options(options, len(env_ids))

    def select(self, env_ids: Any, pieces: int = 1) -> Selection | None:
        """Check `env_ids`. None stands for all envs in order."""
        return None if env_ids is None else self.selector.select(env_ids, pieces)

    @exclusive
    def broadcast(
        self, function: Callable[..., Any], *args: Any, descriptors: Sequence[Any] = (), key: Hashable = None
    ) -> list[Any]:
        """`function(session, *args)` in every worker; with a `key`, in their replacements too."""
        group, keys = self.group, () if key is None else (key,)
        workers = range(len(self.splits))
        return group.run(
            {w: group.request(w, function, *args, descriptors=descriptors, keys=keys) for w in workers}
        )

    def add_ring(self, ring: Ring) -> int:
        """Let the workers write into `ring`. Returns its id."""
        if ring.depth > p.MOST_SLOTS:
            raise ValueError(f"a ring may have at most {p.MOST_SLOTS} slots, not {ring.depth}")
        ring_id = next(self._ring_ids)
        self.broadcast(
            Session.add_ring, ring_id, ring.depth, descriptors=[ring.arena.descriptor], key=ring_id
        )
        return ring_id

    def drop_ring(self, ring_id: int) -> None:
        self.broadcast(Session.drop_ring, ring_id)
        self.group.forget(ring_id)

    @property
    def worker_pids(self) -> list[int]:
        return [pid for pid in self.supervisor.pids() if pid is not None]

    @property
    def processes(self) -> list[Child]:
        """Empty if the workers are a server's."""
        return self.supervisor.children if isinstance(self.supervisor, Supervisor) else []

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self, timeout: float | None = None) -> None:
        """A `timeout` bounds the whole of it, in place of `close_timeout` for each env."""
        lock = self._gate[0]
        if not lock.acquire(False):
            raise UsageError("another thread is using this pool; close it once that call has returned")
        try:
            self.group.close(timeout)
        finally:
            self._finalizer.detach()
            self._unread = None
            for name in "_buffers", "_actions", "reader":
                vars(self).pop(name, None)  # With these go the mappings that the caller does not hold.
            lock.release()

    def _start(self, ticket: StepTicket) -> StepTicket:
        self._unread = ticket
        self.group.send(ticket)
        return ticket

    def _drop_unread(self) -> None:
        """An interrupt or a timeout has cut the last step short, and its rows may still be written."""
        if self._unread is not None:
            self.group.resume()
            if self._unread.sent:
                self.group.wait(self._unread)
            self._unread.replies = None
            self._unread = None

    def _ticket(self, order: int, selection: Selection | None, into: Place | None) -> StepTicket:
        group = self.group
        ring, slot = into or (self._free_place() if selection is None else self.scratch)
        number, order = next(group.numbers), order | destination(ring, slot)
        if selection is None:
            flag, workers = group.to_all
            return StepTicket(number, order | flag, workers, ALL, slot)
        self._buffers.marks[selection.env_ids] = number
        workers = [share.worker for share in selection.shares]
        return StepTicket(number, order | SOME, workers, selection.env_ids, slot)

    def _share_tickets(self, order: int, selection: Selection) -> list[StepTicket]:
        order |= BELL | destination(self.reader.ring_id, SCRATCH)
        numbers, tickets = self.group.numbers, []
        for worker, env_ids, _, whole, _ in selection.shares:
            ticket = StepTicket(next(numbers), order if whole else order | SOME, (worker,), env_ids, SCRATCH)
            tickets.append(ticket)
            if not whole:
                self._buffers.marks[env_ids] = ticket.number
        return tickets

    def _free_place(self) -> Place:
        slot = self.reader.free_slot()
        return self._renew_ring() if slot is None else (self.reader.ring_id, slot)

    def _use_ring(self, reader: ResultReader) -> None:
        reader.ring_id = self.add_ring(reader.ring)
        self.reader, self._step_order = reader, STEP | self.group.to_all[0] | destination(reader.ring_id, 0)

    def _renew_ring(self) -> Place:
        """Forks have retired its slots. No env is in flight, so it can be replaced."""
        old, new = self.reader, self.reader.renewed()
        self._use_ring(new)
        self.drop_ring(old.ring_id)
        return new.ring_id, new.free_slot() or SCRATCH

    def _attach_actions(self, ticket: StepTicket, shares: Sequence[Share], pickled: dict[int, Any]) -> None:
        self._attach(
            ticket, shares, lambda at: {index: pick(column, at) for index, column in pickled.items()}
        )

    def _reset_arguments(
        self, seed: Any, options: Any, selection: Selection | None, mask: Array | None
    ) -> Callable[[StepTicket, Sequence[Share]], None]:
        """Check them. Returns the function that gives a ticket those of its shares."""
        env_ids = (selection or self.selector.everything).env_ids
        seeds, each = self._seeds.spread(seed, env_ids), spread_options(options, len(env_ids))
        if mask is not None:
            seeds = [seed if chosen else None for seed, chosen in zip(seeds, mask, strict=True)]
        self._drop_unread()

        def arguments(at: Array) -> Any:
            return pick(seeds, at), pick(each, at), None if mask is None else mask[at].tolist()

        def attach(ticket: StepTicket, shares: Sequence[Share]) -> None:
            if seed is not None or options is not None or mask is not None:
                self._attach(ticket, shares, arguments)
            for share in shares:
                self._seeds.note(pick(seeds, share.positions), share.env_ids)

        return attach

    def _attach(self, ticket: StepTicket, shares: Sequence[Share], make: Callable[[Array], Any]) -> None:
        """Give each worker a request, which `make` makes from the positions of its envs."""
        links = self.group.links
        ticket.requests = {s.worker: Request(links[s.worker].codec.dumps(make(s.positions))) for s in shares}
        ticket.order = ticket.order & ~p.RELAY | p.REQUEST
