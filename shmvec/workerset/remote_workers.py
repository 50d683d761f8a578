"""The remote workers of a set: who is in it, which weights they are to have, and who is sampling."""

import functools
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from shmvec.datasets.fragment import Fragment
from shmvec.errors import UsageError
from shmvec.pickling.packing import Packer
from shmvec.policy.pickling import pack_with_policies
from shmvec.policy.sync import Sender, Update
from shmvec.workers import faults
from shmvec.workers.options import Options
from shmvec.workerset import hosted
from shmvec.workerset.backends import Processes, open_cluster
from shmvec.workerset.metrics import Metrics
from shmvec.workerset.remote import (
    Connection,
    PendingCall,
    RemoteWorker,
    is_settled,
    result_of,
    stop_all,
)
from shmvec.workerset.settings import Settings, Spaces, alike
from shmvec.workerset.worker import Worker

Resources = Mapping[str, float] | Callable[[int], Mapping[str, float]] | None


class RemoteWorkers:
    def __init__(
        self, backend: str, settings: Settings, options: Options, metrics: Metrics, resources: Resources
    ) -> None:
        """Starts nothing before the first `add`."""
        self.members: list[RemoteWorker] = []
        self.spaces: Spaces | None = None
        self.accelerated: set[str] = set()
        self._backend_name, self._settings, self._options = backend, settings, options
        self._metrics, self._resources = metrics, resources
        self._connection: Connection | None = None
        self._senders: dict[Hashable, Sender] = {}
        self._updates: dict[Hashable, Update] = {}
        self._sampling: dict[RemoteWorker, PendingCall] = {}

    @property
    def everyone(self) -> list[RemoteWorker]:
        """Those that have left the set too."""
        return [] if self._connection is None else self._connection.workers

    @property
    def has_weights(self) -> bool:
        return len(self._updates) == len(self._settings.policies)

    def add(self, count: int, validate: bool) -> list[RemoteWorker]:
        """Start workers side by side. If one fails, none joins."""
        connection = self._connection or self._open()
        group, known = connection.group, len(connection.group.supervisor.splits)
        indices = range(known + 1, known + count + 1)
        size = len(self.members) + count
        places = [
            self._settings.place(index, size, validate and index == known + 1, self._options)
            for index in indices
        ]
        resources = [*map(self._resources_of, indices)]
        added = [RemoteWorker(connection, place) for place in places]
        try:
            with connection.lock:
                connection.workers[known:] = added
                connection.backend.add(resources)
                group.connect()
                builds = [
                    group.submit({at: group.request(at, hosted.build, connection.sealed_settings, place)})
                    for at, place in enumerate(places, known)
                ]
            waiting = dict(zip(builds, added, strict=True))
            built = {}
            while waiting:  # In any order, so that a failure waits for no slow neighbour.
                connection.wait(lambda: any(map(group.is_done, waiting)))
                for build in list(filter(group.is_done, waiting)):
                    built[waiting.pop(build)] = group.result(build, build.workers[0])
            for worker in added:
                spaces, accelerated = built[worker]
                self._check_spaces(worker, spaces)
                self.accelerated |= accelerated
            connection.backend.warn_of_differences()
            self._send_weights(added, self._updates)
        except BaseException:
            stop_all(added)
            raise
        self.members += added
        return added

    def reset(self, workers: Iterable[RemoteWorker]) -> None:
        workers = list(workers)
        for worker in workers:
            if worker not in self.everyone or workers.count(worker) > 1:
                raise UsageError(f"reset takes remote workers of this set, each once, but got {worker!r}")
            worker._check_running()
        self._send_weights([worker for worker in workers if worker not in self.members], self._updates)
        self._sampling = {worker: due for worker, due in self._sampling.items() if worker in workers}
        self.members = workers

    def follow(self, local: Worker) -> None:
        """Note the local worker's spaces, and its policies as they were built."""
        self.spaces = self.spaces or local._spaces
        self._senders = {key: Sender(policy) for key, policy in local.policies.items()}

    def sync(self, policies: Mapping[Hashable, Any], version: int) -> None:
        """It stores nothing until a worker has been added."""
        if self._connection is not None:
            share = self._connection.backend.share
            updates = {
                key: self._senders[key].weights(each, version, share) for key, each in policies.items()
            }
            self._updates |= updates
            self._send_weights(self.members, updates)

    def start_apply(self, function: Callable[..., Any], *args: Any) -> list[PendingCall]:
        return [worker._start(Worker.apply, function, *args) for worker in self.members]

    def finish(self, calls: Sequence[PendingCall]) -> list[Any]:
        """The results in order, once all are there. Raises the first error, with the others in its notes."""
        if self._connection is not None and calls:
            self._connection.wait(lambda: all(map(is_settled, calls)))
        return faults.gather(functools.partial(result_of, call) for call in calls)

    def sample(self, first_ready: bool, into: list[Fragment]) -> None:
        """Add fragments to `into`. After an error or an interrupt, the next call gets what was sampled."""
        assert self._connection is not None
        with self._connection.lock:
            for worker in self.members:
                if not worker._is_sent(self._sampling.get(worker)):
                    self._sampling[worker] = call = worker._prepare(Worker.sample)
                    worker._send(call)
        calls, enough = [self._sampling[worker] for worker in self.members], any if first_ready else all
        self._connection.wait(lambda: enough(map(is_settled, calls)) or any(call.error for call in calls))
        ready = list(filter(is_settled, calls))
        ready = [call for call in ready if call.error] or ready
        rest = {call.worker: call for call in calls if call not in ready}
        if ready[0].error:
            self._sampling = rest
        fragments = [each for own in self.finish(ready) for each in own]
        self._sampling = rest
        into += fragments

    def stop(self) -> None:
        try:
            stop_all(self.everyone)
        finally:
            self.members, self._updates, self._sampling = [], {}, {}
            if (connection := self._connection) is not None:
                with connection.lock:
                    connection.uncounted, connection.sealed_settings = [], b""
                    connection.group.close()

    def _send_weights(self, workers: Sequence[RemoteWorker], updates: hosted.Updates) -> None:
        """A worker that is in the middle of a sample takes them with its next call, and is not waited for."""
        for worker in workers:
            worker._want(updates)
        self.finish([worker._start(None) for worker in workers if updates and worker not in self._sampling])

    def _open(self) -> Connection:
        local, packer = self._backend_name == "local", Packer()
        try:
            packed = pack_with_policies(self._settings, self._settings.policies, packer if local else None)
        except Exception as error:
            raise TypeError(
                f"the env creator, policies and callbacks must be picklable to reach workers ({error}). "
                "Create that object inside the env creator, or inside a function that builds the policy"
            ) from error
        backend = Processes(self._options, packer, packed) if local else open_cluster(self._options)
        sealed = pickle.dumps((packed, packer.finish()))
        self._connection = Connection(backend, self._settings, packer.enclosures.seal(sealed), self._metrics)
        return self._connection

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

    def _check_spaces(self, worker: RemoteWorker, found: Spaces) -> None:
        self.spaces = self.spaces or found
        for policy_id, usual in self.spaces.items():
            if policy_id in found and not alike(usual, found[policy_id]):
                raise ValueError(
                    f"policy {policy_id!r} has the spaces {found[policy_id]} in worker {worker.worker_index} "
                    f"but elsewhere {usual}; the envs of all workers must agree in shapes and dtypes"
                )
