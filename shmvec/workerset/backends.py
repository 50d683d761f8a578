"""Where remote workers live: in processes on this machine, or in Ray actors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from shmvec.context.libraries import needed_libraries
from shmvec.ipc.channel import bundle, unbundle
from shmvec.pickling.packing import Packer
from shmvec.policy.shared import SharedBuffers, pickle_apart, unpickle_apart
from shmvec.workers.options import Options
from shmvec.workers.session import Session
from shmvec.workers.supervisor import Supervision, Supervisor

#: In a worker, it gives a copy of a shared value that came with the current call.
Loader = Callable[[Session], Any]


class Backend(Protocol):
    @property
    def supervisor(self) -> Supervision: ...

    def add(self, resources: Sequence[Mapping[str, float]]) -> None:
        """Start a worker for each entry."""

    def share(self, value: Any) -> Any:
        """A snapshot of `value`, stored once for any number of workers."""

    def enclose(self, shared: Sequence[Any]) -> tuple[list[Loader], Sequence[Any]]:
        """For results of `share`: a loader for each, and the descriptors of the call that runs those."""

    def warn_of_differences(self) -> None: ...


class Processes:
    def __init__(self, options: Options, packer: Packer, packed: bytes) -> None:
        """`packed` is what the workers are built from."""
        libraries = needed_libraries(packer.code, [packed], with_envs=options.worker_init is None)
        libraries.append("shmvec.workerset.hosted")  # Or the first call would, under `step_timeout`.
        self.supervisor = Supervisor(None, options, libraries=libraries)
        self.warn_of_differences = self.supervisor.warn_of_differences

    def add(self, resources: Sequence[Mapping[str, float]]) -> None:
        self.supervisor.add(len(resources))

    def share(self, value: Any) -> SharedBuffers:
        return SharedBuffers.write(pickle_apart(value), "the weights")

    def enclose(self, shared: Sequence[SharedBuffers]) -> tuple[list[Loader], Sequence[Any]]:
        loaders: list[Loader] = [
            functools.partial(_load, index, each.spans) for index, each in enumerate(shared)
        ]
        return loaders, [bundle([each.descriptor for each in shared])] if shared else []


def _load(index: int, spans: Sequence[tuple[int, int]], session: Session) -> Any:
    return unpickle_apart(SharedBuffers(unbundle(session.descriptors[0])[index], spans).copies())


def open_cluster(options: Options) -> Backend:
    try:
        from shmvec.cluster.actors import Actors
    except ImportError as error:
        raise ImportError(f'backend="ray" needs Ray ({error}): pip install ray') from error
    return Actors(options)
