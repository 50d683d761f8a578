"""The result of `shmvec bench`, as a table and as a plot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from shmvec.bench.kinds import EMBODIED, PETTINGZOO, class_name
from shmvec.bench.lineup import LABELS
from shmvec.bench.measure import figure
from shmvec.bench.sizing import load_warnings

OURS, THEIRS, CEILING = "#d1495b", "#4a7c9b", "#c4c4c4"


def describe(data: dict[str, Any]) -> RenderableType:
    measured, labels = data["contenders"], _labels(data)
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in "steps/s", "ratio", "quartiles", "p50", "p99", "cores":
        table.add_column(heading, justify="right", no_wrap=True)
    for name, row in measured.items():
        ratio = {key: figure(value) for key, value in row["shmvec_ratio"].items()}
        table.add_row(
            labels[name],
            figure(row["steps_per_second"]["median"]),
            *(("", "") if name == "shmvec" else (ratio["median"], f"{ratio['low']}-{ratio['high']}")),
            latency(row["p50_seconds"]),
            latency(row["p99_seconds"]),
            f"{row['cores_used']:.1f}",
            style="bold" if name.startswith("shmvec") else None,
        )
    notes = [
        f"ratio: {class_name(data['kind'])}'s speed over that row's. p50, p99: one step of all envs.",
        *(f"{labels[name]} {why}" for name, why in data["absent"].items()),
    ]
    if data["kind"] in (PETTINGZOO, EMBODIED):
        notes.append("The other rows step each env through the adapter that shmvec's workers use.")
    if data["action_mask"]:
        notes.append("Actions follow the env's mask, by the same small wrapper in every row.")
    if data["accelerated"]:
        notes.append(f"Accelerated: {', '.join(data['accelerated'])}. Other libraries run the env as it is.")
    # On a busy machine, the time that other programs take would be put down to the transport or the envs.
    notes += load_warnings(data["other_load_during"]) if data["machine_is_busy"] else _verdicts(data)
    return Group(_title(data), table, *notes, *(_profile(data["profile"]) if "profile" in data else ()))


def _labels(data: dict[str, Any]) -> dict[str, str]:
    return LABELS | {"shmvec": f"shmvec {class_name(data['kind'])}"}


def _verdicts(data: dict[str, Any]) -> Iterator[str]:
    split = data["time_split"]
    ratios = {name: row["shmvec_ratio"]["median"] for name, row in data["contenders"].items()}
    yield (
        f"shmvec's time: {split['env']:.0%} env, {split['transport']:.0%} transport, "
        f"{split['waiting']:.0%} waiting for the slowest worker."
    )
    ceiling = ratios.get("lockstep_ceiling")
    if gain := ratios.get("shmvec_plain"):
        yield f"Acceleration gives {gain:.2f} times the speed."
        if ceiling:
            yield f"Without it, shmvec has {ceiling / gain:.2f} of the speed of the lockstep ceiling."
    if ceiling and ceiling > 1.05 and not data["accelerated"]:
        yield "Envs that step together, or wait, can pass the ceilings, which step one at a time on a core."
    if data["in_process_is_faster"] and data["workers"]:
        yield (
            f"Staying in-process is faster here: SyncVectorEnv runs {1 / ratios['sync']:.2f} times as fast. "
            "Workers pay off with more envs, or with costlier ones."
        )
        if data["accelerated"]:
            yield "num_workers=0 stays in-process and keeps the acceleration."


def _profile(profile: dict[str, Any] | None) -> Iterator[RenderableType]:
    yield ""
    if profile is None:
        yield "There is no profile: a pool steps these envs together, and not through layers."
        return
    layers, episode = profile["layers"], profile["episode_steps"]
    resets: dict[str, Any] = {"name": "resets", "accelerated": False}
    if episode:
        resets |= {"calls": 1 / episode, "seconds": profile["reset_seconds"] / episode}
        resets["plain_seconds"] = profile["plain_reset_seconds"] / episode
    rows = [*layers, resets] if episode else layers
    total, plain_total = (sum(row[key] for row in rows) for key in ("seconds", "plain_seconds"))

    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in "calls", "plain", "in shmvec", "share", "":
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        cells = f"{row['calls']:.3g}", _microseconds(row["plain_seconds"]), _microseconds(row["seconds"])
        table.add_row(
            row["name"], *cells, f"{row['seconds'] / total:.0%}", "accelerated" * row["accelerated"]
        )
    table.add_row("total", "", _microseconds(plain_total), _microseconds(total), style="bold")
    yield "One step of one env, from the outside in; each layer without those beneath it"
    yield table
    if any(not layer["calls"] for layer in layers):
        yield "A layer with 0 calls has its work done by one above it."
    how_often = f"once in {figure(episode)} steps" if episode else "and no episode ended"
    yield f"A reset takes {latency(profile['reset_seconds'])}, {how_often}."
    if profile["next"] is None:
        yield "Nearly all of the time is in accelerated layers, or the simulator and functions they call."
    elif profile["next"] == "resets":
        yield (
            f"Work next on resets: {resets['seconds'] / total:.0%} of the time. Move loading into __init__, "
            "or let other envs go on meanwhile, with Pool(batch_size=...)."
        )
    else:
        layer = layers[profile["next"]]
        yield f"Work next on {layer['name']}: {layer['seconds'] / total:.0%} of the time, not accelerated."


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us"


def latency(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("us", 1e6) if seconds < 0.9995e-3 else ("ms", 1e3) if seconds < 0.9995 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def plot(data: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rates = {_labels(data)[name]: row["steps_per_second"] for name, row in data["contenders"].items()}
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
