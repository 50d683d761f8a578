"""Where remote workers live: in processes on this machine, or in Ray actors."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from shmvec.context.libraries import needed_libraries
from shmvec.ipc.channel import bundle, unbundle
from shmvec.pickling.packing import Packer
from shmvec.policy.shared import SharedValue, share
from shmvec.workers.options import Options
from shmvec.workers.supervisor import Supervision, Supervisor


class Backend(Protocol):
    @property
    def supervisor(self) -> Supervision: ...

    def add(self, resources: Sequence[Mapping[str, float]]) -> None:
        """Start a worker for each entry."""

    def share(self, value: Any) -> Any:
        """A snapshot of `value`, stored once for any number of workers."""

    def enclose(self, shared: Sequence[Any]) -> Sequence[Any]:
        """The descriptors of a call that brings these results of `share` to `load_enclosed`."""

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

    def share(self, value: Any) -> Any:
        return share(value, "the weights")

    def enclose(self, shared: Sequence[Any]) -> Sequence[Any]:
        return [bundle(shared)] if shared else []


def load_enclosed(descriptors: Sequence[Any], index: int) -> Any:
    """In a worker, a copy of one of the shared values that came with the call. Ray hands over pickles."""
    if isinstance(descriptors[0], bytes):
        return pickle.loads(descriptors[index])
    return SharedValue(unbundle(descriptors[0])[index]).copy()


def open_cluster(options: Options) -> Backend:
    try:
        from shmvec.cluster.actors import Actors
    except ImportError as error:
        raise ImportError(f'backend="ray" needs Ray ({error}): pip install ray') from error
    return Actors(options)
