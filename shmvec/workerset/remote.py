"""A worker in another process, on either backend: its calls and its weights."""

import dataclasses
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from shmvec.datasets.fragment import Fragment
from shmvec.errors import UsageError
from shmvec.policy.sync import Update
from shmvec.workers.group import Call, WorkerGroup
from shmvec.workers.ticket import Ticket
from shmvec.workerset import hosted
from shmvec.workerset.backends import Backend
from shmvec.workerset.filters import Statistics
from shmvec.workerset.hosted import CallResult, Updates
from shmvec.workerset.metrics import Metrics
from shmvec.workerset.settings import Place, Settings
from shmvec.workerset.worker import Worker

MOST_TRIES = 4  #: Of one call. What fails this many workers in a row will fail the next too.


@dataclasses.dataclass(eq=False)
class PendingCall:
    worker: "RemoteWorker"
    ticket: Ticket
    serials: dict[Hashable, int]  #: Of the weights that went with it.
    answer: CallResult | None = None  #: Set at the moment at which the set's totals come to include it.
    error: Exception | None = None


class Connection:
    """What the remote workers of a set have in common. Any thread may use it."""

    def __init__(
        self, backend: Backend, settings: Settings, sealed_settings: bytes, metrics: Metrics
    ) -> None:
        self.backend, self.settings, self.metrics = backend, settings, metrics
        #: As they were at the start, so that all workers are built alike.
        self.sealed_settings = sealed_settings
        self.workers: list[RemoteWorker] = []  #: By their place in the group, those that have stopped too.
        self.group = WorkerGroup(backend.supervisor, self._set_up_replacement, independent=True)
        self.lock = threading.RLock()  #: Held around each use of the group, and never while sleeping.
        self.uncounted: list[PendingCall] = []
        self.pid = os.getpid()

    def check_process(self) -> None:
        if os.getpid() != self.pid:
            raise UsageError("a forked process cannot use its parent's WorkerSet; make one of its own")

    def wait(self, enough: Callable[[], Any]) -> None:
        """Until `enough()`. Each call that finishes is counted, whether or not anybody still waits for it."""
        self.check_process()
        while True:
            with self.lock:
                if self.group.refusal is not None:
                    raise UsageError("the WorkerSet is stopped")
                self.group.wait_any(lambda: True, 0)
                self.uncounted = [
                    call for call in self.uncounted if call.ticket.sent and not self._count(call)
                ]
                if enough():
                    return
            self.group.sleep()

    def _count(self, call: PendingCall) -> bool:
        """Add a call to the set's totals, once. Returns whether it has finished."""
        if is_settled(call) or not self.group.is_done(call.ticket):
            return is_settled(call)
        worker, metrics = call.worker, self.metrics

        def read() -> tuple[CallResult, Statistics]:
            answer: CallResult = self.group.result(call.ticket, worker._position)
            return answer, metrics.filters.merged(answer.news.filters)

        try:
            answer, statistics = read()
        except Exception:
            try:
                read()
            except Exception as error:
                error.__context__, call.error, call.ticket.requests = None, error, None
                return True
            raise  # It was a signal handler's, and the next wait reads the result.
        worker._installed = worker._installed | call.serials
        # There is no call among these stores, so an interrupt comes before all of them or after.
        metrics.filters.statistics, call.answer = statistics, answer
        metrics.episodes += answer.news.episodes
        worker._steps += answer.steps
        worker._deliveries += answer.installs
        call.ticket.replies = call.ticket.requests = None
        return True

    def _set_up_replacement(self, position: int, generation: int) -> Call:
        worker = self.workers[position]
        arguments = self.sealed_settings, worker._place, generation, (updates := worker._wanted)
        return hosted.rebuild, arguments, self.enclose(updates)

    def enclose(self, updates: Updates) -> Sequence[Any]:
        return self.backend.enclose([update.stored for update in updates.values()])


def is_settled(call: PendingCall) -> bool:
    return call.answer is not None or call.error is not None


def result_of(call: PendingCall) -> Any:
    """Of a call that is settled. Raises what it raised."""
    if call.answer is None:
        assert call.error is not None
        raise call.error
    return call.answer.result


