"""A worker process: builds its block, then serves one client after another until told to close."""

import contextlib
import json
import os
import pickle
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from shmvec.engine import faults
from shmvec.engine import protocol as p
from shmvec.engine.factories import Factory, build_block, unpack_factories, unpack_registry
from shmvec.engine.protocol import Line
from shmvec.engine.session import Session
from shmvec.engine.waiter import Waiter
from shmvec.envs.block import Block, EnvSpec
from shmvec.envs.spaces import same_space
from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed, Message, wait_readable
from shmvec.ipc.codec import WorkerCodec
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.segment import Segment
from shmvec.ipc.semaphore import Semaphore

_LOOK_SECONDS = 0.25


class Launch(NamedTuple):
    envs: range
    factories: list[bytes] | None  #: None if the worker inherits them by fork.
    registry: list[bytes]
    threads: int | None  #: Given if libraries may have been loaded before the environment could tell them.
    core: int | None  #: Where it is pinned.
    home: int | None  #: Where it prefers to be: see `Waiter`.
    cwd: str  #: As it was when the pool was made.
    codec: str  #: "module:class" of the worker's codec in sessions.


def main(line: Channel, inherited: Sequence[Factory] | None) -> None:
    launch: Launch = pickle.loads(line.receive().payload)
    codec = WorkerCodec()

    def send_failure(error: BaseException, during: str) -> None:
        line.send(Message(Line.FAILED, codec.dumps(faults.report(error, launch.envs, during, codec))))

    try:
        block = _build(line, launch, inherited)
    except BaseException as error:
        return send_failure(error, "construction")
    try:
        line.send(Message(Line.BUILT, codec.dumps(_share_equal_spaces(block.specs))))
        while (message := line.receive()).tag == Line.ATTACH:
            line.send(Message(Line.ATTACHED, b""))
            with contextlib.suppress(ChannelClosed):
                _serve(block, launch, *message.descriptors)
    except ChannelClosed:
        pass
    except Exception as error:
        send_failure(error, "start-up")
    try:
        block.close()
    except Exception as error:
        send_failure(error, "close")


def _build(line: Channel, launch: Launch, inherited: Sequence[Factory] | None) -> Block:
    os.chdir(launch.cwd)
    if launch.core is not None:
        linux.pin_to(launch.core)
    if launch.threads is not None:
        _freshen(launch.threads)
    factories = inherited or unpack_factories(launch.factories or [])
    registry = unpack_registry(launch.registry)

    def before(row: int) -> None:
        gymnasium.registry.update(registry)  # Each time: a factory's imports may register over them.
        line.send(Message(Line.BUILDING, str(row).encode()))

    return build_block(factories, launch.envs, before)


def _freshen(threads: int) -> None:
    """Undo what a forked worker inherited: the parent's thread pools and random streams."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
        torch.default_generator.manual_seed(int.from_bytes(os.urandom(7)))


def _share_equal_spaces(specs: list[EnvSpec]) -> list[EnvSpec]:
    """Equal spaces become one object, which is pickled once and needs no comparing in the parent."""
    first = specs[0]

    def shared(spec: EnvSpec, name: str) -> Any:
        own, common = getattr(spec, name), getattr(first, name)
        return common if same_space(own, common) else own

    return [
        spec._replace(**{name: shared(spec, name) for name in ("observation_space", "action_space")})
        for spec in specs
    ]


def _serve(block: Block, launch: Launch, channel_end: Descriptor, control: Descriptor) -> None:
    """Run one client's jobs until it hangs up, one fails or the worker is dismissed."""
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(contextlib.closing(Channel.adopt(channel_end)))
        words = memoryview(Segment(control).memory).cast("q")
        while not wait_readable([channel], _LOOK_SECONDS):
            if words[p.DISMISSED]:
                return
        _, names, (bell,) = channel.receive()
        try:
            go, done = (stack.enter_context(contextlib.closing(Semaphore(n))) for n in json.loads(names))
        finally:
            channel.peek()  # A client that was interrupted has removed them, through no fault of ours.
        channel.send(Message(p.NOTICE, b""))
        session = Session(block, launch.envs, words, channel, pkgutil.resolve_name(launch.codec)())
        stack.callback(session.close)
        post = done.post
        for _ in Waiter(words, go, channel, launch.home).jobs():
            order = session.run_next()
            post()
            if order & p.BELL or not order:
                linux.ring_bell(bell.fileno())
            if not order:
                return
