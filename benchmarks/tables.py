"""Tables that read well in a terminal and paste into the docs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def markdown(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (headings, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def hardware(machine: dict) -> str:
    return "{cpu}, {cores} cores, {memory_gib} GiB, {system}, Python {python}".format(**machine)
