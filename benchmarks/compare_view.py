"""The full comparison as tables and plots."""

from __future__ import annotations

import math
from pathlib import Path

from benchmarks.tables import hardware, markdown
from shmvec.bench.measure import figure
from shmvec.bench.sizing import load_warnings
from shmvec.cli.bench_view import OURS, draw_bars

SWEEPS = {
    "cost": "cost of one env step, in seconds",
    "size": "bytes in one observation",
    "count": "number of CartPole envs",
}
# The workloads of the README's plot, each with its title.
HEADLINE = {
    "cartpole": "CartPole",
    "cheetah": "HalfCheetah",
    "pong": "Atari Pong",
    "image": "Bare images",
}


def tables(data: dict) -> str:
    parts = [hardware(data["machine"])]
    for group in ("workloads", *SWEEPS):
        if cases := _cases(data, group):
            headings = ["env steps/s", *(f"{name} (N={case['num_envs']})" for name, case in cases.items())]
            rows = [[row, *(_cell(case, row) for case in cases.values())] for row in _rows(cases)]
            parts.append(markdown(headings, rows))
    notes = [
        f"- {name}: {row} {why}"
        for name, case in data["cases"].items()
        for row, why in case["absent"].items()
        if why.startswith("failed")
    ]
    notes += [
        f"- {name}: {row} is {figure(times)} times as fast as {ours}"
        for name, case in data["cases"].items()
        for row, ours, times in losses(case)
    ]
    notes += [
        f"- {name}: {text}"
        for name, case in data["cases"].items()
        for text in load_warnings(case["other_load"])
    ]
    parts.append("Each cell is the median, and half the distance between the quartiles.")
    return "\n\n".join([*parts, "\n".join(notes)]).strip()


def losses(case: dict) -> list[tuple[str, str, float]]:
    """Each peer that beats shmvec: lockstep against lockstep, and first-ready against shmvec's best."""
    rows = case["contenders"]
    relative = {name: 1 / row["shmvec_ratio"]["median"] for name, row in rows.items() if "setting" in row}
    ours = [name for name in relative if name.startswith("shmvec")]
    found = []
    for name in relative:
        rivals = [our for our in ours if rows[name]["first_ready"] or not rows[our]["first_ready"]]
        rival = max(rivals, key=relative.get)
        if name not in ours and relative[name] > relative[rival]:
            found.append((name, rival, relative[name] / relative[rival]))
    return found


def draw_plots(data: dict, folder: Path) -> list[Path]:
    """One for each group that has been measured, and a short one for the README."""
    canvases = {}
    for group in ("workloads", *SWEEPS):
        if cases := _cases(data, group):
            canvases[group] = _by_peer(cases) if group == "workloads" else _sweep(cases, SWEEPS[group])
    if cases := {name: data["cases"][name] for name in HEADLINE if name in data["cases"]}:
        canvases["headline"] = _headline(cases)
    for name, canvas in canvases.items():
        canvas.supxlabel(hardware(data["machine"]), fontsize="small", color="grey")
        canvas.savefig(folder / f"{name}.png", dpi=150 if name == "headline" else 110)
    return [folder / f"{name}.png" for name in canvases]


def _headline(cases: dict):
    """Like with like: all that step the same Python env in lockstep, fastest first over all panels."""
    from matplotlib.figure import Figure

    def like_for_like(figures: dict) -> bool:
        return "setting" in figures and not figures["first_ready"] and not figures["native"]

    panels = [
        {
            row: figures["steps_per_second"]
            for row, figures in case["contenders"].items()
            if like_for_like(figures)
        }
        for case in cases.values()
    ]
    rows = [row for row in panels[0] if all(row in panel for panel in panels)]
    rows.sort(key=lambda row: -math.prod(panel[row]["median"] for panel in panels))
    canvas = Figure(figsize=(2 + 2.2 * len(panels), 1.3 + 0.27 * len(rows)), layout="constrained")
    canvas.suptitle("Env steps per second, with every library stepping the same Python envs", weight="bold")
    every_axes = canvas.subplots(1, len(panels), squeeze=False)[0]
    for axes, panel, (name, case) in zip(every_axes, panels, cases.items(), strict=True):
        draw_bars(axes, {row: panel[row] for row in rows})
        axes.set_title(f"{HEADLINE[name]}, {case['num_envs']} envs", loc="left", fontsize="medium")
        axes.margins(x=0.45)
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)
        axes.tick_params(left=False, labelleft=axes is every_axes[0])
    return canvas


def _by_peer(cases: dict):
    from matplotlib.figure import Figure

    columns = min(len(cases), 2)
    lines = -(-len(cases) // columns)
    canvas = Figure(figsize=(6.5 * columns, 3.9 * lines), layout="constrained")
    for place, (name, case) in enumerate(cases.items(), 1):
        rates = {row: figures["steps_per_second"] for row, figures in case["contenders"].items()}
        # A ceiling that moves no data can lie so far above that it would flatten every other bar.
        limit = 2 * max(rate["median"] for row, rate in rates.items() if "ceiling" not in row)
        rates = {row: rate for row, rate in rates.items() if rate["median"] <= limit}
        axes = canvas.add_subplot(lines, columns, place, title=f"{name}, {case['num_envs']} envs")
        draw_bars(axes, dict(sorted(rates.items(), key=lambda item: -item[1]["median"])))
    return canvas


def _sweep(cases: dict, x_label: str):
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(9, 5), layout="constrained")
    axes = canvas.add_subplot(xscale="log", yscale="log", xlabel=x_label, ylabel="env steps per second")
    colours = "blue", "orange", "green", "purple", "brown", "pink", "olive", "cyan"  # Red and grey are taken.
    axes.set_prop_cycle(color=[f"tab:{colour}" for colour in colours])
    for row in _rows(cases):
        points = [
            (case["x"], case["contenders"][row]["steps_per_second"])
            for case in cases.values()
            if row in case["contenders"]
        ]
        style = {"marker": "o", "markersize": 3, "linewidth": 1.2}
        if row.startswith("shmvec"):
            style |= {"color": OURS, "linewidth": 3, "markersize": 5, "zorder": 3}
        elif "ceiling" in row:
            style = {"color": "grey", "linestyle": "--"}
        xs = [x for x, _ in points]
        low, median, high = ([rate[key] for _, rate in points] for key in ("low", "median", "high"))
        (line,) = axes.plot(xs, median, label=row if points else f"{row} (not measured)", **style)
        axes.fill_between(xs, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.grid(alpha=0.25)
    canvas.legend(loc="outside right upper", frameon=False, fontsize="small")
    return canvas


def _cases(data: dict, group: str) -> dict:
    return {name: case for name, case in data["cases"].items() if case["group"] == group}


def _rows(cases: dict) -> list[str]:
    names = dict.fromkeys(row for case in cases.values() for row in (*case["contenders"], *case["absent"]))
    return sorted(names, key=lambda row: (not row.startswith("shmvec"), "ceiling" in row, "C++" in row, row))


def _cell(case: dict, row: str) -> str:
    if row not in case["contenders"]:
        return case["absent"].get(row, "-").partition(":")[0]
    rate = case["contenders"][row]["steps_per_second"]
    return f"{figure(rate['median'])} ±{(rate['high'] - rate['low']) / 2 / rate['median']:.0%}"
