"""shmvec against every peer that is installed: JSON, tables and plots.

Each case is merged into the result file as soon as it is measured, so the comparison can be run in pieces.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks import compare_view, result_file
from benchmarks.cases import DIFFERS, Case, all_cases
from benchmarks.entrants import LIBRARIES, Entrant, entrants
from benchmarks.install_peers import ROOT, python_of
from shmvec.bench.ceiling import ceilings
from shmvec.bench.host import Guest, Host, interleave_survivors
from shmvec.bench.lineup import LABELS, describe_machine, installed_versions, summary
from shmvec.bench.sizing import FORK_BYTES, other_load
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.report import progress
from shmvec.errors import ShmvecError
from shmvec.ipc import linux

REFERENCE = LABELS["shmvec"]
ENV_PACKAGES = ("gymnasium", "numpy", "mujoco", "ale-py", "opencv-python-headless", "torch")


@cache
def search_path(venv: str | None) -> list[str] | None:
    """The `sys.path` of `.venv-NAME`; None, for this environment's, if there is none for this Python."""
    if venv is None or not python_of(venv).exists():
        return None
    script = "import json, sys; print(json.dumps([sys.version, sys.path]))"
    version, path = json.loads(subprocess.check_output([python_of(venv), "-I", "-c", script]))
    return [str(ROOT), *path] if version == sys.version else None


def versions() -> dict[str, dict[str, str]]:
    """For each library that is installed, its version and those of the packages that it runs beside."""
    found = {
        package: installed_versions([package, *ENV_PACKAGES], search_path(venv))
        for package, venv in LIBRARIES.values()
    }
    return {package: beside for package, beside in found.items() if package in beside}


class Hosts(contextlib.ExitStack):
    """A host for each library, kept from case to case, since importing torch takes seconds."""

    def __init__(self, libraries: list[str]) -> None:
        super().__init__()
        installed = versions()
        self.missing = {name for name in libraries if LIBRARIES[name][0] not in installed}
        self.libraries = libraries
        self._hosts: dict[str, Host] = {}

    def open(self, entrant: Entrant, setting: dict) -> Guest:
        library = entrant.library
        if library not in self._hosts or not self._hosts[library].alive:
            self._hosts[library] = self.enter_context(Host(path=search_path(LIBRARIES[library][1])))
        return self._hosts[library].open(entrant.setup, **setting)


def absentees(field: dict[str, Entrant], case: Case, missing: set[str], memory: int) -> dict[str, str]:
    """Who cannot take part, and why. The pools of all settings are alive at once, in `memory` bytes."""
    absent = {}
    for name, entrant in field.items():
        needed = entrant.process_per_env * len(entrant.settings) * case.workload.num_envs * FORK_BYTES
        if entrant.library in missing:
            absent[name] = "missing"
        elif needed > memory:
            absent[name] = "skipped: too many processes"
        else:
            memory -= needed
    return absent


def describe(setting: dict) -> str:
    return ", ".join(f"{key}={value}" for key, value in setting.items()) or "defaults"


def best_setting(guests: dict[str, Guest], seconds: float) -> tuple[str, dict[str, float]]:
    """The fastest setting, and each one's speed in a short trial. The others are closed."""
    if len(guests) == 1:
        return next(iter(guests)), {}
    trial, _ = interleave_survivors(guests, [], rounds=3, seconds=seconds / 2)
    rates = {setting: trial.rate(setting).median for setting in trial.slices}
    best = max(guests, key=lambda setting: rates.get(setting, 0))
    for setting, guest in guests.items():
        if setting != best:
            guest.close()
    return best, rates


