"""The first packet in each direction: a greeting and its answer, both JSON objects.

Their fields keep their meaning in every release, and unknown ones are ignored. So any two releases get
far enough to tell that they differ, and `shmvec status` reads them all. To attach, both sides need
the same `PROTOCOL` and `layout_digest`, but not the same release. A message that one of them lacks fails only
the call that sends it; see messages.py.
"""

import functools
import hashlib
import json
import re
from typing import Any, NamedTuple

import numpy as np

from shmvec._version import __version__
from shmvec.buffers.ring import Ring
from shmvec.buffers.schema import Schema, dissect
from shmvec.buffers.step_buffers import StepBuffers
from shmvec.buffers.tree import Tree
from shmvec.envs.block import EnvSpec
from shmvec.errors import ShmvecError
from shmvec.workers import protocol

FORMAT = "shmvec-server"
#: Raise it when a released message, one of portable.py's tags or the meaning of shared memory changes.
PROTOCOL = 2
MOST_GREETING_BYTES = 4096
MOST_ANSWER_BYTES = 1 << 18
#: How long either side waits for the other's first packet.
GREETING_SECONDS = 5.0

ATTACH, STATUS = WISHES = "attach", "status"


class BadHandshake(ShmvecError):
    pass


class Version(NamedTuple):
    protocol: int
    release: str
    layout: str

    @classmethod
    def own(cls) -> "Version":
        return cls(PROTOCOL, __version__, layout_digest())


class Greeting(NamedTuple):
    version: Version
    wish: str
    program: str  #: What the caller calls itself, to be shown to others.
    num_envs: int | None = None  #: How many envs it asks for; None for all. A packet may leave it out.


class Answer(NamedTuple):
    version: Version
    refusal: str  #: Empty if the request is accepted.
    busy: bool  #: Whether it was refused only because other trainers are attached.
    status: dict[str, Any]  #: With a refusal, "bad_field" may name the part of the greeting that is at fault.


def pack(message: Greeting | Answer) -> bytes:
    fields = {name: value for name, value in message._asdict().items() if value is not None}
    return json.dumps({"format": FORMAT} | fields.pop("version")._asdict() | fields).encode()


def parse_greeting(packet: bytes) -> Greeting:
    """Raises `BadHandshake`, and nothing else."""
    fields = _parse(packet, MOST_GREETING_BYTES)
    greeting = Greeting(_version(fields), _field(fields, "wish", str), _field(fields, "program", str))
    if not greeting.program.isprintable():  # It is shown on other people's terminals.
        raise BadHandshake('its "program" has characters that cannot be printed')
    return greeting._replace(num_envs=_field(fields, "num_envs", int)) if "num_envs" in fields else greeting


def parse_answer(packet: bytes) -> Answer:
    """Raises `BadHandshake`, and nothing else."""
    fields = _parse(packet, MOST_ANSWER_BYTES)
    kinds = ("refusal", str), ("busy", bool), ("status", dict)
    return Answer(_version(fields), *(_field(fields, name, kind) for name, kind in kinds))


def _parse(packet: bytes, limit: int) -> dict[str, Any]:
    if len(packet) > limit:
        raise BadHandshake(f"it is longer than {limit} bytes")
    try:
        fields = json.loads(packet.decode())
    except (ValueError, RecursionError):
        raise BadHandshake("it is not JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise BadHandshake(f'it is not an object whose "format" is "{FORMAT}"')
    return fields


def _version(fields: dict[str, Any]) -> Version:
    version = Version(*(_field(fields, name, kind) for name, kind in Version.__annotations__.items()))
    if not re.fullmatch(r"[0-9A-Za-z.+!-]{1,64}", version.release):
        raise BadHandshake('its "release" is not a version number')
    return version


def _field(fields: dict[str, Any], name: str, kind: type) -> Any:
    if type(fields.get(name)) is not kind:
        raise BadHandshake(f'its "{name}" is missing, or is no {kind.__name__}')
    return fields[name]


def mismatch(server: Version, trainer: Version) -> str | None:
    """Why the two cannot work together, and what to do; None if they can."""
    if server.protocol != trainer.protocol:
        problem = f"the server speaks protocol {server.protocol} and the trainer protocol {trainer.protocol}"
    elif server.layout != trainer.layout:
        problem = "the server and the trainer lay out shared memory differently"
    else:
        return None
    return f"{problem}; {_advice(server, trainer)}"


def _advice(server: Version, trainer: Version) -> str:
    """Which side to upgrade."""

    def age(version: Version) -> tuple[int, list[int]]:
        return version.protocol, [int(number) for number in re.findall(r"\d+", version.release)[:3]]

    if age(server) < age(trainer):
        return f"upgrade shmvec on the server from {server.release} to {trainer.release}, and restart it"
    if age(server) > age(trainer):
        return f"upgrade shmvec for the trainer from {trainer.release} to {server.release}"
    return f"both have a build of shmvec {server.release}, so install the same one, and restart the server"


@functools.cache
def layout_digest() -> str:
    """A hash of the control words, and of where a sample step's values lie in shared memory.

    Each side computes offsets for itself, so a disagreement would give wrong values rather than an
    error. This catches one even where `PROTOCOL` was not raised.
    """
    leaves = (("a", ("array", "uint8", (3, 67))), ("b", ("object",)), ("c", ("array", "float32", ())))
    tree = Tree(("dict", leaves), "sample")
    buffers, ring = StepBuffers(tree, tree, 5), Ring(tree, 5, 3)
    buffers.actions.write(
        {"a": np.ones((5, 3, 67), "<i2"), "b": None, "c": np.ones(5, "<f4")}, slice(None), 5
    )
    schema = Schema(dissect({"a": 1, "b": (0.5, np.int8(1), None), "c": np.ones(2), "d": ""}, [], [], 64))
    facts = [
        {name: value for name, value in vars(protocol).items() if name.isupper() and type(value) is int},
        protocol.destination(3, 5, 7),
        [[list(arena.offsets.items()), len(arena.memory)] for arena in (buffers.arena, ring.arena)],
        hashlib.sha256(buffers.arena.memory).hexdigest(),
        [schema.id, schema.struct.format, EnvSpec._fields],
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
