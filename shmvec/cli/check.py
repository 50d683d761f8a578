"""`shmvec check`: finds what in an env would give wrong results or slow a pool down."""

from __future__ import annotations

import argparse
import contextlib
import sys
from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shmvec.bench.check import CHECKS, DIFFERS, EXACT, OK, SKIPPED, UNSAVED, Examination
from shmvec.bench.check_values import ERROR, WARNING
from shmvec.bench.tracebacks import trace_of
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.loading import NamedEnvs, add_env_arguments, env_keys, returned_list, run_on_envs
from shmvec.cli.report import Report, progress

_STYLES = {OK: "green", SKIPPED: "dim", "note": "cyan", WARNING: "yellow", ERROR: "bold red"}
_RESTORE_STATUS = {EXACT: OK, SKIPPED: SKIPPED, UNSAVED: "note", DIFFERS: "note"}
_RESTORE_FIX = "Keep all state in attributes, or give the env its own state_dict and load_state_dict."

_EPILOG = """\
The exit status is 0 with no errors, 1 with errors, and 2 for bad usage. If the
env cannot be built with the keywords or wrappers that were given, one line
takes the place of the report.

These checks are skipped:
  seeds, shared state    if the env's spec says nondeterministic=True, or it is
                         an embodied env, which takes no seed
  shared state, restore  if seeds do not reproduce
  gymnasium              if the env is in another API, or batched
  all that remain        if the env cannot be built or played, crashes or hangs

Of a list, only the first env is checked in full. A check lists at most eight
errors and eight warnings about the env's values.

fast path: it allows each info 32 KiB, but a pool of over 64 envs has 2 MiB for
all of them, and at least 256 bytes for each.

gymnasium: its advice on infinite bounds and on normalising actions is left
out. Its checker expects a used env to repeat itself; where wrappers such as
NormalizeObservation do not, it runs on the env beneath them.

restore: the env is saved in mid-run and as its first episode ends. Each state
goes into a newly built env in another process, and up to 200 further steps are
compared.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add_env_arguments(parser)
    add = parser.add_argument
    add("--steps", type=whole_number(1), default=1000, metavar="N", help="to play (default: %(default)s)")
    add(
        "--seconds",
        type=duration,
        default=5.0,
        metavar="S",
        help="stop playing after this, or after a quarter of --timeout; the run is replayed three times "
        "(default: 5)",
    )
    add("--seed", type=whole_number(0), default=0, help="of the env and its actions (default: 0)")
    add(
        "--timeout",
        type=duration,
        default=120.0,
        metavar="S",
        help="how long one stage, such as building or replaying, may take (default: 120)",
    )
    add("--strict", action="store_true", help="exit with status 1 on warnings too")


def run(args: argparse.Namespace) -> Report:
    return run_on_envs(args, _check)


def _check(args: argparse.Namespace, envs: NamedEnvs) -> Report:
    # A pool sends its workers the factory itself, and the registration of any id that it names.
    sent = envs.call.found.value, envs.call.found.spec
    examination = Examination(
        envs.factories, sent, seed=args.seed, steps=args.steps, seconds=args.seconds, timeout=args.timeout
    )
    with contextlib.ExitStack() as stack:
        examination.run(lambda: stack.enter_context(progress(f"Checking {args.env}", None)))
    if examination.kind is None:
        error = examination.errors[0]
        # With keywords or wrappers, it is more likely the command line that is wrong than the env.
        if returned_list(error) or args.env_kwargs or args.env_wrapper:
            raise error
    for error in examination.errors if args.traceback else ():
        print(trace_of(error), file=sys.stderr)
    findings = sorted(examination.findings, key=lambda f: (f.severity != ERROR, CHECKS.index(f.check)))
    data = {
        "format": "shmvec-check",
        "version": 1,
        **env_keys(args),
        "kind": examination.kind,
        "action_mask": examination.action_mask,
        "steps": examination.steps,
        "checks": {check: examination.status(check) for check in CHECKS},
        "findings": [asdict(finding) for finding in findings],
        "errors": (errors := sum(finding.severity == ERROR for finding in findings)),
        "warnings": len(findings) - errors,
        "restore": examination.restore._asdict(),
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
    result, problem = data["restore"].values()
    lines = [Text(f"{problem}. Stepping is not affected.")] if problem else []
    if result == DIFFERS:
        lines.append(Text.assemble(("Fix: ", "bold"), _RESTORE_FIX))
    table.add_row(Text(status := _RESTORE_STATUS[result], _STYLES[status]), Text("restore"), Group(*lines))
    counts = (f"{data[f'{kind}s']} {kind}{'s' * (data[f'{kind}s'] != 1)}" for kind in (ERROR, WARNING))
    steps = f"{data['steps']:,} steps{' of legal actions' * data['action_mask']}"
    return Group(table, "", f"{data['env']}: {' and '.join(counts)} in {steps}")
