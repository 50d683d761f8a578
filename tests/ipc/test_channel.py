import contextlib
import os

import pytest

from shmvec.ipc.channel import Channel, ChannelClosed, Message
from shmvec.ipc.segment import Segment


@pytest.fixture
def ends():
    near, far = Channel.pair()
    with contextlib.closing(near), contextlib.closing(Channel.adopt(far)) as far:
        yield near, far


@pytest.mark.parametrize("size", [0, 1, 32 << 10, (32 << 10) + 1, 20 << 20])
def test_a_message_of_any_size_is_sent_without_a_reader_and_stays_until_taken(ends, size):
    near, far = ends
    payload = os.urandom(size)
    assert near.send(Message(-7, payload), block=False)
    assert far.peek()[:2] == far.peek()[:2] == far.receive()[:2] == (-7, payload)
    assert far.peek() is None


def test_a_segment_travels_by_descriptor(ends):
    near, far = ends
    segment = Segment.create(10, "a test")
    near.send(Message(1, bytes(1 << 20), [segment.descriptor]))
    (descriptor,) = far.receive().descriptors
    Segment(descriptor).memory[:2] = b"hi"
    assert segment.memory[:3] == b"hi\0"


def test_last_words_arrive_even_if_the_sender_left_mail_unread(ends):
    near, far = ends
    far.send(Message(1, b"unread"))
    near.send(Message(2, b"goodbye"))
    near.close()
    assert far.receive().payload == b"goodbye"
    for use in far.peek, lambda: far.send(Message(3, b"")):
        with pytest.raises(ChannelClosed):
            use()


def test_a_full_channel_refuses_whole_messages(ends):
    near, far = ends
    sent = 0
    while near.send(Message(sent, bytes(30_000)), block=False):
        sent += 1
    assert [far.receive().tag for _ in range(sent)] == list(range(sent))
    assert far.peek() is None
