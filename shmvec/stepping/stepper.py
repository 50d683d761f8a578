"""The engine: turns steps, resets and calls into jobs, and finished jobs into results.

Every front and collector is a thin user of this class.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from shmvec.buffers.records import Rows
from shmvec.buffers.ring import Ring
from shmvec.buffers.step_buffers import StepBuffers
from shmvec.buffers.tree import Array, Tree, shape_of
from shmvec.envs.block import AUTORESET_MODES, SAME_STEP
from shmvec.envs.spaces import same_space
from shmvec.errors import ShmvecError, UsageError
from shmvec.ipc.descriptors import explain_shortage
from shmvec.ipc.process import Child
from shmvec.stepping.results import ALL, SCRATCH, InfoStyle, Result, ResultReader, Tables, merged_infos
from shmvec.stepping.selection import Seeds, Selection, Selector
from shmvec.workers import protocol as p
from shmvec.workers import rebuilds
from shmvec.workers.gate import IN_USE, ForkGuard, close_unless_busy, exclusive
from shmvec.workers.group import WorkerGroup
from shmvec.workers.link import Job, Request
from shmvec.workers.options import Options
from shmvec.workers.protocol import FORMAT, RING, SLOT, STEP
from shmvec.workers.session import Session
from shmvec.workers.supervisor import Supervision, Supervisor

#: A ring's id and a slot of it.
Place = tuple[int, int]
#: A step or reset: its jobs, its envs and its slot.
Flight = tuple[list[Job], Rows, int]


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
        most_workers: int | None = None,
        lend: bool = True,
        libraries: Sequence[str] = (),
    ) -> None:
        """Start workers for `env_fns`, or take over those of a supervisor.

        The spaces of all envs must lie alike in memory, and those named in `equal_spaces` be equal.
        With `track_float32`, `tables.reward_is_float32` is kept. An owner that steps into rings of its own sets
        `lend` false, and saves the memory of the slots that would be lent. Workers import `libraries` as they start.
        """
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
        self._tickets, self._ring_ids = itertools.count(1), itertools.count()
        self._unclaimed: Sequence[Job] | None = ()  # None: whatever is in flight.
        try:
            with explain_shortage():
                self._lay_out(equal_spaces, read_infos, track_float32, lend)
        except BaseException:
            self.close()
            raise

    def _lay_out(
        self, equal_spaces: Sequence[str], read_infos: InfoStyle, track_float32: bool, lend: bool
    ) -> None:
        self.obs_tree = _common_tree(self.specs, "observation", "observation_space" in equal_spaces)
        self.action_tree = _common_tree(self.specs, "action", "action_space" in equal_spaces)
        self._buffers = StepBuffers(self.obs_tree, self.action_tree, self.num_envs)
        self._actions = self._buffers.actions
        tables = Tables(self._buffers, self.group.schemas, self.autoreset_mode)
        self.reader = ResultReader(self.obs_tree, self.num_envs, tables, read_infos, lend)
        self.group.connect()
        setup = self.obs_tree.shape, self.action_tree.shape, self.num_envs, self.autoreset_mode, track_float32
        self.broadcast(Session.configure, *setup, descriptors=[self._buffers.arena.descriptor], key="board")
        self.reader.ring_id = self.add_ring(self.reader.ring)
        if self.options.restart == "env":
            self.broadcast(rebuilds.enable, self.supervisor.max_restarts, key="rebuilds")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "cannot copy or pickle a vector env whose envs are in worker processes; make another from the "
            "same env_fns"
        )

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
            lane, reader = group.lane, self.reader
            action_format = self._actions.write_usual(actions) if lane.lap and selection is None else None
            slot = reader.free_slot() if reader.leases else SCRATCH
            if action_format is not None and slot is not None:
                self._unclaimed = None
                if not (
                    jobs := lane.run(STEP | reader.ring_id << RING | slot << SLOT | action_format << FORMAT)
                ):
                    self._unclaimed = ()
                    return reader.readers[slot]()
                result = self._claim(jobs, ALL, slot)
            else:
                result = self._claim(*self._launch(self._step_flight(actions, selection, None)))
            if selection is None:
                lane.open(group.links)
            return result
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:
                pass

    @exclusive
    def reset(self, seed: Any = None, options: Any = None, selection: Selection | None = None) -> Result:
        return self._claim(*self._launch(self._reset_flight(seed, options, selection, None, None)))

    @exclusive
    def start_step(self, actions: Any, selection: Selection | None = None) -> Flight:
        """The first half of `step`. If the next flight starts before `finish`, this one is dropped."""
        return self._launch(self._step_flight(actions, selection, None))

    @exclusive
    def start_reset(self, seed: Any = None, options: Any = None, mask: Array | None = None) -> Flight:
        """Envs outside `mask` are not reset, and give their current observations again."""
        return self._launch(self._reset_flight(seed, options, None, None, mask))

    @exclusive
    def finish(self, flight: Flight, timeout: float = math.inf) -> Result:
        return self._claim(*flight, timeout)

    def step_jobs(self, actions: Any, selection: Selection | None, into: Place) -> list[Job]:
        """Jobs for a caller that keeps several in flight. It submits them to `client`, waits, passes
        them to `absorb`, and sees to it that no env is in two at once."""
        return self._step_flight(actions, selection, into)[0]

    def reset_jobs(self, seed: Any, options: Any, selection: Selection | None, into: Place) -> list[Job]:
        """As `step_jobs`."""
        return self._reset_flight(seed, options, selection, into, None)[0]

    def check_reset(self, seed: Any, options: Any, selection: Selection | None) -> None:
        """Raise what a reset with these arguments would, for a caller that has something to give up first."""
        env_ids = (selection or self.selector.everything).env_ids
        self._seeds.spread(seed, env_ids)
        _spread_options(options, len(env_ids))

    def absorb(self, jobs: Iterable[Job]) -> None:
        """Take in what finished jobs sent by the control channel. Do so before reading their rows."""
        for job in jobs:
            if job.reply is not None or job.error is not None:
                self.reader.absorb(self.splits[job.worker].start, self.group.result(job))

    def select(self, env_ids: Any, pieces: int = 1) -> Selection | None:
        """Check `env_ids`. None stands for all envs in order."""
        return None if env_ids is None else self.selector.select(env_ids, pieces)

    @exclusive
    def apply(
        self,
        function: Callable[..., Any],
        args: Sequence[Sequence[Any]],
        selection: Selection | None = None,
        *,
        key: Hashable = None,
    ) -> list[Any]:
        """`function(env, *args[i])` for the i-th selected env. With a `key`, it is repeated on the
        replacement of an env, until a later call on that env has the same key."""
        return self.finish_apply(self.start_apply(function, args, selection, key=key), selection)

    @exclusive
    def start_apply(
        self,
        function: Callable[..., Any],
        args: Sequence[Sequence[Any]],
        selection: Selection | None = None,
        *,
        key: Hashable = None,
    ) -> list[Job]:
        if key is not None and self.options.restart == "env":
            jobs = self._per_env_jobs(rebuilds.apply_and_keep, (key, function), args, selection, key)
        else:
            jobs = self._per_env_jobs(Session.apply, (function,), args, selection, key)
        self.group.submit(jobs)
        return jobs

    @exclusive
    def finish_apply(
        self, jobs: list[Job], selection: Selection | None = None, timeout: float = math.inf
    ) -> list[Any]:
        self.group.wait(jobs, timeout)
        env_ids, shares = selection or self.selector.everything
        results: list[Any] = [None] * len(env_ids)
        for share, values in zip(shares, self.group.results(jobs), strict=True):
            for position, value in zip(share.positions.tolist(), values, strict=True):
                results[position] = value
        return results

    @exclusive
    def keep_options(self, options: Any, selection: Selection | None = None) -> None:
        """Pass `options` to the automatic resets of these envs from now on."""
        each = _spread_options(options, len((selection or self.selector.everything).env_ids))
        self.group.run(self._per_env_jobs(Session.keep_options, (), each, selection, Session.keep_options))

    @exclusive
    def broadcast(
        self, function: Callable[..., Any], *args: Any, descriptors: Sequence[Any] = (), key: Hashable = None
    ) -> list[Any]:
        """`function(session, *args)` in every worker; with a `key`, in their replacements too."""
        group, keys = self.group, () if key is None else (key,)
        workers = range(len(self.splits))
        return group.run(
            [group.call_job(w, function, *args, descriptors=descriptors, keys=keys) for w in workers]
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
            self._unclaimed = ()
            for name in "_buffers", "_actions", "reader":
                vars(self).pop(name, None)  # With these go the mappings that the caller does not hold.
            lock.release()

    def _launch(self, flight: Flight) -> Flight:
        self._unclaimed = jobs = flight[0]
        self.group.submit(jobs)
        return flight

    def _claim(self, jobs: Sequence[Job], rows: Rows, slot: int, timeout: float = math.inf) -> Result:
        self.group.wait(jobs, timeout)
        self._unclaimed = ()
        self.absorb(jobs)
        return self.reader.read(slot, rows)

    def _prepare(self, selection: Selection | None, into: Place | None) -> tuple[Rows, Place]:
        if self._unclaimed != ():  # Cut short by an interrupt or a timeout: its rows may still be written.
            self.group.settle(self._unclaimed)
            self._unclaimed = ()
        if selection is None:
            return ALL, into or self._free_place()
        return selection.env_ids, into or self.scratch

    def _free_place(self) -> Place:
        """No env is in flight, so the ring can be replaced."""
        while (slot := self.reader.free_slot()) is None:
            old, new = self.reader, self.reader.renewed()
            new.ring_id = self.add_ring(new.ring)
            self.reader = new
            self.drop_ring(old.ring_id)
        return self.reader.ring_id, slot

    def _step_flight(self, actions: Any, selection: Selection | None, into: Place | None) -> Flight:
        rows, (ring, slot) = self._prepare(selection, into)
        count = self.num_envs if selection is None else len(selection.env_ids)
        action_format, odd = self._actions.write(actions, rows, count)
        jobs = self._jobs(STEP | p.destination(ring, slot, action_format), selection)
        if odd:
            for job, share in zip(jobs, (selection or self.selector.everything).shares, strict=True):
                self._attach(job, {index: _pick(column, share.positions) for index, column in odd.items()})
        return jobs, rows, slot

    def _reset_flight(
        self, seed: Any, options: Any, selection: Selection | None, into: Place | None, mask: Array | None
    ) -> Flight:
        env_ids, shares = selection or self.selector.everything
        seeds, each = self._seeds.spread(seed, env_ids), _spread_options(options, len(env_ids))
        if mask is not None:
            seeds = [seed if chosen else None for seed, chosen in zip(seeds, mask, strict=True)]
        rows, (ring, slot) = self._prepare(selection, into)
        jobs = self._jobs(p.RESET | p.destination(ring, slot), selection)
        if seed is not None or options is not None or mask is not None:
            for job, (_, _, positions, _) in zip(jobs, shares, strict=True):
                chosen = None if mask is None else mask[positions].tolist()
                self._attach(job, (_pick(seeds, positions), _pick(each, positions), chosen))
        self._seeds.note(seeds, env_ids)
        return jobs, rows, slot

    def _jobs(self, order: int, selection: Selection | None) -> list[Job]:
        if selection is None:
            return [Job(worker, order) for worker in range(len(self.splits))]
        jobs = []
        for share in selection.shares:
            jobs.append(job := Job(share.worker, order if share.whole else order | p.SOME))
            if not share.whole:
                self._buffers.job[share.env_ids] = job.ticket = next(self._tickets)
        return jobs

    def _attach(self, job: Job, request: Any) -> None:
        job.request = Request(self.group.links[job.worker].codec.dumps(request))
        job.order |= p.REQUEST

    def _per_env_jobs(
        self,
        method: Callable[..., Any],
        common: tuple[Any, ...],
        each: Sequence[Any],
        selection: Selection | None,
        key: Hashable,
    ) -> list[Job]:
        jobs = []
        for worker, env_ids, positions, _ in (selection or self.selector.everything).shares:
            rows = (env_ids - self.splits[worker].start).tolist()
            keys = () if key is None else [(key, row) for row in rows]
            jobs.append(self.group.call_job(worker, method, rows, *common, _pick(each, positions), keys=keys))
        return jobs


def _pick(column: Any, positions: Array) -> list[Any]:
    return [column[position] for position in positions.tolist()]


def _spread_options(options: Any, count: int) -> Sequence[Any]:
    if not isinstance(options, list | tuple):
        return [options] * count
    if len(options) != count:
        raise ValueError(f"options has {len(options)} entries, but {count} envs are to be reset")
    return options


def _common_tree(specs: Sequence[Any], name: str, equal: bool) -> Tree:
    first = getattr(specs[0], f"{name}_space")
    tree = Tree(shape_of(first), name)
    checked = {id(first)}
    for env, spec in enumerate(specs):
        if id(space := getattr(spec, f"{name}_space")) in checked:
            continue
        checked.add(id(space))
        if not tree.matches(Tree(shape_of(space), name)):
            fix = "their shapes and dtypes must agree"
        elif equal and not same_space(first, space):
            fix = "they must be equal"
            if name == "observation":
                fix += ', unless you use ShmVectorEnv with observation_mode="different"'
        else:
            continue
        raise ShmvecError(f"env {env} has the {name} space {space}, but env 0 has {first}; {fix}")
    return tree
