"""An env's traceback, and the line of it that helps the env's author most."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

_OURS = f"{Path(__file__).parents[1]}/"
_PYTHONS = f"{Path(traceback.__file__).parent}/"


def trace_of(error: BaseException) -> str:
    """With the tracebacks of the processes that it has come through."""
    return "".join(traceback.format_exception(getattr(error, "original", None) or error))


def place_of(error: BaseException) -> str | None:
    """Such as `File "envs.py", line 7, in step`: the last frame in the user's code, or else in a library."""
    frames = re.finditer(r'File "([^<].*)", line \d+.*', trace_of(error))
    foreign = [frame for frame in frames if not frame[1].startswith(_OURS)]
    libraries = [frame for frame in foreign if "-packages/" in frame[1]]
    own = [frame for frame in foreign if frame not in libraries and not frame[1].startswith(_PYTHONS)]
    return next((each[-1][0] for each in (own, libraries) if each), None)
