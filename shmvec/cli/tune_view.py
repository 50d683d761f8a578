"""The result of `shmvec tune`, as a table and as code to paste."""

from __future__ import annotations

from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shmvec.bench.measure import figure
from shmvec.bench.search import CLOSE, Setting
from shmvec.bench.sizing import load_warnings

_ROWS = 10


def describe(data: dict[str, Any]) -> RenderableType:
    best, lockstep, cores = data["best"], data["best_lockstep"], data["machine"]["cores"]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "envs", "workers", "batch", "steps/s", "":
        table.add_column(heading, justify="right" if heading else "left")
    marks = {_setting(lockstep): "best in lockstep", _setting(best): "best"}
    for place, row in enumerate(data["tried"]):
        setting = _setting(row)
        if place < _ROWS or setting in marks or not setting.num_workers:
            mark = marks.get(setting, "" if setting.num_workers else "in-process")
            cells = *_cells(setting), figure(row["steps_per_second"]), mark
            table.add_row(*cells, style="bold" if setting in marks else None)

    notes = [f"Of settings within {1 - CLOSE:.0%} of the fastest, the simplest is chosen."]
    for row in data["failed"]:
        notes.append("{} envs, {} workers, batch {} failed: {}".format(*_cells(_setting(row)), row["error"]))
    if data["timed_horizon"] != data["horizon"]:
        notes.append(f"To fit the time, the rollouts had {data['timed_horizon']} steps.")
    if len(data["tried"]) == 1:
        notes.append("There was time for only one setting; raise --seconds to compare it with others.")
    if data["machine_is_busy"]:  # The best setting is then the one that competes best with those programs.
        notes += load_warnings(data["other_load_during"])
    elif not best["num_workers"]:
        notes.append("Staying in-process wins: workers would cost more than they save.")
    elif best["num_workers"] > cores:
        notes.append(f"More workers than the {cores} cores win, because the envs' waits then overlap.")
    # Code is never folded: a broken line would not paste.
    parts: list[RenderableType] = [*notes, "", Text(best["code"], no_wrap=True, overflow="ignore")]
    if lockstep != best:
        share = lockstep["steps_per_second"] / best["steps_per_second"]
        other = "That is for `send` and `recv`. As a Gymnasium vector env"
        if data["horizon"]:
            other = "With one call of the policy for all envs"
        parts += ["", f"{other}, at {share:.0%} of the speed:", ""]
        parts.append(Text(lockstep["code"].rpartition("\n")[2], no_wrap=True, overflow="ignore"))
    title = f"{data['env']}: {len(data['tried'])} settings in {data['seconds']:.0f} s, {cores} cores"
    return Group(title, table, *parts)


def _cells(setting: Setting) -> tuple[str, str, str]:
    batch = f"{setting.groups} groups" if setting.groups > 1 else str(setting.batch_size)
    return str(setting.num_envs), str(setting.num_workers), "in workers" if setting.in_workers else batch


def _setting(row: dict[str, Any]) -> Setting:
    return Setting(*(row[field] for field in Setting._fields))
