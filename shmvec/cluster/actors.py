"""Ray actors as the workers of a group."""

import functools
import logging
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shmvec.cluster.connection import Connection, check_connected
from shmvec.cluster.link import Actor
from shmvec.cluster.process import Process
from shmvec.envs.block import EnvSpec
from shmvec.errors import EnvTimeoutError, ShmvecError, WorkerDiedError
from shmvec.ipc.stopwatch import Stopwatch
from shmvec.pickling.codec import Codec, ParentCodec
from shmvec.workers import faults
from shmvec.workers.factories import pack_registry
from shmvec.workers.handles import WorkerKilled
from shmvec.workers.options import Options, check_seconds
from shmvec.workers.supervisor import LEAVE_SECONDS, warn_of_closing

_INQUEST_SECONDS = 15.0  # How long a node gets to say why its actor ended.

log = logging.getLogger("shmvec")


class Actors:
    """A `Supervision` on the running Ray cluster, or else on a private one that lasts until `close`."""

    def __init__(self, options: Options) -> None:
        self.supervisor = self
        self.splits: list[range] = []
        self.specs: list[EnvSpec] = []
        self.restarts: list[int] = []
        self.max_restarts = options.max_restarts
        self.step_timeout = check_seconds("step_timeout", options.step_timeout)
        self.start_timeout = check_seconds("start_timeout", options.start_timeout)
        self.codec: Codec = ParentCodec(shares=False)
        self._options = options
        self._setup = pack_registry(self.codec.dumps), self.codec.dumps(options.worker_init)
        self._actors: dict[int, Actor] = {}
        self._resources: list[dict[str, float]] = []
        self._connection = Connection()

    def add(self, resources: Sequence[Mapping[str, float]]) -> None:
        """Ask for actors, without waiting for them."""
        check_connected()
        first, private = len(self.splits), self._connection.private
        # In a private cluster more workers than cores share them, as plain processes would.
        self._resources[first:] = [{"CPU": 1, **each} | ({"CPU": 0} if private else {}) for each in resources]
        self.restarts[first:] = [0] * len(resources)
        self.splits += [range(0)] * len(resources)
        present = ray.cluster_resources()
        for worker, wanted in enumerate(self._resources[first:], first):
            lacking = {key: amount for key, amount in wanted.items() if amount > present.get(key, 0)}
            if private and lacking:
                raise ShmvecError(
                    f"{self.name(worker)} needs {lacking}, which this machine does not have; ask for less, "
                    "or start a Ray cluster that has it"
                )
            self._launch(worker)

    def share(self, value: Any) -> Any:
        """Put `value` in the object store, from where each node fetches it once."""
        check_connected()
        return ray.put(pickle.dumps(value, 5))

    def enclose(self, shared: Sequence[Any]) -> Sequence[Any]:
        return shared

    def warn_of_differences(self) -> None:
        """Actors do not report the values in their modules."""

    def name(self, worker: int) -> str:
        return f"worker {worker + 1}"

    def pids(self) -> list[int | None]:
        addresses = [getattr(self._actors.get(worker), "address", None) for worker in range(len(self.splits))]
        return [address and address.pid for address in addresses]

    def attach(self, worker: int) -> Actor:
        return self._actors[worker]

    def listen(self, worker: int) -> None:
        """Ray forwards what actors print."""

    def dead(self) -> list[int]:
        return []  # A link notices that itself.

    def autopsy(self, worker: int, hung: bool) -> tuple[int | None, str]:
        return None, ""  # A link explains its own fault.

    def restart(self, worker: int, generation: int, reason: str, rebuilds: int) -> bool:
        if sum(self.restarts) - self.restarts[worker] + generation > self.max_restarts:
            return False
        check_connected()
        log.warning("restarting %s: %s", self.name(worker), reason)
        self.restarts[worker] = generation
        self.recycle([worker])
        return True

    def recycle(self, workers: Sequence[int]) -> None:
        for worker in workers:
            ray.kill(self._actors[worker].handle)
            self._launch(worker)

    def remove(self, workers: Sequence[int]) -> None:
        actors = {worker: self._actors[worker] for worker in workers if worker in self._actors}
        try:
            problems = self._close_envs(actors) if ray.is_initialized() else []
        finally:
            for worker, actor in actors.items():
                if ray.is_initialized():
                    ray.kill(actor.handle)
                del self._actors[worker]
        warn_of_closing(problems)

    def close(self, timeout: float | None = None) -> None:
        try:
            self.remove(list(self._actors))
        finally:
            self._connection.close()

    def _launch(self, worker: int) -> None:
        resources = self._resources[worker]
        remote: Any = ray.remote(Process).options(
            num_cpus=resources["CPU"],
            num_gpus=resources.get("GPU", 0),
            memory=resources.get("memory"),
            resources={key: n for key, n in resources.items() if key not in ("CPU", "GPU", "memory")},
            runtime_env={"env_vars": self._options.environ_of(worker + 1)},
        )
        timeouts = self.step_timeout, self.start_timeout
        handle = remote.remote(worker + 1, list(map(str, sys.path)), *timeouts, *self._setup)
        self._actors[worker] = Actor(handle, functools.partial(self._explain, worker), self.start_timeout)

    def _explain(self, worker: int, error: Exception | None) -> Exception:
        """Why an actor has failed: with Ray's `error`, or without one because it has not started."""
        name = self.name(worker)
        if error is None:
            return EnvTimeoutError(
                f"{name} did not start within start_timeout={self.start_timeout:g} s. It needs "
                f"{self._resources[worker]}, and the cluster has {ray.available_resources()} free"
            )
        option, _, stack = self._report_of_hang(self._actors[worker]).partition("\n")
        if stack:
            return faults.hung(name, range(0), None, option, getattr(self, option), stack)
        return WorkerDiedError(f"{name} died. Ray says: {error}")

    def _report_of_hang(self, actor: Actor) -> str:
        """It has a stack only if the watchdog ended the actor, which Ray reports as any other death."""
        if actor.address is None:
            return ""
        # A lambda travels by value, so the task imports nothing.
        read: Any = ray.remote(lambda path: Path(path).read_text(errors="replace")).options(
            num_cpus=0,
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(actor.address.node, soft=False),
        )
        try:
            return str(ray.get(read.remote(actor.address.report), timeout=_INQUEST_SECONDS)).rstrip()
        except RayError:  # The node has gone too.
            return ""

    def _close_envs(self, actors: Mapping[int, Actor]) -> list[Exception]:
        """An actor's own watchdog ends it if an env takes too long."""
        limit = check_seconds("close_timeout", self._options.close_timeout)
        working = {worker: actor for worker, actor in actors.items() if actor.address and not actor.failed}
        calls = {
            w: (actor.handle.address.remote(), actor.handle.close.remote(limit))
            for w, actor in working.items()
        }
        problems: list[Exception] = []
        waited = Stopwatch()
        for worker, (idle, closed) in calls.items():
            left = ray.wait([idle], timeout=0.05)[0]
            while not left and waited.elapsed() < LEAVE_SECONDS:
                left = ray.wait([idle], timeout=0.05)[0]
            try:
                ray.get(closed, timeout=None if left else 0)
            except GetTimeoutError:
                problems.append(WorkerKilled(f"{self.name(worker)} was killed because it was still busy"))
            except RayError:
                cause = f"it died, or an env took longer than close_timeout={limit:g} s"
                problems.append(WorkerKilled(f"{self.name(worker)} did not close its envs: {cause}"))
        return problems
