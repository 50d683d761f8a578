"""A snapshot of a policy in shared memory, where each worker reads it."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, Self

from shmvec.buffers.tree import Array
from shmvec.context.libraries import import_libraries
from shmvec.policy.randomness import Streams
from shmvec.policy.shared import SharedBuffers, pickle_apart, unpickle_apart
from shmvec.policy.snapshot import Code, Copier, Snapshot, load_code
from shmvec.workers.session import Session

_versions = itertools.count()


class SharedPolicy:
    """Pass it to a task as an argument, and `descriptor` as the task's first descriptor."""

    def __init__(self, snapshot: Snapshot) -> None:
        parts = [snapshot.pickled_code, snapshot.data, *pickle_apart(snapshot.weights)]
        shared = SharedBuffers.write(parts, "the policy")
        self.descriptor, self._spans = shared.descriptor, shared.spans
        self._code: Code | None = snapshot.code
        self._version = next(_versions)
        self._libraries = snapshot.libraries

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"descriptor": None, "_code": None}

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # A worker in the caller's process shares the code: loading it would redefine classes.

    def copy(self, session: Session, streams: Streams) -> contextlib.AbstractContextManager[Any]:
        """A fresh copy of the policy for one episode, with its generators seeded from `streams`."""
        copiers: dict[int, Copier] = session.state.setdefault(SharedPolicy, {})
        if self._version not in copiers:
            copiers.clear()
            copiers[self._version] = self._load(session)
        return copiers[self._version].lend(functools.partial(streams.seed_of, "policy"))

    def _load(self, session: Session) -> Copier:
        if not sys.modules.keys() >= set(self._libraries):  # The policy has been replaced since the start.
            with session.starting():
                import_libraries(self._libraries)
        shared = SharedBuffers(session.descriptors[0], self._spans)

        def read() -> tuple[memoryview, Sequence[Array]]:
            _, data, *weights = shared.copies()
            return data, unpickle_apart(weights)

        return Copier(self._code or load_code(bytes(shared.views()[0]), read()[1]), read)
