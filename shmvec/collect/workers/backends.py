"""Where remote workers live: in processes of the engine, or in Ray actors."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import gymnasium

from shmvec.cluster.resident import Resident
from shmvec.collect.shared import SharedBuffers, pickle_apart, unpickle_apart
from shmvec.collect.tasks import finish_tasks, start_task
from shmvec.errors import EnvTimeoutError, WorkerDiedError
from shmvec.stepping.stepper import Stepper
from shmvec.workers.link import Job
from shmvec.workers.options import Options, check_seconds
from shmvec.workers.session import Session
from shmvec.workers.supervisor import Supervisor


class Host(Protocol):
    """A process with a `Resident`. Calls block, and raise WorkerDiedError or EnvTimeoutError if it fails."""

    pid: int | None

    def start(self, call: bytes) -> bytes: ...
    def run(self, call: bytes) -> bytes: ...
    def deliver(self, shared: Any, call: bytes) -> bytes: ...
    def close(self) -> None: ...

    def kill(self) -> None:
        """End the call that another thread is waiting for."""


class Backend(Protocol):
    def launch(self, name: str, index: int, options: Options, resources: Mapping[str, float]) -> Host: ...
    def close(self) -> None: ...

    def share(self, value: Any) -> Any:
        """A snapshot of `value`, stored once for any number of hosts."""


def open_backend(name: str) -> Backend:
    if name == "local":
        return _Processes()
    try:
        from shmvec.cluster.actor import Cluster
    except ImportError as error:
        raise ImportError(f'backend="ray" needs Ray ({error}): pip install ray') from error
    return Cluster()


class _Processes:
    def launch(self, name: str, index: int, options: Options, resources: Mapping[str, float]) -> Host:
        return _Process(name, index, options)

    def share(self, value: Any) -> SharedBuffers:
        return SharedBuffers.write(pickle_apart(value), "the weights")

    def close(self) -> None:
        """Each process has been closed by itself."""


class _Process:
    """An engine of one worker, so that each can be added, replaced and stopped by itself."""

    def __init__(self, name: str, index: int, options: Options) -> None:
        self._name, self._options = name, options
        own = dataclasses.replace(
            options, num_workers=1, max_restarts=0, worker_environ=options.environ_of(index)
        )
        self._supervisor = Supervisor([_NoEnv], own)
        self._stepper = Stepper(self._supervisor, {})
        (self.pid,) = self._supervisor.pids()

    def start(self, call: bytes) -> bytes:
        return self._finish(start_task(self._stepper, 0, _start, self._name, call), "start_timeout")

    def run(self, call: bytes) -> bytes:
        return self._finish(start_task(self._stepper, 0, _run, call))

    def deliver(self, shared: SharedBuffers, call: bytes) -> bytes:
        return self._finish(
            start_task(self._stepper, 0, _receive, call, shared.spans, descriptors=[shared.descriptor])
        )

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._supervisor.children[0].kill()

    def close(self) -> None:
        self._stepper.close()

    def _finish(self, job: Job, option: str = "step_timeout") -> bytes:
        self._supervisor.step_timeout = limit = check_seconds(option, getattr(self._options, option))
        # The engine's first line counts workers and envs from its own 0. The stack follows it.
        try:
            reply: bytes = finish_tasks(self._stepper, [job])[0]
        except WorkerDiedError as error:
            stack = "".join(str(error).partition("\n")[1:])
            message = f"{self._name} died with exit code {error.exitcode}{stack}"
            raise WorkerDiedError(message, exitcode=error.exitcode) from None
        except EnvTimeoutError as error:
            stack = "".join(str(error).partition("\n")[1:])
            raise EnvTimeoutError(f"{self._name} gave no answer within {option}={limit:g} s{stack}") from None
        return reply


class _NoEnv(gymnasium.Env[Any, Any]):
    """Fills the engine's one row. The resident has an engine of its own for the real envs."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)


def _start(session: Session, name: str, call: bytes) -> bytes:
    resident = session.state[Resident] = Resident(name, session.beat)
    return resident.start(call)


def _run(session: Session, call: bytes, *shared: Any) -> bytes:
    resident: Resident = session.state[Resident]
    return resident.run(call, *shared)


def _receive(session: Session, call: bytes, spans: list[tuple[int, int]]) -> bytes:
    return _run(session, call, unpickle_apart(SharedBuffers(session.descriptors[0], spans).copies()))
