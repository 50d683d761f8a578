"""The dict that `state_dict` returns.

It holds only dicts, lists, strings, numbers and bytes, which `torch.load` accepts with `weights_only`.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from shmvec._version import __version__
from shmvec.errors import UsageError

FORMAT, VERSION = "shmvec-state", 1


class State(NamedTuple):
    autoreset_mode: str
    libraries: dict[str, str]  #: The versions of those that the envs come from.
    envs: list[bytes]  #: What the blocks saved, for each env.
    seeds: list[int]  #: For each env, what the seeds of its restarts derive from.
    uses_generators: bool  #: Whether envs have drawn from their workers' global generators.
    #: For each worker, if all envs were saved: how many it holds, and its global generators. A worker in the
    #: caller's process has None, since the generators there are the caller's.
    worker_envs: list[int]
    generators: list[bytes | None]
    owner: bytes  #: A pickled dict of what the class that saved the envs keeps beside them.

    def as_dict(self) -> dict[str, Any]:
        fields = {"format": FORMAT, "version": VERSION, "shmvec": __version__, **self._asdict()}
        return fields | {"checksum": _checksum(fields)}

    @classmethod
    def from_dict(cls, state: Any) -> "State":
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            given = f"a dict of {list(state)[:8]}" if isinstance(state, Mapping) else type(state).__name__
            raise UsageError(f"the state must be the dict that state_dict returned, but is {given}")
        if isinstance(version := state.get("version"), int) and version > VERSION:
            raise UsageError(
                f"the state has version {version}, from shmvec {state.get('shmvec')}, but shmvec "
                f"{__version__} reads up to version {VERSION}; upgrade shmvec"
            )
        try:
            fields = {key: state[key] for key in ("format", "version", "shmvec", *cls._fields)}
            is_whole = state["checksum"] == _checksum(fields)
        except (KeyError, TypeError):
            is_whole = False
        if not is_whole:
            raise UsageError("the state is damaged or was edited: it does not match its checksum")
        return cls(*(fields[key] for key in cls._fields))


def _checksum(fields: Mapping[str, Any]) -> str:
    def digest(data: bytes) -> str:
        return hashlib.sha256(data).hexdigest()

    return digest(json.dumps(fields, default=digest, sort_keys=True).encode())
