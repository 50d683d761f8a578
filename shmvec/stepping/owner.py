"""The members that the classes with a `Stepper` share."""

import os
import pickle
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

from shmvec.stepping.selection import Selection
from shmvec.stepping.state_format import State
from shmvec.stepping.stepper import Stepper
from shmvec.stepping.trace import MAX_EVENTS, tracing


class StepperOwner:
    """Gives a class `worker_pids`, `stats`, `trace`, `close` and the `with` statement."""

    _stepper: Stepper

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each worker; empty with `num_workers=0`."""
        return self._stepper.worker_pids

    def stats(self) -> dict[str, Any]:
        """Counters since construction. They can be read from any thread, and after `close`.

        Returns:
            A new dict with "steps" (of all envs), "restarts", "control_bytes" (what did not travel by shared
                memory), "accelerated" (the sorted class names of the layers that were accelerated as the envs
                were built) and "workers". That is a list with a dict for each worker, of its "pid", "envs" (a
                count), "steps", "jobs", "busy_seconds" and "restarts".
        """
        accelerated = {name for spec in self._stepper.specs for name in getattr(spec, "accelerated", ())}
        return self._stepper.group.stats() | {"accelerated": sorted(accelerated)}

    def trace(
        self, path: str | os.PathLike[str], *, max_events: int = MAX_EVENTS
    ) -> AbstractContextManager[None]:
        """A context manager that records each worker's steps, resets and waits, as a timeline for Perfetto.

        The file is written when the `with` block ends, even by an exception, a dead worker or a hung one. A
        job that never finished has no span. Outside the block, nothing is recorded or allocated. Starting a
        second trace inside the first is a `UsageError`.

        Args:
            path: The JSON file to write. It is opened at the start, so a bad path fails at once.
            max_events: How many events to keep, at 24 bytes each, shared equally among the workers. The
                newest are kept.
        """
        return tracing(self._stepper, path, max_events)

    def close(self) -> None:
        """Close the envs, each within `close_timeout`, and end the workers.

        It can be repeated, and arrays that were returned stay valid.
        """
        self._stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


class StateOwner(StepperOwner):
    """Adds `state_dict`, `load_state_dict` and `recycle_workers`."""

    def state_dict(self) -> dict[str, Any]:
        """Save all that decides what the envs do next, for `load_state_dict`.

        That is each env with its wrappers and generators, any reset that is due, kept reset options, and the
        global generators of the worker processes. Wrappers around this object are not part of it. An env or
        wrapper that has `state_dict` and `load_state_dict` methods supplies its own state.

        Returns:
            A new dict of plain values, which `pickle`, `torch.save` and `torch.load` take.

        Raises:
            UsageError: An env cannot be saved exactly, or a step is pending. The message names the layer and
                the attribute at fault, and the envs go on as before.
        """
        return self._save(None)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put the envs back as they were saved, so that the same actions give the same results.

        It takes the place of a reset. The envs must be of the same kind and count, with the same autoreset
        mode, but may have another `num_workers`. A state holds pickles, so load only your own. An env that is
        restarted later gets this state again, for its settings, and is then reset.

        Args:
            state: What `state_dict` returned, in this process or any other.

        Raises:
            UsageError: The state is of other envs, of a newer format, or damaged. Nothing has changed.
        """
        self._load(State.from_dict(state), None)

    def recycle_workers(self) -> None:
        """Replace the worker processes, to free the memory that their envs have leaked.

        The old envs are closed, the factories run again, and each new env gets the state of the old one. An
        env that cannot be saved reports a restart at its next step instead. No restart is used up. Envs in
        the caller's process stay as they are.
        """
        self._require_between_steps("recycle_workers")
        self._stepper.states.recycle()

    def _save(self, selection: Selection | None) -> dict[str, Any]:
        self._require_between_steps("state_dict")
        return self._stepper.states.save(selection, self._own_state).as_dict()

    def _load(self, state: State, selection: Selection | None) -> None:
        load_envs = self._stepper.states.loader(state, selection)
        self._load_with(load_envs, pickle.loads(state.owner))

    def _require_between_steps(self, method: str) -> None:
        """Raise if the caller has yet to take the result of a step."""

    def _own_state(self) -> dict[str, Any]:
        """What this class keeps of the envs. Users store it, so it must hold no object of our own classes."""
        return {}

    def _load_with(self, load_envs: Callable[[], None], own: dict[str, Any]) -> None:
        """Check `own`, which another class may have saved; call `load_envs`; and take on `own`."""
        load_envs()
