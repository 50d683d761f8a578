"""Where the fragments of a set are written."""

import contextlib
import os
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from shmvec.collect.fragment import Fragment
from shmvec.collect.workers.settings import Spaces

if TYPE_CHECKING:
    from shmvec.collect.datasets.writer import DatasetWriter


class Outputs:
    """A dataset for each policy: at `path` for a single one, else in folders of `path`."""

    def __init__(self) -> None:
        self._writers: dict[Hashable, DatasetWriter] = {}

    def open(self, path: str | os.PathLike[str], spaces: Spaces, several: bool, infos: bool) -> None:
        from shmvec.collect.datasets.writer import DatasetWriter

        for policy_id, pair in spaces.items():
            folder = Path(path, f"{quote(str(policy_id), safe='')}-v0") if several else path
            self._writers[policy_id] = DatasetWriter(folder, *pair, infos=infos)

    @property
    def episodes_written(self) -> int:
        return sum(writer.episodes_written for writer in self._writers.values())

    def write(self, fragments: list[Fragment]) -> None:
        for policy_id, writer in self._writers.items():
            writer.write(fragment for fragment in fragments if fragment.policy_id == policy_id)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for writer in self._writers.values():
                stack.callback(writer.close)
