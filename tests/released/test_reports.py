"""The JSON of the commands and benchmarks keeps every key of release 0.1.0, with its meaning."""

import json
from pathlib import Path

import pytest

from benchmarks import compare_view, result_file
from tests.released.reports import REPORTS, STEP_SECONDS

OLD = Path(__file__).with_name("files_0_1_0")
#: The same command gives these the same values, on any machine.
EXACT = {"format", "version", "env", "num_envs", "max_envs", "envs", "policy_latency", "steps", "restarts"}
EXACT |= {"state", "check", "severity", "errors", "warnings", "dropped_events", "group", "x", "native"}


def kind(value):
    return float if type(value) is int else type(value)


def lacking(old, new, where="", exact=False):
    """The places where `new` lacks a key of `old`, or has another type or exact value."""
    if kind(old) is not kind(new):
        return [f"{where} is {new!r}, not like {old!r}"]
    if isinstance(old, dict):
        if where.endswith(".versions"):  # It names whatever is installed.
            old = {key: old[key] for key in old.keys() & {"shmvec", "gymnasium", "numpy", "python"}}
        return [
            place
            for key in old
            for place in lacking(old[key], new.get(key, ...), f"{where}.{key}", is_exact(where, key))
        ]
    if isinstance(old, list):  # Each old item must have a match.
        matches = [
            min((lacking(item, other, where) for other in new), key=len, default=[where]) for item in old
        ]
        return [place for places in matches for place in places]
    return [f"{where} is {new!r}, not {old!r}"] if exact and old != new else []


def is_exact(where, key):
    if where.endswith((".checks", ".traceEvents")):
        return key not in ("ts", "dur")
    return key in EXACT and not where.endswith(".time_split")


def check_speed(spread, at_once):
    """In env steps a second: no more than `at_once` envs could sleep side by side."""
    assert 1 < spread["low"] <= spread["median"] <= spread["high"] <= 1.5 * at_once / STEP_SECONDS


def check_units(name, report):
    match name:
        case "bench":
            assert sum(report["time_split"].values()) == pytest.approx(1)
            assert report["contenders"]["shmvec"]["shmvec_ratio"]["median"] == 1
            row = report["contenders"]["sync"]
            check_speed(row["steps_per_second"], 1)
            assert 2 * STEP_SECONDS <= row["p50_seconds"] <= row["p99_seconds"] < 2
        case "tune":
            check_speed(report["best"]["final"], 2)
            assert report["best"]["steps_per_second"] == report["best"]["final"]["median"]
        case "status":
            (server,) = report["servers"]
            assert 2 * STEP_SECONDS <= server["workers"][0]["busy_seconds"] < server["uptime_seconds"] < 180
        case "trace":
            (step,) = (event for event in report["traceEvents"] if event["name"] == "step")
            assert 2 * STEP_SECONDS <= step["dur"] / 1e6 < 2
        case "targets":
            result = report["workloads"]["null"]
            ratio = result["steps_per_second"]["shmvec"] / result["steps_per_second"]["sync"]
            assert result["ratios"]["times SyncVectorEnv"]["median"] == pytest.approx(ratio)
        case "comparison":
            rows = report["cases"]["count-4"]["contenders"]
            ours, sync = rows["shmvec ShmVectorEnv"], rows["Gymnasium SyncVectorEnv"]
            ratio = ours["steps_per_second"]["median"] / sync["steps_per_second"]["median"]
            assert sync["shmvec_ratio"]["median"] == pytest.approx(ratio)


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_keeps_its_keys_and_units(name, tmp_path):
    old, new = json.loads((OLD / f"{name}.json").read_text()), REPORTS[name](tmp_path)
    assert lacking(old, new) == []
    check_units(name, old)
    check_units(name, new)


def test_an_old_comparison_is_shown_and_drawn(tmp_path):
    data = result_file.load(OLD / "comparison.json")
    assert "Gymnasium SyncVectorEnv" in compare_view.tables(data)
    assert [path.name for path in compare_view.draw_plots(data, tmp_path)] == ["count.png"]
