"""Launches any object in a Ray actor, and calls functions on it."""

import faulthandler
import math
import os
import pickle
import sys
import time
from collections.abc import Mapping
from typing import Any

import gymnasium
import ray
from ray.exceptions import GetTimeoutError, RayActorError

from shmvec.cluster.connection import Connection
from shmvec.cluster.resident import Resident
from shmvec.engine.factories import pack_registry, unpack_registry
from shmvec.engine.options import Options, check_seconds
from shmvec.errors import EnvTimeoutError, ShmvecError, WorkerDiedError

_LOOK_SECONDS = 0.5  # How soon a wait notices `kill`, should Ray never answer.


class Cluster:
    """The running Ray cluster, or else a private one that lasts until `close`."""

    def __init__(self) -> None:
        self._connection = Connection()

    def launch(self, name: str, index: int, options: Options, resources: Mapping[str, float]) -> "Actor":
        """Ask for an actor, without waiting for it. `index` goes to `options.worker_environ`."""
        wanted = {"CPU": 1, **resources}
        if self._connection.private:
            wanted["CPU"] = 0  # More workers than cores then share them, as plain processes would.
            present = ray.cluster_resources()
            if lacking := {key: amount for key, amount in wanted.items() if amount > present.get(key, 0)}:
                raise ShmvecError(
                    f"{name} needs {lacking}, which this machine does not have; ask for less, or start "
                    "a Ray cluster that has it"
                )
        return Actor(name, options.environ_of(index), options, wanted)

    def share(self, value: Any) -> Any:
        """Put `value` in the object store, from where each node fetches it once. See `Actor.deliver`."""
        return ray.put(pickle.dumps(value, 5))

    def close(self) -> None:
        self._connection.close()


class Actor:
    """The near side of a `Resident`. Its calls block; only `kill` may come from a second thread."""

    pid: int | None = None  #: On its own node.

    def __init__(
        self, name: str, environ: dict[str, str], options: Options, resources: dict[str, float]
    ) -> None:
        self._name, self._options, self._resources = name, options, resources
        self._killed = False
        self._handle: Any = (
            ray.remote(_Process)
            .options(
                num_cpus=resources["CPU"],
                num_gpus=resources.get("GPU", 0),
                memory=resources.get("memory"),
                resources={key: n for key, n in resources.items() if key not in ("CPU", "GPU", "memory")},
                runtime_env={"env_vars": environ},
            )
            .remote(name, list(map(str, sys.path)), check_seconds("step_timeout", options.step_timeout))
        )

    def start(self, call: bytes) -> bytes:
        limit = check_seconds("start_timeout", self._options.start_timeout)
        answer: tuple[int, bytes] = self._get(self._handle.start.remote(pack_registry(), call), limit)
        self.pid, reply = answer
        return reply

    def run(self, call: bytes) -> bytes:
        return self._get(self._handle.run.remote(call))  # type: ignore[no-any-return]

    def deliver(self, shared: Any, call: bytes) -> bytes:
        """As `run`, with a copy of what `Cluster.share` was given as the first argument."""
        return self._get(self._handle.run.remote(call, shared))  # type: ignore[no-any-return]

    def kill(self) -> None:
        killed, self._killed = self._killed, True
        if not killed and ray.is_initialized():
            ray.kill(self._handle)

    close = kill

    def _get(self, reference: Any, limit: float = math.inf) -> Any:
        deadline = time.monotonic() + limit
        while not self._killed:
            try:
                return ray.get(reference, timeout=_LOOK_SECONDS)
            except GetTimeoutError:
                if time.monotonic() > deadline:
                    raise EnvTimeoutError(
                        f"{self._name} did not start within start_timeout={limit:g} s. It needs "
                        f"{self._resources}, and the cluster has {ray.available_resources()} free"
                    ) from None
            except (RayActorError, ray.exceptions.OutOfMemoryError) as error:
                silence = self._options.step_timeout
                cause = "" if silence is None else f", or gave no answer within step_timeout={silence:g} s"
                raise WorkerDiedError(f"{self._name} died{cause}. Ray says: {error}") from None
        raise WorkerDiedError(f"{self._name} was stopped")


class _Process:
    """What Ray runs."""

    def __init__(self, name: str, path: list[str], step_timeout: float) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self._resident = Resident(name, self._beat)
        self._step_timeout, self._next_beat = step_timeout, math.inf

    def start(self, registry: list[bytes], call: bytes) -> tuple[int, bytes]:
        gymnasium.registry.update(unpack_registry(registry))
        return os.getpid(), self._resident.start(call)

    def run(self, call: bytes, *shared: bytes) -> bytes:
        if self._step_timeout < math.inf:
            self._next_beat = 0.0
        try:
            self._beat()
            return self._resident.run(call, *map(pickle.loads, shared))
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _beat(self) -> None:
        """Put off the watchdog, which logs the stack and exits even while an env holds the GIL."""
        if (now := time.monotonic()) > self._next_beat:  # Setting it starts a thread, so not at each step.
            self._next_beat = now + 0.1 * self._step_timeout
            faulthandler.dump_traceback_later(1.1 * self._step_timeout, exit=True, file=2)
