"""Launches any object in a Ray actor, and calls functions on it."""

import faulthandler
import math
import os
import pickle
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shmvec.cluster.connection import Connection
from shmvec.cluster.resident import Resident
from shmvec.errors import EnvTimeoutError, ShmvecError, UsageError, WorkerDiedError
from shmvec.pickling.codec import ParentCodec, WorkerCodec
from shmvec.workers.factories import pack_registry, unpack_registry
from shmvec.workers.options import Options, check_seconds

_LOOK_SECONDS = 0.5  # How soon a wait notices `kill`, should Ray never answer.
_INQUEST_SECONDS = 15.0  # How long a node gets to say why its actor ended.


class _Address(NamedTuple):
    pid: int
    node: str
    report: str  #: The file on that node in which the watchdog leaves the stack.


class Cluster:
    """The running Ray cluster, or else a private one that lasts until `close`."""

    def __init__(self) -> None:
        self._connection = Connection()

    def launch(self, name: str, index: int, options: Options, resources: Mapping[str, float]) -> "Actor":
        """Ask for an actor, without waiting for it. `index` goes to `options.worker_environ`."""
        _check_connected()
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
        _check_connected()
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
        self._address: _Address | None = None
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
        answer: tuple[_Address, bytes] = self._call(
            "start", pack_registry(ParentCodec(shares=False).dumps), call, limit=limit
        )
        self._address, reply = answer
        self.pid = answer[0].pid
        return reply

    def run(self, call: bytes) -> bytes:
        return self._call("run", call)  # type: ignore[no-any-return]

    def deliver(self, shared: Any, call: bytes) -> bytes:
        """As `run`, with a copy of what `Cluster.share` was given as the first argument."""
        return self._call("run", call, shared)  # type: ignore[no-any-return]

    def kill(self) -> None:
        killed, self._killed = self._killed, True
        if not killed and ray.is_initialized():
            ray.kill(self._handle)

    close = kill

    def _call(self, method: str, *args: Any, limit: float = math.inf) -> Any:
        _check_connected()
        try:
            return self._get(getattr(self._handle, method).remote(*args), limit)
        except GetTimeoutError:
            raise EnvTimeoutError(
                f"{self._name} did not start within start_timeout={limit:g} s. It needs "
                f"{self._resources}, and the cluster has {ray.available_resources()} free"
            ) from None
        except (RayActorError, ray.exceptions.OutOfMemoryError) as error:
            if stack := self._stack_of_hang():
                message = f"{self._name} gave no answer within step_timeout={self._options.step_timeout:g} s"
                raise EnvTimeoutError(f"{message}\n{stack}") from None
            raise WorkerDiedError(f"{self._name} died. Ray says: {error}") from None

    def _get(self, reference: Any, limit: float) -> Any:
        deadline = time.monotonic() + limit
        while not self._killed:
            _check_connected()
            try:
                return ray.get(reference, timeout=_LOOK_SECONDS)
            except GetTimeoutError:
                if time.monotonic() > deadline:
                    raise
        raise WorkerDiedError(f"{self._name} was stopped")

    def _stack_of_hang(self) -> str:
        """Empty unless the watchdog ended the actor. Ray reports that as it does any other death."""
        if self._killed or self._address is None or not self._address.report:
            return ""
        # A lambda travels by value, so the task imports nothing.
        read: Any = ray.remote(lambda path: Path(path).read_text(errors="replace")).options(
            num_cpus=0,
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self._address.node, soft=False),
        )
        try:
            return str(self._get(read.remote(self._address.report), _INQUEST_SECONDS)).rstrip()
        except RayError:  # The node has gone too.
            return ""


def _check_connected() -> None:
    """Or Ray would start a cluster unasked, with its defaults."""
    if not ray.is_initialized():
        raise UsageError("Ray has been shut down; stop a WorkerSet before ray.shutdown(), and make a new one")


class _Process:
    """What Ray runs."""

    def __init__(self, name: str, path: list[str], step_timeout: float) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self._resident = Resident(name, self._beat)
        self._step_timeout, self._next_beat = step_timeout, math.inf
        context, report = ray.get_runtime_context(), ""
        if step_timeout < math.inf:
            node: Any = ray._private.worker.global_worker.node
            report = os.path.join(node.get_logs_dir_path(), f"shmvec-hang-{context.get_actor_id()}.txt")
            self._report = os.open(report, os.O_WRONLY | os.O_CREAT, 0o600)
        self._address = _Address(os.getpid(), context.get_node_id(), report)

    def start(self, registry: list[bytes], call: bytes) -> tuple[_Address, bytes]:
        gymnasium.registry.update(unpack_registry(registry, WorkerCodec().loads))
        return self._address, self._resident.start(call)

    def run(self, call: bytes, *shared: bytes) -> bytes:
        if self._step_timeout < math.inf:
            self._next_beat = 0.0
        try:
            self._beat()
            return self._resident.run(call, *map(pickle.loads, shared))
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _beat(self) -> None:
        """Put off the watchdog, which writes down the stack and exits even while an env holds the GIL."""
        if (now := time.monotonic()) > self._next_beat:  # Setting it starts a thread, so not at each step.
            self._next_beat = now + 0.1 * self._step_timeout
            faulthandler.dump_traceback_later(1.1 * self._step_timeout, exit=True, file=self._report)
