import collections
import copy
import inspect
import struct
import sys
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import shmvec
from shmvec.envs.block import NoOptions
from shmvec.server import messages
from shmvec.server.portable import Foreign, ServerCodec, TrainerCodec
from shmvec.workers import faults
from tests.server import envs
from tests.support import assert_same

SERVER, TRAINER = ServerCodec(), TrainerCodec()

LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


def to_trainer(value):
    return TRAINER.loads(SERVER.dumps(value))


def to_server(value):
    return SERVER.loads(TRAINER.dumps(value))


def payload(text, blob=b""):
    return struct.pack("<Q", len(text)) + text.encode() + blob


def test_the_first_protocols_bytes_keep_their_meaning():
    value = {"a": (1, np.array([1, 2], "<i2")), "b": spaces.Discrete(2)}
    text = (
        '["dict","a",["tuple",1,["array",["dtype","<i2"],["tuple",2],["bytes",0,4]]],'
        '"b",["space",0,"Discrete",["dict","n",2,"start",0],["dict","_np_random",null]]]'
    )
    assert SERVER.dumps(value) == payload(text, b"\1\0\2\0")
    assert_same(TRAINER.loads(payload(text, b"\1\0\2\0")), value)


@given(VALUES)
def test_plain_values_cross_exactly(value):
    assert_same(to_trainer(value), value)
    assert_same(to_server(value), value)


def test_every_listed_type_crosses_exactly():
    own = [envs.Weather.WET, envs.Contact("foot", 1), envs.Tuning(1.0, (2,)), envs.Walk, NoOptions()]
    for cross in to_trainer, to_server:
        assert_same(cross(envs.every_value() + own), envs.every_value() + own)
    assert to_trainer(np.ones(3)).flags.writeable


def test_spaces_cross_and_sample_alike():
    newer = [spaces.OneOf([spaces.Discrete(2), spaces.Text(2)]), spaces.Discrete(4, dtype=np.int8)]
    for space in envs.every_space() + newer:
        space.seed(0)
        crossed = to_trainer(space)
        assert crossed == space
        assert_same(crossed.sample(), space.sample())


def test_a_shared_space_crosses_once():
    space = spaces.Box(0, 255, (84, 84), np.uint8)
    assert len(SERVER.dumps([space] * 100)) < 2 * len(SERVER.dumps(space))
    first, second = to_trainer([space, space])
    assert first is second


def test_a_custom_space_has_a_stand_in_that_can_be_batched():
    space = to_trainer(spaces.Dict(mission=envs.Mission()))
    assert space == copy.deepcopy(space)
    assert "Mission(fetch)" in repr(gym.vector.utils.batch_space(space, 2))
    with pytest.raises(shmvec.ShmvecError, match="cannot sample values of Mission"):
        space.sample()


def test_a_space_that_this_gymnasium_lacks_says_so(monkeypatch):
    sent = SERVER.dumps(spaces.OneOf([spaces.Discrete(2)]))
    monkeypatch.delattr(spaces, "OneOf")
    with pytest.raises(shmvec.ShmvecError, match=r"a OneOf space .* upgrade Gymnasium on this side"):
        TRAINER.loads(sent)


def test_a_trainer_gets_look_alikes_of_classes_that_it_lacks(monkeypatch):
    values = [envs.Weather.WET, envs.Contact("foot", 1), envs.Tuning(1.0, (2,))]
    sent = SERVER.dumps([*values, faults.report(envs.Jammed(3), range(1), "step", SERVER)])
    requests = [TRAINER.dumps(value) for value in values]
    monkeypatch.delitem(sys.modules, envs.__name__)
    weather, contact, tuning, reports = TRAINER.loads(sent)
    assert (weather, contact.body, tuning) == (2, "foot", types.SimpleNamespace(gain=1.0, taps=(2,)))
    error = faults.raised(reports, TRAINER)
    assert (type(error), str(error)) == (shmvec.ShmvecError, "env 0, during step: Jammed: axle 3 is jammed")
    for request in requests:
        with pytest.raises(TypeError, match="import it on both sides"):
            SERVER.loads(request)
    assert envs.__name__ not in sys.modules


def test_what_cannot_cross_is_marked_one_way_and_refused_the_other():
    masked = np.ma.masked_array([1, 2], [0, 1])
    for value in envs.Handle(), len, lambda: 0, masked:
        assert isinstance(to_trainer(value), Foreign)
        with pytest.raises(TypeError, match="no code crosses"):
            TRAINER.dumps(value)
    assert_same(to_trainer(collections.Counter("aab")), {"a": 2, "b": 1})
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        TRAINER.dumps(loop)


@pytest.mark.parametrize("value", [1, 0.5, 2j, "a", b"a", bytearray(1), [1], (1,), {1}, frozenset([1])])
def test_a_subclass_of_a_built_in_type_reaches_the_trainer_as_that_type(value):
    assert_same(to_trainer(type("Own", (type(value),), {})(value)), value)


def test_spaces_that_are_made_on_the_fly_are_not_taken_for_each_other():
    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            return spaces.Discrete(key)

    sizes = range(1, 20)
    got = to_trainer([Lazy({size: None}) for size in sizes])
    assert got == [{size: spaces.Discrete(size)} for size in sizes]


def test_a_tag_of_a_later_release_says_to_upgrade():
    with pytest.raises(shmvec.ShmvecError, match=r"'quaternion'.* upgrade shmvec here"):
        TRAINER.loads(payload('["quaternion",1]'))


# How many values each message carries. These are the protocol: to change one, add a message.
MESSAGES = {
    "configure": 5, "add_ring": 2, "drop_ring": 1, "restore": 1, "set_relays": 0, "keep_options": 2,
    "apply": 3, "enable_rebuilds": 1, "apply_and_keep": 4, "get": 1, "has": 1, "is_wrapped": 1, "call": 3,
    "call_or_get": 3, "set_on_owner": 2, "set_on_owner_or_outermost": 2, "set_on_outermost": 2, "wrap": 1,
    "as_flat": 0, "as_embodied": 0, "embodied_specs": 0, "on_parallel_env": 2, "prefetch": 3, "trace": 2,
    "give_final_state": 0, "as_rollout_game": 0, "allow_vector_rewards": 1,
    "save": 1, "check_states": 2, "load": 2, "save_generators": 0, "load_generators": 2, "hand_over": 0,
    "take_over": 3, "beat": 1, "steps_in_turn": 0,
}  # fmt: skip


def test_each_message_crosses_by_name_and_carries_what_it_always_has():
    handlers = {message: messages.handler_of(message) for message in messages.HANDLERS}
    assert all(to_server(handler) is handler for handler in handlers.values())
    assert {
        message: len(inspect.signature(each).parameters) - 1 for message, each in handlers.items()
    } == MESSAGES


def test_whatever_converts_to_an_array_reaches_the_trainer_as_one():
    class LazyFrames:
        def __array__(self, dtype=None, copy=None):
            return np.ones((2, 3), np.uint8)

    assert_same(to_trainer(LazyFrames()), np.ones((2, 3), np.uint8))
    assert_same(to_trainer(np.arange(3).view(np.memmap)), np.arange(3))
    assert isinstance(to_trainer(np.ma.masked_equal([1, 2], 2)), Foreign)


def test_an_exception_that_builds_its_message_keeps_it():
    assert str(to_trainer(envs.Jammed(3))) == "axle 3 is jammed"
