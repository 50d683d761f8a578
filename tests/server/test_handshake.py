import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmvec.buffers import actions, arena
from shmvec.server import handshake
from shmvec.server.handshake import (
    Answer,
    BadHandshake,
    Greeting,
    Version,
    pack,
    parse_answer,
    parse_greeting,
)
from shmvec.workers import protocol

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)
RELEASES = st.tuples(*[st.integers(0, 12)] * 3).map(lambda numbers: ".".join(map(str, numbers)))
VERSIONS = st.builds(Version, st.integers(0, 3), RELEASES, st.sampled_from(["a", "b"]))
PRINTABLE = st.text(max_size=80).map(lambda text: "".join(filter(str.isprintable, text)))
GREETINGS = st.builds(
    Greeting, VERSIONS, st.sampled_from(handshake.WISHES), PRINTABLE, st.none() | st.integers()
)
ANSWERS = st.builds(Answer, VERSIONS, st.text(), st.booleans(), st.dictionaries(st.text(max_size=4), JSON))
MESSAGES = GREETINGS | ANSWERS


def parser_of(message):
    return parse_greeting if isinstance(message, Greeting) else parse_answer


def test_the_first_protocols_greeting_still_parses():
    packet = (
        b'{"format": "shmvec-server", "protocol": 1, "release": "0.1.0", "layout": "00ff", '
        b'"wish": "attach", "program": "train.py"}'
    )
    greeting = Greeting(Version(1, "0.1.0", "00ff"), "attach", "train.py")
    assert parse_greeting(packet) == greeting
    assert pack(greeting) == packet


@settings(max_examples=50)
@given(MESSAGES, JSON)
def test_what_is_packed_parses_back_whatever_a_later_release_adds(message, extra):
    assert parser_of(message)(pack(message)) == message
    extended = json.dumps(json.loads(pack(message)) | {"later": extra}).encode()
    assert parser_of(message)(extended) == message


@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_noise_is_refused(packet):
    for parse in parse_greeting, parse_answer:
        with pytest.raises(BadHandshake):
            parse(packet)


@given(MESSAGES, st.data())
def test_a_field_that_is_missing_or_of_another_type_is_named(message, data):
    fields = json.loads(pack(message))
    name = data.draw(st.sampled_from(sorted(fields)))
    kind = type(fields.pop(name))
    wrong = data.draw(JSON.filter(lambda value: type(value) is not kind))
    for damaged in [fields | {name: wrong}] + [fields] * (name != "num_envs"):  # That one may be missing.
        with pytest.raises(BadHandshake, match=name):
            parser_of(message)(json.dumps(damaged).encode())


@given(GREETINGS, st.data())
def test_damage_is_refused_or_leaves_a_greeting_that_is_safe_to_use(greeting, data):
    packet = pack(greeting)
    at = data.draw(st.integers(0, len(packet) - 1))
    with pytest.raises(BadHandshake):
        parse_greeting(packet[:at])
    with contextlib.suppress(BadHandshake):
        parsed = parse_greeting(packet[:at] + data.draw(st.binary(max_size=3)) + packet[at + 1 :])
        assert parse_greeting(pack(parsed)) == parsed
        assert (parsed.program + (handshake.mismatch(greeting.version, parsed.version) or "")).isprintable()


@given(GREETINGS)
def test_the_size_limit_is_exact(greeting):
    longest = pack(greeting).ljust(handshake.MOST_GREETING_BYTES)
    assert parse_greeting(longest) == greeting
    with pytest.raises(BadHandshake, match="longer than"):
        parse_greeting(longest + b" ")


@given(VERSIONS, VERSIONS)
def test_the_older_side_is_the_one_to_upgrade(server, trainer):
    def age(version):
        return version.protocol, *map(int, version.release.split("."))

    problem = handshake.mismatch(server, trainer)
    if (server.protocol, server.layout) == (trainer.protocol, trainer.layout):
        assert problem is None
    else:
        assert ("upgrade shmvec on the server" in problem) == (age(server) < age(trainer))
        assert ("upgrade shmvec for the trainer" in problem) == (age(server) > age(trainer))


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (protocol, "FINISHED", 15),
        (arena, "CACHE_LINE", 128),
        (actions, "_CODES", {dtype: 11 - code for dtype, code in actions._CODES.items()}),
    ],
)
def test_the_digest_notices_a_change_of_layout(monkeypatch, module, name, value):
    before = handshake.layout_digest()
    assert handshake.layout_digest.__wrapped__() == before
    monkeypatch.setattr(module, name, value)
    assert handshake.layout_digest.__wrapped__() != before