class RemoteWorker:
    """A handle on one of a `WorkerSet`'s remote workers. `worker_index` counts from 1.

    Each method blocks, and runs on the worker after whatever that has been asked before. Any thread may call
    them. They raise what the worker raised, and `WorkerDiedError` or `EnvTimeoutError` if it fails when no
    restart is left.
    """

    def __init__(self, connection: Connection, place: Place) -> None:
        self.worker_index = place.index
        self._connection, self._place, self._position = connection, place, place.index - 1
        self._stopped = False
        self._wanted: dict[Hashable, Update] = {}
        self._installed: dict[Hashable, int] = {}  # The serials that it is known to have.
        self._steps = self._deliveries = self._restarts = 0
        self._own_sample: PendingCall | None = None  # That of a `sample` that was interrupted.
        self._sample_lock = threading.RLock()  # Or another thread would take a running one for that.

    def __repr__(self) -> str:
        return f"<remote worker {self.worker_index}>"

    @property
    def pid(self) -> int | None:
        """The id of its process, on its own machine. None once it is stopped, or has failed for good."""
        group = self._connection.group
        if self._stopped or group.links[self._position].fault is not None:
            return None
        return group.supervisor.pids()[self._position]

    def sample(self) -> list[Fragment]:
        """The worker's next fragments, one for each env and agent. They are not written to `output`.

        If this is interrupted, the next call returns that sample.
        """
        self._connection.check_process()
        with self._sample_lock:
            with self._connection.lock:
                if not self._is_sent(call := self._own_sample):
                    self._own_sample = call = self._prepare(Worker.sample)
                    self._send(call)
            assert call is not None
            self._connection.wait(lambda: is_settled(call))
            self._own_sample = None if call.error else call
            fragments: list[Fragment] = result_of(call)
            self._own_sample = None
            return fragments

    def get_weights(self, policies: Iterable[Hashable] | None = None) -> dict[Hashable, Any]:
        """A copy of the worker's weights, by policy id.

        Args:
            policies: The ids of the policies to read. None is all.
        """
        return self.apply(Worker.get_weights, self._connection.settings.check_ids(policies, "policies"))  # type: ignore[no-any-return]

    def set_weights(self, weights: Mapping[Hashable, Any], version: int | None = None) -> None:
        """Give this worker alone new weights. They last until the next sync, even if it is replaced.

        Args:
            weights: By policy id, as `get_weights` returns them. They are copied.
            version: What its fragments then report as `weights_version`. None keeps the number.
        """
        self._check_running()
        for policy_id in self._connection.settings.check_ids(weights, "weights"):
            before, stored = self._wanted[policy_id], self._connection.backend.share(weights[policy_id])
            self._want(
                {policy_id: Update(stored, before.version if version is None else version, before.scalars)}
            )
            try:
                self._call(None)
            except Exception:
                self._wanted = self._wanted | {policy_id: before}
                raise

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run `function(worker, *args)` in the worker's process, and return a copy of its result.

        Args:
            function: It gets the `Worker` there. It is pickled, so it may be a lambda.
            *args: Further arguments, which are copied.
        """
        return self._call(Worker.apply, function, *args)

    def stop(self) -> None:
        """Close its envs and end its process. Take it out of its set first, with `reset`."""
        stop_all([self])

    def _call(self, method: Callable[..., Any] | None, *args: Any) -> Any:
        call = self._start(method, *args)
        self._connection.wait(lambda: is_settled(call))
        return result_of(call)

    def _start(self, method: Callable[..., Any] | None, *args: Any) -> PendingCall:
        """Without a `method`, the call only brings the worker's weights up to date."""
        with self._connection.lock:
            self._send(call := self._prepare(method, *args))
        return call

    def _prepare(self, method: Callable[..., Any] | None, *args: Any) -> PendingCall:
        """Send it before the lock is released. Weights go with the call, so a busy worker skips those that
        newer ones overtake."""
        self._check_running()
        group, statistics = self._connection.group, self._connection.metrics.filters.statistics
        due = {key: each for key, each in self._wanted.items() if self._installed.get(key) != each.serial}
        descriptors = self._connection.enclose(due)
        request = group.request(
            self._position, hosted.run, due, statistics, method, args, descriptors=descriptors
        )
        ticket = group.prepare_call({self._position: request}, retries=MOST_TRIES - 1)
        return PendingCall(self, ticket, {key: each.serial for key, each in due.items()})

    def _send(self, call: PendingCall) -> None:
        self._connection.uncounted.append(call)
        self._connection.group.send(call.ticket)

    def _is_sent(self, call: PendingCall | None) -> bool:
        """False too if an interrupt came between preparing the call and sending it."""
        self._connection.check_process()
        if call is not None and not call.ticket.sent:
            self._connection.group.resume_sending()
        return call is not None and call.ticket.sent

    def _want(self, updates: Updates) -> None:
        self._wanted = self._wanted | {key: update.renewed() for key, update in updates.items()}

    def _stats(self) -> dict[str, Any]:
        links = self._connection.group.links
        return {
            "index": self.worker_index,
            "pid": self.pid,
            "steps": self._steps,
            "restarts": self._restarts if self._stopped else links[self._position].generation,
            "weights_sent": self._deliveries,
        }

    def _check_running(self) -> None:
        self._connection.check_process()
        if self._stopped:
            raise UsageError(f"worker {self.worker_index} is stopped; take it out of the set with reset")


def stop_all(workers: Sequence[RemoteWorker]) -> None:
    """Give these workers of one set time to finish their call and close their envs, then kill the rest."""
    if not workers or workers[0]._connection.pid != os.getpid():  # A forked child owns none of them.
        return
    connection = workers[0]._connection
    with connection.lock:
        links = connection.group.links
        for worker in workers:
            if worker._position < len(links):
                worker._restarts = links[worker._position].generation
            worker._stopped, worker._wanted, worker._own_sample = True, {}, None
        if connection.group.refusal is None:
            connection.group.remove(worker._position for worker in workers)
