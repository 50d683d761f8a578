"""The full comparison as tables and plots."""

from __future__ import annotations

import statistics
import textwrap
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
SECTIONS = ("stacks", "workloads", *SWEEPS)
# The README's plot shows the stacks or, if none was measured, four bare workloads. These are their titles.
STACK_TITLES = {
    "pendulum-stack": "Pendulum",
    "cheetah-stack": "HalfCheetah",
    "hopper-stack": "Hopper",
    "breakout-stack": "Breakout",
    "pong84": "Pong",
}
BARE_TITLES = {
    "cartpole": "CartPole",
    "cheetah": "HalfCheetah",
    "pong": "Atari Pong",
    "image": "Bare images",
}
_NOT_MEASURED = {"median": 0, "low": 0, "high": 0}


def tables(data: dict) -> str:
    parts = [hardware(data["machine"])]
    for section in SECTIONS:
        if cases := _cases(data, section):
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
        f"- {name}: a C++ env runs {text}"
        for name, case in data["cases"].items()
        for text in _differences(case)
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
    """One for each section that has been measured, and a short one for the README."""
    canvases = {}
    for section in SECTIONS:
        if cases := _cases(data, section):
            canvases[section] = _sweep(cases, SWEEPS[section]) if section in SWEEPS else _by_peer(cases)
    bare = {name: data["cases"][name] for name in BARE_TITLES if name in data["cases"]}
    if cases := _cases(data, "stacks") or bare:
        canvases["headline"] = _headline(cases)
    for name, canvas in canvases.items():
        canvas.supxlabel(hardware(data["machine"]), fontsize="small", color="grey")
        canvas.savefig(folder / f"{name}.png", dpi=150 if name == "headline" else 110)
    return [folder / f"{name}.png" for name in canvases]


def _headline(cases: dict):
    """All that step in lockstep, fastest first. C++ envs come last, if their rows say what differs."""
    from matplotlib.figure import Figure

    def shown(figures: dict) -> bool:
        lockstep = "setting" in figures and not figures["first_ready"]
        return lockstep and (not figures["native"] or "differs" in figures)

    def place(row: str) -> tuple[bool, float]:
        shares = [
            panel[row]["median"] / max(rate["median"] for rate in panel.values())
            for panel in panels
            if row in panel
        ]
        return "C++" in row, -statistics.geometric_mean(shares)

    panels = [
        {row: figures["steps_per_second"] for row, figures in case["contenders"].items() if shown(figures)}
        for case in cases.values()
    ]
    rows = sorted(dict.fromkeys(row for panel in panels for row in panel), key=place)
    canvas = Figure(figsize=(3 + 1.9 * len(panels), 1.7 + 0.27 * len(rows)), layout="constrained")
    envs = (
        "under the usual training wrappers"
        if cases.keys() <= STACK_TITLES.keys()
        else "on the same Python envs"
    )
    canvas.suptitle(f"Env steps per second in lockstep, {envs}", weight="bold", wrap=True)
    every_axes = canvas.subplots(1, len(panels), squeeze=False)[0]
    for axes, panel, (name, case) in zip(every_axes, panels, cases.items(), strict=True):
        draw_bars(axes, {row: panel.get(row, _NOT_MEASURED) for row in rows})
        for row, label in zip(rows, axes.texts, strict=True):
            if row not in panel:
                label.set(text=f" {_cell(case, row)}", color="grey")
        title = (STACK_TITLES | BARE_TITLES)[name]
        axes.set_title(f"{title}, {case['num_envs']} envs", loc="left", fontsize="medium")
        note = "\n".join(textwrap.fill(f"C++: {text}", 27) for text in _differences(case))
        axes.set_xlabel(note, loc="left", fontsize="small", color="grey")
        axes.margins(x=0.55)
        axes.set_xticks([])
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
        axes.set_xlabel("\n".join([axes.get_xlabel(), *(f"C++: {text}" for text in _differences(case))]))
        axes.xaxis.label.set_fontsize("small")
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


def _cases(data: dict, section: str) -> dict:
    """A section is a group, except that the stacks are shown apart from the other workloads."""
    return {
        name: case
        for name, case in data["cases"].items()
        if section == ("stacks" if case.get("stack") else case["group"])
    }


def _differences(case: dict) -> list[str]:
    return list(dict.fromkeys(row["differs"] for row in case["contenders"].values() if "differs" in row))


def _rows(cases: dict) -> list[str]:
    names = dict.fromkeys(row for case in cases.values() for row in (*case["contenders"], *case["absent"]))
    return sorted(names, key=lambda row: (not row.startswith("shmvec"), "ceiling" in row, "C++" in row, row))


def _cell(case: dict, row: str) -> str:
    if row not in case["contenders"]:
        return case["absent"].get(row, "-").partition(":")[0]
    rate = case["contenders"][row]["steps_per_second"]
    return f"{figure(rate['median'])} ±{(rate['high'] - rate['low']) / 2 / rate['median']:.0%}"
