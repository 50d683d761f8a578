"""`shmvec check`: finds what in an env would give wrong results or slow a pool down."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gymnasium as gym
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shmvec.bench.check_subject import Recording, Subject
from shmvec.bench.check_values import ERROR, WARNING, Finding
from shmvec.bench.host import Guest, Host, HostError
from shmvec.bench.measure import figure
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.loading import ENV_HELP, load_factory, resolve
from shmvec.cli.report import Report, progress
from shmvec.pickling.codec import ParentCodec, WorkerCodec

CHECKS = "factory", "observations", "results", "fast path", "seeds", "shared state", "resets", "gymnasium"
OK, SKIPPED = "ok", "skipped"

# A reset is slow if it takes both this long and this many steps' time.
_SLOW_RESET_SECONDS, _SLOW_RESET_STEPS = 0.02, 20
# Traceback lines inside shmvec do not help the env's author.
_OWN_FRAME = f'File "{Path(__file__).parents[1]}/'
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
    examination = Examination(load_factory(args.env), args)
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


class Examination:
    """Runs each check that the ones before it leave meaningful."""

    def __init__(self, factory: Callable[[], Any], args: argparse.Namespace) -> None:
        self.findings: list[Finding] = []
        self.steps = 0
        self._factory, self._args = factory, args
        self._done: set[str] = set()

    def status(self, check: str) -> str:
        severities = {finding.severity for finding in self.findings if finding.check == check}
        worst = next((severity for severity in (ERROR, WARNING) if severity in severities), None)
        return worst or (OK if check in self._done else SKIPPED)

    def run(self) -> None:
        self._pickle()
        with self._subject() as subject:
            traits = recording = None
            with self._attempt("factory", "building the env"):
                traits = subject.call("build")
            if traits is None:
                return
            with self._attempt("results", "playing random actions"):
                seconds = min(self._args.seconds, self._args.timeout / 4)  # One replay takes twice as long.
                recording = subject.call("record", self._args.seed, self._args.steps, seconds)
            if recording is None:
                return
            self.findings += recording.findings
            self.steps = sum(move.action is not None for move in recording.moves)
            self._done |= {"observations", "fast path"}
            if not traits["nondeterministic"] and self._seeds(subject, recording):
                self._shared_state(subject, recording)
            if subject.host.alive:
                self._resets(subject, recording)
            if subject.host.alive and not traits["adapted"]:
                with self._attempt("gymnasium", "running Gymnasium's checker"):
                    self.findings += subject.call("gymnasium_findings")
            if subject.host.alive:
                with self._attempt("results", "closing the env"):
                    subject.call("close")

    def _pickle(self) -> None:
        """A pool sends its workers the factory itself, and the registration of any id that it names."""
        try:
            WorkerCodec().loads(ParentCodec().dumps(resolve(self._args.env)))
            ParentCodec().dumps(gym.registry.get(self._args.env.rpartition(":")[2]))
        except Exception as error:
            problem = f"the factory cannot be pickled ({error}), so only forked workers can use it"
            fix = "Create that object inside the factory. A fork can deadlock once torch or OpenGL has run."
            self.findings.append(Finding("factory", WARNING, problem, fix))

    def _seeds(self, subject: Guest, recording: Recording) -> bool:
        """Whether the recording reproduces in another process, which is what a worker is."""
        reproduces = False
        with self._attempt("seeds", "replaying the same seed"), self._subject() as other:
            other.call("build")
            if when := other.call("replay", recording):
                problem = f"the same seed and actions gave other results in another process, first {when}"
                fix = (
                    "Call super().reset(seed=seed), and draw only from self.np_random. Depend on no clock, "
                    "and on no order of a set."
                )
                self.findings.append(Finding("seeds", ERROR, problem + _generators(recording), fix))
                return False
            if when := subject.call("replay", recording):
                problem = f"seeding a used env again gave other results, first {when}"
                fix = "Set all of the env's state in reset, unless it is meant to last, as a curriculum is."
                self.findings.append(Finding("seeds", WARNING, problem, fix))
            reproduces = True
        return reproduces

    def _shared_state(self, subject: Guest, recording: Recording) -> None:
        fix = (
            "Keep state, buffers and random numbers in the instance, not in the class or a module. If a "
            "library allows only one env in a process, pass num_workers equal to the number of envs."
        )
        with self._attempt("shared state", "running two envs in one process", fix):
            if when := subject.call("replay_in_company", recording):
                problem = f"an env gave other results with a second one in its process, {when}"
                self.findings.append(Finding("shared state", ERROR, problem + _generators(recording), fix))

    def _resets(self, subject: Guest, recording: Recording) -> None:
        with self._attempt("resets", "timing resets"):
            seconds = subject.call("reset_seconds")
            if seconds > max(_SLOW_RESET_SECONDS, _SLOW_RESET_STEPS * recording.step_seconds):
                reset, step = figure(1e3 * seconds), figure(1e3 * recording.step_seconds)
                problem = f"a reset takes {reset} ms and a step {step} ms; in lockstep, all envs wait for it"
                fix = "Move loading into __init__, or take envs as they are ready, with Pool(batch_size=...)."
                self.findings.append(Finding("resets", WARNING, problem, fix))

    @contextlib.contextmanager
    def _subject(self) -> Iterator[Guest]:
        with Host(timeout=None, quiet=False) as host:
            subject = host.open(Subject, self._factory)
            subject.wait()
            host.group.set_timeout(self._args.timeout)  # The host's own start is not the env's fault.
            yield subject

    @contextlib.contextmanager
    def _attempt(self, check: str, doing: str, fix: str | None = None) -> Iterator[None]:
        """Turns an exception, a crash or a hang of the env into an error of this check."""
        self._done.add(check)
        try:
            yield
        except HostError as error:
            trace = "".join(getattr(error, "__notes__", ()))
            frames = [line.strip() for line in trace.splitlines() if line.startswith('  File "')]
            place = [frame for frame in frames[-1:] if not frame.startswith(_OWN_FRAME)]
            problem = "\n".join([f"{doing} failed: {error}", *place])
            fix = (
                fix or "Correct this in the env; a pool fails likewise. If it is only slow, raise --timeout."
            )
            self.findings.append(Finding(check, ERROR, problem, fix))


def _generators(recording: Recording) -> str:
    names = " and ".join(f"`{name}`" for name in recording.generators)
    return f"; it uses the global generator of {names}" if names else ""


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
