"""The server process: holds a name and the workers, and serves each trainer in a thread of its own."""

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

from shmvec.ipc.channel import ChannelClosed
from shmvec.server import folder
from shmvec.server.client_session import ClientSession
from shmvec.server.leases import Leases, Trainer
from shmvec.server.listener import Listener
from shmvec.server.served_workers import POLL_SECONDS, ServedWorkers
from shmvec.workers.factories import Factory
from shmvec.workers.options import Options, split_evenly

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
        self._served: ServedWorkers | None = None
        self._started = time.monotonic()
        self._stopping = False

    def run(self) -> None:
        """Serve until a signal says to stop. The name is held until the envs have closed."""
        count = len(self._env_fns)  # Known at once, so that a lease is answered while the envs load.
        sizes = [len(envs) for envs in split_evenly(count, min(self._options.num_workers or 1, count))]
        leases = Leases(sizes, lambda worker: self._served is None or self._served.is_sound(worker))
        with (
            self._stoppable(),
            folder.listening(self._name) as listener,
            contextlib.ExitStack() as envs,
            Listener(leases, self._status, self._attend).open(listener),
        ):
            try:
                log.info("loading %d envs of %s", count, self._env)
                served = ServedWorkers(self._env_fns, self._options, self._drain_timeout)
                envs.callback(served.close)
                served.supervisor.while_waiting, self._served = self._check_running, served
                log.info("ready: attach with shmvec.connect(%r)", self._name)
                while not self._stopping:
                    served.repair_idle()
                    time.sleep(POLL_SECONDS)
            finally:
                self._stopping = True
        log.info("stopped")

    def _attend(self, trainer: Trainer) -> None:
        def check_wanted() -> None:
            if self._stopping or trainer.has_left():
                raise ChannelClosed

        log.info("%s has attached to the workers %s", trainer, trainer.workers)
        with contextlib.suppress(ChannelClosed, _Stop):
            while self._served is None:
                check_wanted()
                time.sleep(POLL_SECONDS / 5)
            with self._served.reserved(trainer.workers, check_wanted):
                ClientSession(trainer, self._served, self._options).run()

    def _check_running(self) -> None:
        if self._stopping:
            raise _Stop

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
            first, self._stopping = not self._stopping, True
            # Once it serves, every long wait looks at the flag, and an exception could leave a lock held.
            if first and self._served is None:
                raise _Stop

        for number in _STOP_SIGNALS:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                signal.signal(number, stop)
        with contextlib.suppress(_Stop):
            yield
