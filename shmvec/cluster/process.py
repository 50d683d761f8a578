"""What Ray runs in an actor. To the calls that reach it, it is what a `Session` is in a local worker."""

import contextlib
import faulthandler
import math
import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import ray

from shmvec.pickling import script
from shmvec.pickling.codec import WorkerCodec
from shmvec.workers import faults
from shmvec.workers.factories import unpack_registry
from shmvec.workers.resident import Resident
from shmvec.workers.session import BlockBroken


class Address(NamedTuple):
    pid: int
    node: str
    report: str  #: The file on that node with the name of the current timeout, and after a hang the stack.


class Reply(NamedTuple):
    payload: bytes  #: The result, or the reports of an error.
    raised: bool
    broken: bool  #: Whether the error leaves the actor of no use.


class Process:
    def __init__(
        self,
        index: int,
        path: list[str],
        step_timeout: float,
        start_timeout: float,
        registry: list[bytes],
        init: bytes,
    ) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self.block = Resident()
        self.descriptors: Sequence[bytes] = ()  #: The shared values that came with the current call.
        self._index, self._codec = index, WorkerCodec()
        self._setup: tuple[list[bytes], bytes] | None = registry, init
        self._timeouts = {"step_timeout": step_timeout, "start_timeout": start_timeout}
        self._option, self._next_beat = "step_timeout", math.inf
        self._replies: dict[int, Reply] = {}
        context = ray.get_runtime_context()
        node: Any = ray._private.worker.global_worker.node
        report = os.path.join(node.get_logs_dir_path(), f"shmvec-hang-{context.get_actor_id()}.txt")
        self._report = os.open(report, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._address = Address(os.getpid(), context.get_node_id(), report)

    def address(self) -> Address:
        return self._address

    def run(self, seq: int, received: int, call: bytes, *shared: bytes) -> Reply:
        """An interrupted client may send a call twice, so replies are kept until it has `received` them."""
        self._replies = {each: reply for each, reply in self._replies.items() if each > received}
        if seq > received and seq not in self._replies:
            self.descriptors = shared
            try:
                with self._watched("step_timeout"):
                    self._replies[seq] = self._answer(call)
            finally:
                self.descriptors = ()
                faulthandler.cancel_dump_traceback_later()
        return self._replies.get(seq, Reply(b"", False, False))

    def close(self, close_timeout: float) -> None:
        self._timeouts["close_timeout"] = close_timeout
        with self._watched("close_timeout"):
            self.block.close(lambda row: self.beat())

    def beat(self) -> None:
        """Put off the watchdog, which writes down the stack and exits even while an env holds the GIL."""
        if (now := time.monotonic()) > self._next_beat:  # Setting it starts a thread, so not at each step.
            limit = self._timeouts[self._option]
            self._next_beat = now + 0.1 * limit
            if limit == math.inf:
                faulthandler.cancel_dump_traceback_later()
            else:
                faulthandler.dump_traceback_later(1.1 * limit, exit=True, file=self._report)

    def starting(self) -> contextlib.AbstractContextManager[None]:
        return self._watched("start_timeout")

    @contextlib.contextmanager
    def _watched(self, option: str) -> Iterator[None]:
        before = self._option
        try:
            self._watch(option)
            yield
        finally:
            self._watch(before)

    def _watch(self, option: str) -> None:
        if option != self._option or not os.fstat(self._report).st_size:
            os.ftruncate(self._report, 0)
            os.write(self._report, f"{option}\n".encode())
        self._option, self._next_beat = option, 0.0
        self.beat()

    def _set_up(self, packed_registry: list[bytes], packed_init: bytes) -> None:
        registry = unpack_registry(packed_registry, self._codec.loads)
        self.block.after_imports = lambda: gymnasium.registry.update(registry)
        self.block.after_imports()
        with script.loading(into_main=True):  # The envs then see the script's globals as it leaves them.
            worker_init = pickle.loads(packed_init)
        if worker_init:
            worker_init(self._index)

    def _answer(self, call: bytes) -> Reply:
        try:
            if setup := self._setup:
                self._setup = None
                with self.starting():
                    self._set_up(*setup)
                    self._codec.loads(call)  # So that what it needs is imported now.
            function, args = self._codec.loads(call)
            return Reply(self._codec.dumps(function(self, *args)), False, False)
        except BaseException as error:
            reports = faults.report(error, f"worker {self._index}", "a call", self._codec)
            return Reply(self._codec.dumps(reports), True, isinstance(error, BlockBroken) or bool(setup))