def measure_case(case: Case, hosts: Hosts, rounds: int, seconds: float) -> dict:
    field = {e.name: e for e in entrants(case, linux.usable_cores()) if e.library in hosts.libraries}
    absent = absentees(field, case, hosts.missing, linux.available_memory() // 2)
    load = other_load()
    with contextlib.ExitStack() as stack:
        bounds = stack.enter_context(ceilings(case.workload.fns))
        opened = {
            name: {describe(setting): hosts.open(entrant, setting) for setting in entrant.settings}
            for name, entrant in field.items()
            if name not in absent
        }
        guests = [guest for by_setting in opened.values() for guest in by_setting.values()]
        for guest in guests:
            guest.wait()  # No trial may run while others are starting.
        interleave_survivors(bounds, [], rounds=0, seconds=0)

        chosen = {name: best_setting(by_setting, seconds) for name, by_setting in opened.items()}
        entries = {name: opened[name][setting] for name, (setting, _) in chosen.items()}
        entries[LABELS["lockstep_ceiling"]] = bounds["lockstep_ceiling"]
        if case.group == "workloads":
            entries[LABELS["free_ceiling"]] = bounds["free_ceiling"]
        with progress(case.workload.name, rounds * len(entries)) as advance:
            results, failures = interleave_survivors(
                entries, [REFERENCE], rounds=rounds, seconds=seconds, on_slice=advance
            )
        for guest in reversed(guests):
            guest.close()

    measured = {name: summary(results, name, REFERENCE) for name in results.slices}
    for name in measured.keys() & field.keys():
        measured[name] |= {
            "setting": chosen[name][0],
            "tried": chosen[name][1],
            "first_ready": field[name].first_ready,
            "native": field[name].native,
        }
        if case.stack and field[name].native:
            measured[name]["differs"] = DIFFERS[case.workload.name]
    return {
        "group": case.group,
        "stack": case.stack,
        "x": case.x,
        "num_envs": case.workload.num_envs,
        "date": datetime.date.today().isoformat(),
        "rounds": rounds,
        "slice_seconds": seconds,
        "other_load": load,
        "contenders": measured,
        "absent": absent | {name: f"failed: {result_file.scrub(why)}" for name, why in failures.items()},
    }


def main(argv: list[str] | None = None) -> None:
    cases = all_cases(linux.usable_cores())
    names = list(dict.fromkeys(name for case in cases.values() for name in case.selectors))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"groups or cases (default: all): {', '.join(names)}")
    add(
        "--out", type=Path, default=Path("runs/compare"), help="folder for the results (default: %(default)s)"
    )
    add("--resume", action="store_true", help="measure only the cases that the result file lacks")
    add("--show", action="store_true", help="measure nothing; print and draw what the result file holds")
    add("--peers", nargs="+", choices=LIBRARIES, default=list(LIBRARIES), help="default: all")
    add("--rounds", type=whole_number(1), help="default: 11 for workloads, 5 in sweeps")
    add("--slice", type=duration, metavar="S", help="seconds a turn (default: 0.12; 0.08 in sweeps)")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in names]:
        parser.error(f"no group or case is named {unknown[0]!r}; see --help")

    file = args.out / "results.json"
    try:
        data = (
            result_file.load(file)
            if args.show
            else result_file.open_for(file, describe_machine(), versions())
        )
        with Hosts(["shmvec", *args.peers]) as hosts:
            for name, case in cases.items():
                wanted = not args.names or any(selector in args.names for selector in case.selectors)
                if wanted and not args.show and not (args.resume and name in data["cases"]):
                    rounds, seconds = (11, 0.12) if case.group == "workloads" else (5, 0.08)
                    seconds *= 2 if case.sleeps else 1  # A turn should see several stalls.
                    data["cases"][name] = measure_case(
                        case, hosts, args.rounds or rounds, args.slice or seconds
                    )
                    data["cases"] = {name: data["cases"][name] for name in cases if name in data["cases"]}
                    result_file.save(file, data)
    except (ShmvecError, OSError) as error:
        raise SystemExit(str(error)) from None
    print(compare_view.tables(data))
    for path in (file, *compare_view.draw_plots(data, args.out)):
        print(f"Result: {path}", file=sys.stderr)


if __name__ == "__main__":
    main()
