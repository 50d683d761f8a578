"""`shmvec check`: finds what in an env would give wrong results or slow a pool down."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import Any

import gymnasium as gym
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shmvec.bench.check import CHECKS, OK, SKIPPED, Examination
from shmvec.bench.check_values import ERROR, WARNING
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.loading import ENV_HELP, load_factory, resolve
from shmvec.cli.report import Report, progress

_STYLES = {OK: "green", SKIPPED: "dim", WARNING: "yellow", ERROR: "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help=ENV_HELP)
    add("--steps", type=whole_number(1), default=1000, metavar="N", help="to play (default: %(default)s)")
    add("--seconds", type=duration, default=5.0, metavar="S", help="stop playing after this (default: 5)")
    add("--seed", type=whole_number(0), default=0, help="of the env and its actions (default: 0)")
    add("--timeout", type=duration, default=120.0, metavar="S", help="until the env is hung (default: 120)")
    add("--strict", action="store_true", help="exit with status 1 on warnings too")


def run(args: argparse.Namespace) -> Report:
    factory = load_factory(args.env)
    # A pool sends its workers the factory itself, and the registration of any id that it names.
    sent = resolve(args.env), gym.registry.get(args.env.rpartition(":")[2])
    examination = Examination(
        factory, sent, seed=args.seed, steps=args.steps, seconds=args.seconds, timeout=args.timeout
    )
    with progress(f"Checking {args.env}", None):
        examination.run()
    findings = sorted(examination.findings, key=lambda f: (f.severity != ERROR, CHECKS.index(f.check)))
    data = {
        "format": "shmvec-check",
        "version": 1,
        "env": args.env,
        "steps": examination.steps,
        "checks": {check: examination.status(check) for check in CHECKS},
        "findings": [asdict(finding) for finding in findings],
        "errors": (errors := sum(finding.severity == ERROR for finding in findings)),
        "warnings": len(findings) - errors,
    }
    return Report(data, describe(data), status=int(bool(findings if args.strict else errors)))


def describe(data: dict[str, Any]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for check, status in data["checks"].items():
        lines = []
        for finding in data["findings"]:
            if finding["check"] == check:
                lines += [Text(finding["problem"]), Text.assemble(("Fix: ", "bold"), finding["fix"])]
        table.add_row(Text(status, _STYLES[status]), Text(check), Group(*lines))
    counts = (f"{data[f'{kind}s']} {kind}{'s' * (data[f'{kind}s'] != 1)}" for kind in (ERROR, WARNING))
    return Group(table, "", f"{data['env']}: {' and '.join(counts)} in {data['steps']:,} steps")
