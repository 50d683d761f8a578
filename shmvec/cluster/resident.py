"""An object that lives in another process, and the calls that reach it. This module needs no Ray.

Calls and replies are bytes in the engine's codec. So a class from the user's script comes back as
itself and an exception as its own type, whatever carries the bytes.
"""

from collections.abc import Callable
from typing import Any

from shmvec.pickling.codec import ParentCodec, WorkerCodec
from shmvec.workers import faults


def pack_call(function: Callable[..., Any], *args: Any) -> bytes:
    return ParentCodec().dumps((function, args))


def unpack_reply(reply: bytes) -> Any:
    """What the call returned. Raises what it raised."""
    codec = ParentCodec()
    result, reports = codec.loads(reply)
    if reports:
        raise faults.raised(reports, codec)
    return result


class Resident:
    """The far side. Its methods take what `pack_call` made, and return what `unpack_reply` reads."""

    def __init__(self, name: str, beat: Callable[[], None]) -> None:
        self._name, self._beat = name, beat
        self._target: Any = None

    def start(self, call: bytes) -> bytes:
        """Build the object as `function(beat, *args)`. It calls `beat()` to show that it makes progress."""
        return self._answer(call, lambda make, args: setattr(self, "_target", make(self._beat, *args)))

    def run(self, call: bytes, *shared: Any) -> bytes:
        """`function(the object, *shared, *args)`."""
        return self._answer(call, lambda function, args: function(self._target, *shared, *args))

    def _answer(self, call: bytes, invoke: Callable[[Any, Any], Any]) -> bytes:
        codec = WorkerCodec()
        try:
            return codec.dumps((invoke(*codec.loads(call)), None))
        except BaseException as error:
            reports = faults.report(error, range(1), "a call", codec)
            return codec.dumps((None, [report | {"where": self._name} for report in reports]))
