"""A worker in another process, on either backend: its queue of calls, its weights and its replacement."""

import contextlib
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from shmvec.cluster.resident import pack_call, unpack_reply
from shmvec.collect.fragment import Fragment
from shmvec.collect.randomness import derive_seed
from shmvec.collect.workers.backends import Backend, Host
from shmvec.collect.workers.filters import Statistics
from shmvec.collect.workers.metrics import Metrics
from shmvec.collect.workers.settings import Place, Settings, Spaces
from shmvec.collect.workers.streams import reseed_built, reseed_copy
from shmvec.collect.workers.worker import Worker
from shmvec.errors import EnvTimeoutError, UsageError, WorkerDiedError
from shmvec.pickling.codec import WorkerCodec
from shmvec.policy.scalar_state import ScalarState
from shmvec.policy.updates import apply_scalars
from shmvec.workers.faults import headline
from shmvec.workers.options import Options
from shmvec.workers.supervisor import LEAVE_SECONDS

MOST_TRIES = 4  #: Of one call. What fails this many workers in a row will fail the next too.

log = logging.getLogger("shmvec")


class WeightUpdate(NamedTuple):
    """One policy's weights, as the backend shares them."""

    shared: Any
    version: int
    scalars: ScalarState


@dataclasses.dataclass
class CallResult:
    """What a call returned, and what it sampled on the way."""

    result: Any
    news: Metrics
    steps: int
    counted: bool = False  #: Whether the set's totals include it.


@dataclasses.dataclass
class Base:
    """What the remote workers of a set have in common."""

    backend: Backend
    settings: Settings
    packed_settings: bytes  #: As they were at the start, so that a replacement is built as the first was.
    options: Options
    metrics: Metrics
    restarts: threading.Semaphore | None  #: Those that are left; None for no limit.

    def pack(self, method: Callable[..., Any], *args: Any) -> bytes:
        """A call of a worker's method that gives a `CallResult`. Any function of the user's may sample."""
        return pack_call(_call_and_count, self.metrics.filters.statistics, method, *args)


