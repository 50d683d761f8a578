"""The Atari emulator, ALE.

Its `cloneState` leaves out things that later frames depend on: the action that a sticky step repeats, the
screens, the masks that sprites are drawn with, and the place in a frame that is half drawn. No method reads
or sets them, so they are copied from and to the emulator's memory. `_Hidden` first checks that the memory is
laid out as expected, as it is from ALE 0.8 to 0.12, and otherwise the env is refused.
"""

import ctypes
import os
import pickle
import re
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from shmvec.errors import UsageError

_FRAME_BYTES = 160 * 300
_PALETTE_BYTES = 512 << 10  # Near its start, `StellaEnvironment` has tables of this size.
_REWARD_LIMITS = struct.pack("ii", -(2**31), 2**31 - 1)
#: The games, by checksum, that ALE itself saves wrongly.
_INEXACT = {
    "df62a658496ac98a3aa4a6ee5719c251": "ALE saves Miniature Golf's counts of holes and hits as booleans",
    "6d842c96d5a01967be9680080dd5be54": "ALE rounds the clock in Pitfall II's cartridge",
}


class _Saved(NamedTuple):
    settings: dict[str, Any]
    build: int
    state: bytes
    regions: list[bytes]
    pointers: list[int]


class Emulator:
    @staticmethod
    def save(ale: Any) -> _Saved:
        if ale.getBool("sound_obs"):
            raise TypeError("ALE cannot restore its sound, which `sound_obs` observes")
        hidden, state = _Hidden(ale), pickle.dumps(ale.cloneState(include_rng=True))
        settings = _settings(ale, state)
        if fault := _INEXACT.get(settings["game's checksum"]):
            raise TypeError(fault)
        regions = [zlib.compress(ctypes.string_at(*region), 1) for region in hidden.regions]
        pointers = [ctypes.c_size_t.from_address(at).value - origin for at, origin in hidden.pointers]
        return _Saved(settings, hidden.build, state, regions, pointers)

    @staticmethod
    def prepare(live: Any, saved: _Saved) -> tuple[Any, Callable[[], None]]:
        if live is None:
            raise UsageError("the state is of an Atari emulator, and this env has none in that place")
        try:
            is_same_build = _Hidden(live).build == saved.build
        except TypeError:
            is_same_build = False
        if not is_same_build:
            raise UsageError("the state is of another build of ALE; load it with the one that saved it")
        for name, own in _settings(live, pickle.dumps(live.cloneState())).items():
            if (other := saved.settings[name]) != own:
                raise UsageError(f"the state is of an Atari env whose {name} is {other}, not {own}")
        state, regions = pickle.loads(saved.state), [*map(zlib.decompress, saved.regions)]

        def restore() -> None:
            live.restoreState(state)
            hidden = _Hidden(live)  # Anew, since a reset with a seed replaces these objects.
            for (at, size), contents in zip(hidden.regions, regions, strict=True):
                ctypes.memmove(at, contents, size)
            for (at, origin), offset in zip(hidden.pointers, saved.pointers, strict=True):
                ctypes.c_size_t.from_address(at).value = origin + offset

        return live, restore


def _settings(ale: Any, state: bytes) -> dict[str, Any]:
    """Those that only take effect when a game is loaded. A state begins with the game's checksum."""
    return {
        "game's checksum": re.findall(rb"[0-9a-f]{32}", state[:512])[0].decode(),
        "repeat_action_probability": ale.getFloat("repeat_action_probability"),
        **{name: ale.getInt(name) for name in ("frame_skip", "max_num_frames_per_episode")},
        **{name: ale.getBool(name) for name in ("color_averaging", "truncate_on_loss_of_life")},
    }


class _Hidden:
    """Where the rest of an emulator's state is. A TypeError if the memory is not as expected."""

    def __init__(self, ale: Any) -> None:
        self.regions: list[tuple[int, int]] = []  #: The address and size of plain bytes.
        self.pointers: list[tuple[int, int]] = []  #: The address of a pointer, and of what it is relative to.
        self.build = 0  #: Tells builds of ALE apart, whose tables are at other offsets.
        try:
            # A read from this file fails where following a wrong pointer would end the process.
            with open("/proc/self/mem", "rb", buffering=0) as self._memory:
                system, environment = self._find_objects(ale)
                self._add_environment(ale, environment)
                self._add_video_chip(self._member(self._member(system, b"Console"), b"TIA"))
        except (OSError, ValueError, LookupError, struct.error) as error:
            raise TypeError("shmvec does not know where this build of ALE keeps its state") from error

    def _find_objects(self, ale: Any) -> tuple[int, int]:
        """nanobind keeps the `ALEInterface` inside the Python object, and pybind11 points to it."""
        body = id(ale) + object.__basicsize__
        for interface in body + 8, *self._words(body, 1):
            system, _, game, environment = self._words(interface, 4)
            if environment and self._words(environment, 2) == (system, game):  # None until a game is loaded.
                return system, environment
        raise LookupError

    def _add_environment(self, ale: Any, environment: int) -> None:
        start = environment + _PALETTE_BYTES
        fields, (height, width) = self._read(start, 1024), ale.getScreenDims()
        screen = fields.index(struct.pack("ii", height, width)) + 8
        first, last, _, ram = struct.unpack_from("PPP128s", fields, screen)
        actions = fields.index(_REWARD_LIMITS, screen + 24 + 128) + 8
        a, b = struct.unpack_from("ii", fields, actions)
        if not (last - first == height * width and ram == ale.getRAM().tobytes() and 0 <= a < 41 and b == 18):
            raise LookupError
        self.regions += [(first, last - first), (start + screen + 24, 128), (start + actions, 8)]
        if "paddle_strength" in ale.act.__doc__:
            self.regions.append((start + actions + 8, 8))

    def _add_video_chip(self, chip: int) -> None:
        words = self._words(chip, 104)
        vtable, (current, previous, cursor), masks = words[0], words[5:8], words[93:99]
        if not (
            0 <= cursor - current <= _FRAME_BYTES
            and len(self._read(previous, _FRAME_BYTES)) == _FRAME_BYTES
            and all(abs(mask - vtable) < 8 << 20 for mask in masks)  # They point into the library's tables.
            and self._read(chip + 820, 6) == b"\1" * 6
        ):
            raise LookupError
        is_partial, is_greyed = (chip + 33, 1), (chip + 826, 1)
        self.regions += [(current, _FRAME_BYTES), (previous, _FRAME_BYTES), is_partial, is_greyed]
        self.pointers += [(chip + 8 * 7, current), *((chip + 8 * word, vtable) for word in range(93, 99))]
        self.build = vtable - self._type_name(chip)

    def _member(self, owner: int, cls: bytes) -> int:
        """The object of this C++ class that one of the first words of `owner` points to."""
        name = b"N3ale6stella%d%sE" % (len(cls), cls)
        for each in self._words(owner, 8):
            if self._read(self._type_name(each), len(name)) == name:
                return each
        raise LookupError

    def _type_name(self, address: int) -> int:
        """The address of the name of an object's class, by way of its vtable and `type_info`."""
        for offset in 0, -8, 8:
            (address,) = self._words(address + offset, 1)
        return address

    def _words(self, address: int, count: int) -> tuple[int, ...]:
        """Zeros where there is no memory."""
        return struct.unpack(f"{count}P", self._read(address, 8 * count).ljust(8 * count, b"\0"))

    def _read(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._memory.fileno(), size, address)
        except (OSError, OverflowError):
            return b""
