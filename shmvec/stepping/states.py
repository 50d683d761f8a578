"""Saves and loads the envs of a group, and moves them to new processes."""

import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shmvec.errors import UsageError
from shmvec.stepping.selection import Seeds, Selection, Selector, pick
from shmvec.stepping.state_format import State
from shmvec.workers import saving
from shmvec.workers.gate import exclusive
from shmvec.workers.group import WorkerGroup

# Saving and loading are safe to repeat in a replacement. Only once, since they may be what killed the worker.
_RETRIES = 1
_GLOBAL_GENERATORS = (
    "the envs draw from a global generator of random, numpy or torch, which all envs of a worker share"
)


class EnvStates:
    def __init__(
        self, gate: tuple[Any, WorkerGroup], selector: Selector, seeds: Seeds, autoreset_mode: str
    ) -> None:
        self._gate, self._group, self._selector = gate, gate[1], selector
        self._seeds, self._autoreset_mode = seeds, autoreset_mode
        self._splits = self._group.supervisor.splits

    @exclusive
    def save(self, selection: Selection | None = None, owner: Callable[[], dict[str, Any]] = dict) -> State:
        """`owner` gives what the caller keeps beside the envs. It runs last: saving may restart a worker."""
        env_ids, shares, _ = selection or self._selector.everything
        replies = self._run(saving.save, {share.worker: [self._selector.rows(share)] for share in shares})
        envs, libraries, uses_generators = [b""] * len(env_ids), dict[str, str](), False
        for share, (states, versions, in_use) in zip(shares, replies.values(), strict=True):
            for position, state in zip(share.positions.tolist(), states, strict=True):
                envs[position] = state
            libraries |= versions
            uses_generators |= in_use
        workers = [] if selection else range(len(self._splits))
        generators = self._run(
            saving.save_generators, {} if selection else dict.fromkeys(self._processes(), ())
        )
        return State(
            self._autoreset_mode,
            libraries,
            envs,
            self._seeds.for_restarts(env_ids, [link.generation for link in self._group.links]),
            uses_generators,
            [len(self._splits[worker]) for worker in workers],
            [generators.get(worker) for worker in workers],
            pickle.dumps(owner(), 5),
        )

    @exclusive
    def loader(self, state: State, selection: Selection | None = None) -> Callable[[], None]:
        """Raise if the envs cannot take `state`, and change nothing. Returns the function that loads it."""
        env_ids, shares, _ = selection or self._selector.everything
        if len(state.envs) != len(env_ids):
            raise UsageError(
                f"the state holds {len(state.envs)} envs, but {len(env_ids)} are to be loaded; it needs one "
                "for each, in their order"
            )
        if state.autoreset_mode != self._autoreset_mode:
            raise UsageError(
                f"the state was saved with the autoreset mode {state.autoreset_mode}, but these envs have "
                f"{self._autoreset_mode}; build both with the same autoreset_mode"
            )
        arguments = {s.worker: (self._selector.rows(s), pick(state.envs, s.positions)) for s in shares}
        for libraries in self._run(saving.check, arguments).values():
            _warn_of_upgrades(state.libraries, libraries)
        generators = self._generator_arguments(state, selection is None)

        def load() -> None:
            self._seeds.note(state.seeds, env_ids)
            self._load(arguments, generators)

        return load

    @exclusive
    def recycle(self) -> None:
        """Replace every worker process with one that takes over its envs."""
        group = self._group
        handed = self._run(saving.hand_over, dict.fromkeys(self._processes(), ()))
        group.recycle(
            {
                worker: group.request(worker, saving.take_over, *states, self._seeds.renew(worker))
                for worker, states in handed.items()
            }
        )

    @exclusive
    def _load(self, envs: Mapping[int, tuple[list[int], Any]], generators: Mapping[int, Any]) -> None:
        """Both calls are sent at once, so that an interrupt leaves all loaded or nothing."""
        group = self._group
        loads = {
            worker: group.request(
                worker, saving.load, rows, states, keys=[(saving.load, row) for row in rows]
            )
            for worker, (rows, states) in envs.items()
        }
        rest = {w: group.request(w, saving.load_generators, *args) for w, args in generators.items()}
        tickets = [group.prepare_call(loads, _RETRIES), group.prepare_call(rest, _RETRIES)]
        group.send(tickets[0], tickets[1:])
        for ticket in tickets:
            group.wait(ticket)
        group.results(tickets)

    def _generator_arguments(self, state: State, is_whole: bool) -> dict[int, tuple[list[bytes], int | None]]:
        """Those of `saving.load_generators`, by worker. It warns if the envs will draw other numbers."""
        processes = self._processes()
        saved = {worker: each for worker, each in enumerate(state.generators) if each is not None}
        is_alike = state.worker_envs == [len(envs) for envs in self._splits] and [*saved] == processes
        if is_whole and is_alike:
            return {worker: ([saved[worker]], 0) for worker in processes}
        if state.uses_generators:
            cause = (
                f"they go on exactly only with num_workers={len(state.worker_envs)}, as when they were saved"
                if is_whole and saved
                else "an env that is loaded or copied by itself draws other numbers than it would have"
            )
            warnings.warn(
                f"{_GLOBAL_GENERATORS}, so {cause}. Let each env draw from its own self.np_random.",
                RuntimeWarning,
                stacklevel=1,
            )
        return dict.fromkeys(processes if is_whole and saved else (), ([*saved.values()], None))

    def _processes(self) -> list[int]:
        """The workers that are not in the caller's process."""
        return [worker for worker, pid in enumerate(self._group.supervisor.pids()) if pid is not None]

    def _run(self, function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]]) -> dict[int, Any]:
        """`function(session, *arguments[worker])` in each of these workers."""
        group = self._group
        requests = {worker: group.request(worker, function, *args) for worker, args in arguments.items()}
        group.wait(ticket := group.submit(requests, _RETRIES))
        return dict(zip(requests, group.results([ticket]), strict=True))


def _warn_of_upgrades(saved: Mapping[str, str], installed: Mapping[str, str]) -> None:
    for name in sorted(saved.keys() & installed.keys() - {"shmvec"}):
        if saved[name] != installed[name]:
            warnings.warn(
                f"the state was saved with {name} {saved[name]}, and is loaded with {installed[name]}, so "
                "the envs may go on differently, or fail; install that version, or reset the envs",
                RuntimeWarning,
                stacklevel=1,
            )
