"""A worker process: builds its block, then serves one client after another until told to close."""

import contextlib
import json
import pickle
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from shmvec.context import generators
from shmvec.context.libraries import import_libraries
from shmvec.envs.block import Block, EnvSpec
from shmvec.envs.python import Closed, PythonBlock
from shmvec.envs.spaces import same_space
from shmvec.errors import ShmvecError
from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed, Message, wait_readable
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.segment import Segment
from shmvec.ipc.semaphore import Semaphore
from shmvec.pickling.codec import WorkerCodec
from shmvec.workers import faults
from shmvec.workers import protocol as p
from shmvec.workers.factories import build_block
from shmvec.workers.line import WorkerLine
from shmvec.workers.protocol import Line
from shmvec.workers.resident import Resident
from shmvec.workers.session import Session
from shmvec.workers.setup import Inherited, Launch, report_settings, set_up
from shmvec.workers.waiter import Waiter

_LOOK_SECONDS = 0.25


def prepare_template(argv: list[str], libraries: Sequence[str]) -> None:
    """A template imports this module to run this, and so has all the code that its forks run."""
    sys.argv = argv
    import_libraries(libraries)
    generators.find_unseeded()


def main(channel: Channel, inherited: Inherited | None) -> None:
    line, sealed, codec = WorkerLine(channel), channel.receive().payload, WorkerCodec()
    launch: Launch = pickle.loads(sealed)

    def send_failure(error: BaseException, during: str, envs: range = launch.envs) -> None:
        line.tell(Line.FAILED, codec.dumps(faults.report(error, envs or launch.name, during, codec)))

    def announcer(tag: Line) -> Any:
        return lambda row: line.tell(tag, str(row).encode())

    try:
        held = set_up(line, launch, sealed, inherited)
        block = (
            held
            if isinstance(held, Resident)
            else build_block(held, launch.envs, announcer(Line.BUILDING), launch.accelerate)
        )
    except BaseException as error:
        return send_failure(error, "construction", launch.known_as)
    try:
        if launch.envs and not launch.generation:
            report_settings(line)
        generators.watch()
        line.tell(Line.BUILT, codec.dumps(_share_equal_spaces(block.specs)))
        while (message := channel.receive()).tag == Line.ATTACH:
            if isinstance(block, PythonBlock) and any(isinstance(env, Closed) for env in block.envs):
                raise ShmvecError("an env that failed under the last client could not be built again")
            line.tell(Line.ATTACHED, b"")
            with contextlib.suppress(ChannelClosed):
                as_numbered = launch._replace(envs=pickle.loads(message.payload))
                _serve(block, as_numbered, line, *message.descriptors)
    except ChannelClosed:
        pass
    except Exception as error:
        send_failure(error, "start-up")
    try:
        block.close(announcer(Line.CLOSING))
    except Exception as error:
        send_failure(error, "close")
    announcer(Line.CLOSING)(len(launch.envs))


def _share_equal_spaces(specs: list[EnvSpec]) -> list[EnvSpec]:
    """Equal spaces become one object, which is pickled once and needs no comparing in the parent."""

    def shared(spec: EnvSpec, name: str) -> Any:
        own, common = getattr(spec, name), getattr(specs[0], name)
        return common if same_space(own, common) else own

    return [
        spec._replace(**{name: shared(spec, name) for name in ("observation_space", "action_space")})
        for spec in specs
    ]


def _serve(
    block: Block | Resident, launch: Launch, line: WorkerLine, channel_end: Descriptor, control: Descriptor
) -> None:
    """Run one client's orders until it hangs up, one fails or the worker is dismissed."""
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
        session = Session(
            block, launch.envs, words, channel, pkgutil.resolve_name(launch.codec)(), launch.name
        )
        stack.callback(session.close)
        post = done.post
        line.client = words, post
        stack.callback(setattr, line, "client", None)
        for _ in Waiter(words, go, channel, launch.home).orders():
            order = session.run_next()
            post()
            if order & p.BELL or not order:
                linux.ring_bell(bell.fileno())
            if not order:
                return
