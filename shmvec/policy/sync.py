"""The one way by which a policy reaches workers.

The trainer's `Sender` reads the policy, warns of what cannot be carried, and stores an `Update` once for all
workers. The update then travels with their calls, so a replacement gets it as any worker does. It is either

- a whole snapshot, from which `fresh_copy` lends a copy that forgets all that happens to it, or
- the weights and plain values, which a `Receiver` writes into a policy that the worker has built and keeps.
"""

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from shmvec.buffers.actions import as_array
from shmvec.context.libraries import import_libraries
from shmvec.policy.randomness import Streams
from shmvec.policy.scalar_state import ScalarState, read_scalars, write_scalars
from shmvec.policy.shared import SharedValue, share
from shmvec.policy.snapshot import Code, Copier, take_snapshot
from shmvec.policy.staleness import ChangeWarner, refresh_traces, unsynced_values, warn_stale
from shmvec.policy.weights import find_weights, manages_own_weights, set_weights
from shmvec.workers.session import Session

_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Update:
    """A policy at one moment. Pass it to a call as an argument, and `stored` among the call's descriptors."""

    stored: Any  #: What `share` returned, or Ray's counterpart. It holds the arrays.
    version: int = 0  #: The number that the user sees.
    scalars: ScalarState = dataclasses.field(default_factory=dict)
    libraries: Sequence[str] = ()  #: Installed modules that a worker needs, and may take long to import.
    code: Code | None = None  #: For a worker in this process, where loading it would redefine classes.
    serial: int = dataclasses.field(default_factory=_serials.__next__)

    def renewed(self) -> Self:
        """The same, as an update that is newer than all so far."""
        return dataclasses.replace(self, serial=next(_serials))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"stored": None, "code": None}

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Sender:
    """Makes the updates of one policy."""

    def __init__(self, as_built: Any = None) -> None:
        """`as_built` is the trainer's policy, if workers build their own."""
        self._warner = ChangeWarner()
        # Floats may be initial weights, drawn at random. The others may describe the machine that built the
        # policy, so they travel only once they have been changed.
        self._untouched = {
            path: value
            for path, value in read_scalars(as_built).items()
            if not isinstance(value, float | np.floating)
        }

    def snapshot(self, policy: Any) -> Update:
        """An update for `fresh_copy`. Raises TypeError if the policy cannot be pickled."""
        if not callable(policy) or isinstance(policy, type):
            raise TypeError(f"policy must be a function, a callable object or a torch module, not {policy!r}")
        snapshot = take_snapshot(policy)
        self._warner.check(snapshot.unsynced, "call the cached function once, and hold the result")
        return Update(share(snapshot.contents), libraries=snapshot.libraries, code=snapshot.code)

    def weights(self, policy: Any, version: int, store: Callable[[Any], Any] = share) -> Update:
        """An update for a `Receiver`."""
        if manages_own_weights(policy):
            return Update(store(policy.get_weights()), version)
        weights, scalars = find_weights(policy), read_scalars(policy)
        self._warner.check(
            unsynced_values(policy, weights, scalars),
            "keep it in an array or in an attribute of your own, or give the policy get_weights and "
            "set_weights",
        )
        self._untouched = dict(item for item in self._untouched.items() if item in scalars.items())
        changed = {path: value for path, value in scalars.items() if path not in self._untouched}
        return Update(store({name: as_array(each) for name, each in weights.items()}), version, changed)


def fresh_copy(
    session: Session, update: Update, streams: Streams, *, once: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """A copy of the policy for the `with` block, with its generators seeded from `streams`.

    `update.stored` must be the call's first descriptor. `once` says that the update is for this copy alone.
    """
    copiers: dict[int, Copier] = session.state.setdefault(Copier, {})
    if update.serial not in copiers:
        copiers.clear()
        if not sys.modules.keys() >= set(update.libraries):  # The policy has been replaced since the start.
            with session.starting():
                import_libraries(update.libraries)
        copiers[update.serial] = Copier(SharedValue(session.descriptors[0]).copy, update.code, once)
    return copiers[update.serial].lend(functools.partial(streams.seed_of, "policy"))


class Receiver:
    """Keeps a worker's own instance of one policy current."""

    def __init__(self) -> None:
        self._last = Update(None, serial=-1)

    def write(self, policy: Any, update: Update, load: Callable[[], Any]) -> bool:
        """`load()` gives what the update has stored. Returns False if the policy is as new already."""
        if update.serial <= self._last.serial:
            return False
        set_weights(policy, load())
        # Only what has changed, so that a number that the user set on this one worker stays.
        changed = dict(item for item in update.scalars.items() if item not in self._last.scalars.items())
        if lacking := write_scalars(policy, changed):
            warn_stale(
                lacking, "is not synced, as a worker's copy lacks it", "set it when the policy is built"
            )
        refresh_traces(policy)
        self._last = update
        return True
