"""The result of `shmvec bench`, as a table and as a plot."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from shmvec.bench.lineup import LABELS
from shmvec.bench.measure import figure
from shmvec.bench.sizing import load_warnings

OURS, THEIRS, CEILING = "#d1495b", "#4a7c9b", "#c4c4c4"


def describe(data: dict[str, Any]) -> RenderableType:
    measured = data["contenders"]
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in "steps/s", "ratio", "quartiles", "p50", "p99", "cores":
        table.add_column(heading, justify="right", no_wrap=True)
    for name, row in measured.items():
        ratio = {key: figure(value) for key, value in row["shmvec_ratio"].items()}
        table.add_row(
            LABELS[name],
            figure(row["steps_per_second"]["median"]),
            *(("", "") if name == "shmvec" else (ratio["median"], f"{ratio['low']}-{ratio['high']}")),
            latency(row["p50_seconds"]),
            latency(row["p99_seconds"]),
            f"{row['cores_used']:.1f}",
            style="bold" if name.startswith("shmvec") else None,
        )
    split = data["time_split"]
    notes = [
        "ratio: ShmVectorEnv's speed over that row's. p50, p99: one step of all envs.",
        f"shmvec's time: {split['env']:.0%} env, {split['transport']:.0%} transport, "
        f"{split['waiting']:.0%} waiting for the slowest worker.",
        *(f"{LABELS[name]} {why}" for name, why in data["absent"].items()),
        *load_warnings(data["other_load"]),
    ]
    if data["in_process_is_faster"]:
        times = 1 / measured["sync"]["shmvec_ratio"]["median"]
        notes.append(
            f"Staying in-process is faster here: SyncVectorEnv runs {times:.2f} times as fast. "
            "Workers pay off with more envs, or with costlier ones."
        )
    return Group(_title(data), table, *notes)


def latency(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("us", 1e6) if seconds < 0.9995e-3 else ("ms", 1e3) if seconds < 0.9995 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def plot(data: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rates = {LABELS[name]: row["steps_per_second"] for name, row in data["contenders"].items()}
    canvas = Figure(figsize=(8, 1.3 + 0.35 * len(rates)), layout="constrained")
    axes = canvas.subplots()
    draw_bars(axes, rates)
    axes.set_title(_title(data), parse_math=False)
    canvas.savefig(path, dpi=150)


def draw_bars(axes: Any, rates: Mapping[str, Mapping[str, float]]) -> None:
    """A bar for each label's median steps per second, with whiskers at its quartiles."""
    for place, (label, rate) in enumerate(rates.items()):
        colour = OURS if label.startswith("shmvec") else CEILING if "ceiling" in label else THEIRS
        whiskers = [[rate["median"] - rate["low"]], [rate["high"] - rate["median"]]]
        bar = {"color": colour, "alpha": 0.5 if "C++" in label else 1}
        axes.barh(place, rate["median"], xerr=whiskers, error_kw={"linewidth": 0.8}, **bar)
        axes.text(rate["high"], place, f" {figure(rate['median'])}", va="center", fontsize="small")
    axes.set_yticks(range(len(rates)), list(rates))
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.locator_params(axis="x", nbins=4)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("env steps per second")
    axes.spines[["top", "right"]].set_visible(False)


def _title(data: dict[str, Any]) -> str:
    return (
        f"{data['env']}: {data['num_envs']} envs, {data['workers']} workers, {data['machine']['cores']} cores"
    )
