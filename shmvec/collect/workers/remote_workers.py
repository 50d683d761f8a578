"""The remote workers of a set: who is in it, which weights they are to have, and who is sampling."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from shmvec.collect.fragment import Fragment
from shmvec.collect.workers.backends import open_backend
from shmvec.collect.workers.metrics import Metrics
from shmvec.collect.workers.remote import Base, CallResult, RemoteWorker, WeightUpdate, stop_all
from shmvec.collect.workers.settings import Place, Settings, Spaces, alike
from shmvec.collect.workers.worker import Worker
from shmvec.errors import UsageError
from shmvec.policy.pickling import dumps_keeping_views
from shmvec.policy.scalar_state import ScalarState
from shmvec.workers import faults
from shmvec.workers.options import Options

Resources = Mapping[str, float] | Callable[[int], Mapping[str, float]] | None
Calls = dict[RemoteWorker, Future[CallResult]]


class RemoteWorkers:
    def __init__(
        self, backend: str, settings: Settings, options: Options, metrics: Metrics, resources: Resources
    ) -> None:
        """Starts nothing before the first `add`."""
        self.members: list[RemoteWorker] = []
        self.everyone: list[RemoteWorker] = []  #: Those that have left the set too.
        self.spaces: Spaces | None = None
        self.unlimited_restarts = False
        self._backend_name, self._settings, self._options = backend, settings, options
        self._metrics, self._resources = metrics, resources
        self._base: Base | None = None
        self._updates: dict[Hashable, WeightUpdate] = {}
        self._sampling: Calls = {}

    @property
    def started(self) -> bool:
        return self._base is not None

    @property
    def has_weights(self) -> bool:
        return len(self._updates) == len(self._settings.policies)

    def add(self, count: int, validate: bool) -> list[RemoteWorker]:
        """Start workers side by side. If one fails, none joins."""
        base, known = self._base or self._open(), len(self.everyone)
        try:
            for index in range(known + 1, known + count + 1):
                pool = {
                    "worker_environ": self._options.environ_of(index),
                    "worker_threads": self._options.worker_threads,
                    "start_timeout": self._options.start_timeout,
                }
                place = Place(index, len(self.members) + count, 0, validate and index == known + 1, pool)
                self.everyone.append(RemoteWorker(base, place, self._resources_of(index)))
            added = self.everyone[known:]
            starts = [worker._started for worker in added]
            for start in futures.as_completed(starts):  # So that a failure waits for no slow neighbour.
                start.result()
            for worker in added:
                self._check_spaces(worker)
            gather([worker._want(self._updates) for worker in added])
        except BaseException:
            stop_all(self.everyone[known:])
            raise
        self.members += added
        return added

    def reset(self, workers: Iterable[RemoteWorker]) -> None:
        workers = list(workers)
        for worker in workers:
            if worker not in self.everyone or workers.count(worker) > 1:
                raise UsageError(f"reset takes remote workers of this set, each once, but got {worker!r}")
            worker._check_running()
        gather([worker._want(self._updates) for worker in workers if worker not in self.members])
        self._sampling = {worker: due for worker, due in self._sampling.items() if worker in workers}
        self.members = workers

    def sync(
        self, weights: Mapping[Hashable, Any], scalars: Mapping[Hashable, ScalarState], version: int
    ) -> None:
        """A worker that is in the middle of a sample takes the weights after it, and is not waited for."""
        assert self._base is not None
        share = self._base.backend.share
        updates = {key: WeightUpdate(share(value), version, scalars[key]) for key, value in weights.items()}
        self._updates |= updates
        sent = {worker: worker._want(updates) for worker in self.members}
        gather([future for worker, future in sent.items() if worker not in self._sampling])

    def start_apply(self, function: Callable[..., Any], *args: Any) -> Calls:
        if not self.members:  # The function then need not be picklable.
            return {}
        assert self._base is not None
        call = self._base.pack(Worker.apply, function, *args)
        return {worker: worker._submit(call) for worker in self.members}

    def sample(self, first_ready: bool, into: list[Fragment]) -> None:
        """Add fragments to `into`. After an error or an interrupt, the next call gets what was sampled."""
        for worker in self.members:
            if worker not in self._sampling:
                self._sampling[worker] = worker._start_sample()
        until = futures.FIRST_COMPLETED if first_ready else futures.FIRST_EXCEPTION
        futures.wait(self._sampling.values(), return_when=until)
        ready = [worker for worker in self.members if self._sampling[worker].done()]
        gather([self._sampling.pop(worker) for worker in ready if self._sampling[worker].exception()])
        fragments = [each for worker in ready for each in worker._absorb(self._sampling[worker].result())]
        self._sampling = {worker: due for worker, due in self._sampling.items() if worker not in ready}
        into += fragments

    def stop(self) -> None:
        stop_all(self.everyone)
        self.members, self._updates, self._sampling = [], {}, {}
        if self._base is not None:
            self._base.backend.close()

    def _open(self) -> Base:
        try:
            packed = dumps_keeping_views(self._settings)
        except Exception as error:
            raise TypeError(
                f"the env creator, policies and callbacks must be picklable to reach workers ({error}). "
                "Create that object inside the env creator, or inside a function that builds the policy"
            ) from error
        restarts = None if self.unlimited_restarts else threading.Semaphore(self._options.max_restarts)
        backend = open_backend(self._backend_name)
        self._base = Base(backend, self._settings, packed, self._options, self._metrics, restarts)
        return self._base

    def _resources_of(self, index: int) -> dict[str, float]:
        given = (self._resources(index) if callable(self._resources) else self._resources) or {}
        if not isinstance(given, Mapping) or not all(
            isinstance(name, str) and isinstance(amount, int | float) and amount >= 0
            for name, amount in given.items()
        ):
            raise ValueError(
                f'worker_resources must give amounts such as {{"CPU": 2, "GPU": 0.5}}, not {given!r}'
            )
        return dict(given)

    def _check_spaces(self, worker: RemoteWorker) -> None:
        found = worker._started.result()
        self.spaces = self.spaces or found
        for policy_id, usual in self.spaces.items():
            if policy_id in found and not alike(usual, found[policy_id]):
                raise ValueError(
                    f"policy {policy_id!r} has the spaces {found[policy_id]} in worker {worker.worker_index} "
                    f"but elsewhere {usual}; the envs of all workers must agree in shapes and dtypes"
                )


def finish_apply(calls: Calls) -> list[Any]:
    """The results in order. If one worker raised, what the others sampled is still counted."""
    results = [worker._absorb(call.result()) for worker, call in calls.items() if not call.exception()]
    gather(list(calls.values()))
    return results


def gather(calls: list["Future[Any]"]) -> list[Any]:
    """The results in order, once all are there. Raises the first error, with the others in its notes."""
    errors = [error for call in calls if isinstance(error := call.exception(), Exception)]
    if errors:
        raise faults.combine(errors)
    return [call.result() for call in calls]
