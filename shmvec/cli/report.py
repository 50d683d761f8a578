"""What a command shows: its result, for people and for programs, and its progress."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn


@dataclass(frozen=True)
class Report:
    """`data` is printed under `--json`, and `text` otherwise, with no markup read in its strings."""

    data: dict[str, Any]
    text: RenderableType
    status: int = 0


@contextlib.contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[..., None]]:
    """A bar on stderr, and the function that advances it: by one, or to the amount that it is given.

    The bar is drawn only when advanced: a drawing thread would take time from what is being measured.
    Off a terminal, the label is printed once.
    """
    console = Console(stderr=True)
    if not console.is_terminal:
        console.out(label, highlight=False)
        yield lambda to=None: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda to=None: bar.update(task, advance=1, completed=to, refresh=True)
