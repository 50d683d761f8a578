"""Where the fragments of a set are written."""

import contextlib
import os
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from shmvec.datasets.fragment import Fragment
from shmvec.workerset.settings import Spaces

if TYPE_CHECKING:
    from shmvec.datasets.writer import DatasetWriter


class Outputs:
    """A dataset for each policy: at `path` for a single one, else in folders of `path`."""

    def __init__(self) -> None:
        self._writers: dict[Hashable, DatasetWriter] = {}
        self.pending: list[Fragment] = []  #: Sampled, but not yet returned to the user.
        #: By policy id: its writer's count of writes before `pending`; None if they are not to be written.
        self._writes_before: dict[Hashable, int | None] = {}

    def open(self, path: str | os.PathLike[str], spaces: Spaces, several: bool, infos: bool) -> None:
        from shmvec.datasets.writer import DatasetWriter

        for policy_id, pair in spaces.items():
            folder = Path(path, f"{quote(str(policy_id), safe='')}-v0") if several else path
            self._writers[policy_id] = DatasetWriter(folder, *pair, infos=infos)

    @property
    def episodes_written(self) -> int:
        return sum(writer.episodes_written for writer in self._writers.values())

    def begin(self, *, written: bool) -> list[Fragment]:
        """The list for the next sample to go into. Only if it is `written` does it reach the datasets."""
        self._writes_before = {} if written else dict.fromkeys(self._writers)
        return self.pending

    def write(self) -> None:
        """Write the pending fragments, which stay pending."""
        for policy_id in self._writers:
            self._write(policy_id)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for policy_id, writer in self._writers.items():
                stack.callback(writer.close)
                stack.callback(self._write, policy_id)

    def _write(self, policy_id: Hashable) -> None:
        """Write a policy's pending fragments, unless an earlier call has."""
        writer = self._writers[policy_id]
        if self._writes_before.setdefault(policy_id, writer._writes) != writer._writes:
            return
        try:
            writer.write(fragment for fragment in self.pending if fragment.policy_id == policy_id)
        except (TypeError, ValueError) as error:
            self._writes_before[policy_id] = None  # It would refuse them again at every call.
            error.add_note("The next sample() returns these fragments, and does not write them.")
            raise
