"""Mappings of a file that hold no descriptor, and that can become private in place."""

import ctypes
import mmap
import os
from typing import Self

from shmvec.ipc import linux
from shmvec.ipc.descriptors import Descriptor


class Mapping(mmap.mmap):
    """Never close one: closing succeeds under live arrays and leaves them dangling. The arrays own the
    mapping, and it goes with the last of them."""

    def __new__(cls, file: Descriptor, offset: int = 0, size: int = 0, *, private: bool = False) -> Self:
        """Map `size` bytes from `offset`, by default the whole file. Writes to a private one stay in it."""
        # `mmap` would keep a copy of the descriptor, so it only reserves the addresses, and frees them.
        self = super().__new__(cls, -1, size or os.fstat(file.fileno()).st_size, mmap.MAP_PRIVATE)
        self.remap(file, offset, private=private)
        return self

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self))

    def remap(self, file: Descriptor, offset: int = 0, *, private: bool) -> None:
        """Put the file's pages at these same addresses."""
        linux.map_at(self.address, len(self), file.fileno(), offset, private)
