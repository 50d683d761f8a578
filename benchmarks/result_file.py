"""The JSON file that the pieces of a comparison merge into. benchmarks/README.md gives its format."""

from __future__ import annotations

import json
import re
from pathlib import Path

from shmvec.errors import ShmvecError

FORMAT, VERSION = "shmvec-comparison", 1


def load(path: Path) -> dict:
    try:
        data = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ShmvecError(f"{path} does not exist; measure first, or name another --out") from None
    except ValueError as error:
        raise ShmvecError(f"{path} is not JSON ({error}); move it, or name another --out") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ShmvecError(f"{path} is not a comparison's result; move it, or name another --out")
    if data.get("version") != VERSION:
        raise ShmvecError(
            f"{path} has format version {data.get('version')!r}, and this code reads {VERSION}; "
            "use the shmvec that wrote it, or name another --out"
        )
    if damaged := [key for key in ("machine", "versions", "cases") if not isinstance(data.get(key), dict)]:
        raise ShmvecError(f"{path} is damaged: it has no {damaged[0]!r}; move it, or name another --out")
    return data


def open_for(path: Path, machine: dict, versions: dict) -> dict:
    """The results so far, or empty ones. Figures from other hardware or versions are never mixed in."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        return {"format": FORMAT, "version": VERSION, "machine": machine, "versions": versions, "cases": {}}
    data = load(path)
    for then, now in (data["machine"], machine), (data["versions"], versions):
        for key in sorted(then.keys() & now.keys()):
            if then[key] != now[key]:
                raise ShmvecError(
                    f"{path} was measured with {key} {then[key]}, not {now[key]}; name another --out"
                )
    data["versions"] |= versions
    return data


def save(path: Path, data: dict) -> None:
    """An interrupted save leaves the earlier results."""
    scratch = path.with_suffix(".tmp")
    scratch.write_text(json.dumps(data, indent=1) + "\n")
    scratch.replace(path)


def scrub(message: str) -> str:
    """An error message with only the last part of each absolute path, since results get published."""
    return re.sub(r"(?<![\w.])/(?:[^/\s'\"]+/)+", "", message)
