"""The server process: holds a name and the workers, and serves one trainer after another."""

import contextlib
import logging
import os
import platform
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from shmvec.ipc.channel import ChannelClosed, wait_readable
from shmvec.server import folder
from shmvec.server.client_session import ClientSession
from shmvec.server.listener import Listener, Trainer
from shmvec.server.served_workers import ServedWorkers
from shmvec.workers import faults
from shmvec.workers.factories import Factory
from shmvec.workers.options import Options

_POLL_SECONDS = 0.1  # How soon a worker's death is noticed.
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP

log = logging.getLogger("shmvec")


class _Stop(BaseException):
    """Not an Exception, so that it passes every handler on its way out of a long wait."""


class Server:
    def __init__(
        self, name: str, env: str, env_fns: Sequence[Factory], options: Options, drain_timeout: float
    ) -> None:
        """`env` is only shown. `options.num_workers` must be 1 or more."""
        self._name, self._env, self._env_fns = name, env, env_fns
        self._options, self._drain_timeout = options, drain_timeout
        self._listener = Listener(self._status)
        self._served: ServedWorkers | None = None
        self._started = time.monotonic()
        self._stopping = False

    def run(self) -> None:
        """Serve until a signal says to stop. The name is held until the envs have closed."""
        with (
            self._stoppable(),
            folder.listening(self._name) as listener,
            contextlib.ExitStack() as envs,
            self._listener.open(listener),
        ):
            log.info("loading %d envs of %s", len(self._env_fns), self._env)
            self._served = served = ServedWorkers(self._env_fns, self._options, self._drain_timeout)
            envs.callback(served.close)
            log.info("ready: attach with shmvec.connect(%r)", self._name)
            self._serve(served)
        log.info("stopped")

    def _serve(self, served: ServedWorkers) -> None:
        repairing = True  # After a failure it waits for a trainer, rather than try without end.
        while not self._stopping:
            if trainer := self._listener.next_trainer(_POLL_SECONDS):
                self._attend(trainer, served)
                served.recall()
                repairing = True
            elif repairing:
                try:
                    served.repair()
                except faults.StartFailed as failed:
                    log.error("the envs could not be built again: %s", faults.headline(failed.error))
                    repairing = False

    def _attend(self, trainer: Trainer, served: ServedWorkers) -> None:
        try:
            log.info("%s has attached", trainer)
            session = ClientSession(trainer.channel, served, self._options)
            while not self._stopping:
                if wait_readable([trainer.channel], _POLL_SECONDS):
                    session.answer_next()
                else:
                    session.report_deaths()
        except ChannelClosed:
            log.info("%s has left", trainer)
        except Exception as error:
            log.error("dropping %s, whose request failed: %s", trainer, faults.headline(error))
        finally:
            self._listener.show_out(trainer)

    def _status(self) -> dict[str, Any]:
        served = self._served
        return {
            "env": self._env,
            "num_envs": len(self._env_fns),
            "pid": os.getpid(),
            "loading": served is None or served.loading,
            "uptime_seconds": time.monotonic() - self._started,
            "workers": served.workers() if served else [],
            "versions": {
                "python": platform.python_version(),
                "gymnasium": gymnasium.__version__,
                "numpy": np.__version__,
            },
        }

    @contextlib.contextmanager
    def _stoppable(self) -> Iterator[None]:
        def stop(*_: Any) -> None:
            if not self._stopping:  # A second signal must not cut the closing short.
                self._stopping = True  # In case the exception lands in a `__del__`, and is dropped.
                raise _Stop

        for number in _STOP_SIGNALS:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                signal.signal(number, stop)
        with contextlib.suppress(_Stop):
            yield