class RemoteWorker:
    """Each method blocks, and runs on the worker after whatever that has been asked before.

    A thread of its own does the waiting, so that workers start, sample and are replaced side by side
    and an interrupt in the caller leaves no call half made.
    """

    def __init__(self, base: Base, place: Place, resources: Mapping[str, float]) -> None:
        self.worker_index = place.index
        self._base, self._place, self._resources = base, place, resources
        self._host: Host | None = None
        self._failure: Exception | None = None  #: Why there is no host, once there has been one.
        self._stopping = False
        self._wanted: dict[Hashable, WeightUpdate] = {}
        self._installed: dict[Hashable, WeightUpdate] = {}
        self._steps = self._deliveries = 0
        self._own_sample: Future[CallResult] | None = None  #: That of a `sample` that was interrupted.
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"shmvec worker {place.index}", daemon=True)
        self._started: Future[Spaces] = self._enqueue(self._launch)
        self._thread.start()

    def __repr__(self) -> str:
        return f"<remote worker {self.worker_index}>"

    @property
    def pid(self) -> int | None:
        """That of its process, on its own machine; None once it is stopped."""
        return None if (host := self._host) is None else host.pid

    def sample(self) -> list[Fragment]:
        if self._own_sample is None:
            self._own_sample = self._start_sample()
        try:
            answer = self._own_sample.result()
        except Exception:
            self._own_sample = None
            raise
        fragments: list[Fragment] = self._absorb(answer)
        self._own_sample = None
        return fragments

    def get_weights(self, policies: Iterable[Hashable] | None = None) -> dict[Hashable, Any]:
        return self.apply(Worker.get_weights, self._base.settings.check_ids(policies, "policies"))  # type: ignore[no-any-return]

    def set_weights(self, weights: Mapping[Hashable, Any], version: int | None = None) -> None:
        """These weights last until the next `sync_weights`, even if the worker is replaced."""
        self._check_running()
        for policy_id in self._base.settings.check_ids(weights, "weights"):
            before = self._wanted[policy_id]
            shared = self._base.backend.share(weights[policy_id])
            update = WeightUpdate(shared, before.version if version is None else version, before.scalars)
            try:
                self._want({policy_id: update}).result()
            except Exception:
                self._wanted = self._wanted | {policy_id: before}
                raise

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(worker, *args)`, in the worker's process."""
        return self._absorb(self._submit(self._base.pack(Worker.apply, function, *args)).result())

    def stop(self) -> None:
        """End its process. Take it out of its set first, with `reset`."""
        stop_all([self])

    def _start_sample(self) -> "Future[CallResult]":
        return self._submit(self._base.pack(Worker.sample))

    def _absorb(self, answer: CallResult) -> Any:
        if not answer.counted:
            metrics = self._base.metrics
            statistics = metrics.filters.merged(answer.news.filters)
            # There is no call among these stores, so an interrupt lands before all of them or after.
            metrics.filters.statistics, answer.counted = statistics, True
            metrics.episodes += answer.news.episodes
            self._steps += answer.steps
        return answer.result

    def _want(self, updates: Mapping[Hashable, WeightUpdate]) -> "Future[None]":
        """Weights go out ahead of the next call, so a busy worker skips those that newer ones overtake."""
        self._wanted = self._wanted | dict(updates)
        return self._submit(None)

    def _stats(self) -> dict[str, Any]:
        return {
            "index": self.worker_index,
            "pid": self.pid,
            "steps": self._steps,
            "restarts": self._place.generation,
            "weights_sent": self._deliveries,
        }

    def _submit(self, call: bytes | None) -> "Future[Any]":
        self._check_running()
        if not self._thread.is_alive():
            raise UsageError("a forked process cannot use its parent's WorkerSet; make one of its own")
        return self._enqueue(lambda: self._call(call))

    def _enqueue(self, task: Callable[[], Any]) -> "Future[Any]":
        future: Future[Any] = Future()
        self._queue.put((future, task))
        return future

    def _check_running(self) -> None:
        if self._stopping:
            raise UsageError(f"worker {self.worker_index} is stopped; take it out of the set with reset")

    # The rest runs in the worker's thread.

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            future, task = item
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)
            del item, future, task  # Or the last result would live until the next call.
        try:
            if self._host is not None:
                with contextlib.suppress(WorkerDiedError, EnvTimeoutError):
                    unpack_reply(self._host.run(pack_call(Worker.stop)))
        except Exception as error:
            log.warning("worker %d could not close its envs: %s", self.worker_index, headline(error))
        finally:
            self._drop_host()
            self._wanted = {}

    def _launch(self) -> Spaces:
        base, index = self._base, self.worker_index
        try:
            self._host = host = base.backend.launch(f"worker {index}", index, base.options, self._resources)
            self._check_running()
            unpack_reply(host.start(pack_call(_build, base.packed_settings, self._place)))
            return unpack_reply(host.run(pack_call(getattr, "_spaces")))  # type: ignore[no-any-return]
        except Exception as error:
            self._failure = error
            self._drop_host()
            raise

    def _call(self, call: bytes | None) -> Any:
        for _ in range(MOST_TRIES):
            self._check_running()
            if self._host is None and not self._take_restart():
                break
            try:
                return self._try(call)
            except (WorkerDiedError, EnvTimeoutError) as error:
                if self._host is None and isinstance(error, EnvTimeoutError):
                    raise  # A replacement did not start in time, and waiting as long again is no remedy.
                self._failure = error
                self._drop_host()
        assert self._failure is not None
        raise self._failure

    def _take_restart(self) -> bool:
        assert self._failure is not None
        if self._base.restarts is not None and not self._base.restarts.acquire(blocking=False):
            return False
        log.warning("replacing worker %d: %s", self.worker_index, headline(self._failure))
        self._place = dataclasses.replace(self._place, generation=self._place.generation + 1, validates=False)
        return True

    def _try(self, call: bytes | None) -> Any:
        if self._host is None:
            self._launch()
        host = self._host
        assert host is not None
        for policy_id, update in self._wanted.items():
            if (last := self._installed.get(policy_id)) is not update:
                # Only what has changed, so that a number that the user set on this one worker stays.
                known = {} if last is None else last.scalars
                scalars = dict(item for item in update.scalars.items() if item not in known.items())
                install = pack_call(_install, policy_id, update.version, scalars)
                unpack_reply(host.deliver(update.shared, install))
                self._installed[policy_id] = update
                self._deliveries += 1
        return None if call is None else unpack_reply(host.run(call))

    def _drop_host(self) -> None:
        host, self._host, self._installed = self._host, None, {}
        if host is not None:
            host.close()


def stop_all(workers: list[RemoteWorker]) -> None:
    """Give these workers 3 s in all to finish their call and close their envs, then kill the rest."""
    for worker in workers:
        worker._stopping = True
        worker._queue.put(None)
    # The garbage collector may get here in any thread.
    workers = [worker for worker in workers if worker._thread is not threading.current_thread()]
    deadline = time.monotonic() + LEAVE_SECONDS
    for worker in workers:
        worker._thread.join(max(deadline - time.monotonic(), 0))
    while workers := [worker for worker in workers if worker._thread.is_alive()]:
        for worker in workers:
            if (host := worker._host) is not None:
                host.kill()
        workers[0]._thread.join(0.1)


def _build(beat: Callable[[], None], packed_settings: bytes, place: Place) -> Worker:
    settings = WorkerCodec().loads(packed_settings)
    identity = settings.seed, place.index, place.generation
    reseed_copy(settings.policies, derive_seed(*identity, "policies"))
    worker = Worker(settings, place, Metrics(), beat=beat)
    reseed_built([*worker.policies.values()], derive_seed(*identity, "built"))
    return worker


def _install(worker: Worker, weights: Any, policy_id: Hashable, version: int, scalars: ScalarState) -> None:
    worker.set_weights({policy_id: weights}, version)
    apply_scalars(worker.policies[policy_id], scalars)


def _call_and_count(
    worker: Worker, statistics: Statistics, method: Callable[..., Any], *args: Any
) -> CallResult:
    worker._metrics.filters.statistics, before = statistics, worker._steps
    return CallResult(method(worker, *args), worker._metrics.take_news(), worker._steps - before)
