"""The checks of `shmvec check`: which experiments to run on an env, and what their outcomes mean."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from shmvec.bench.check_subject import Recording, Subject
from shmvec.bench.check_values import ERROR, WARNING, Finding
from shmvec.bench.host import Guest, Host, HostError
from shmvec.bench.measure import figure
from shmvec.pickling.codec import ParentCodec, WorkerCodec

CHECKS = "factory", "observations", "results", "fast path", "seeds", "shared state", "resets", "gymnasium"
OK, SKIPPED = "ok", "skipped"

# A reset is slow if it takes both this long and this many steps' time.
_SLOW_RESET_SECONDS, _SLOW_RESET_STEPS = 0.02, 20
# Traceback lines inside shmvec do not help the env's author.
_OWN_FRAME = f'File "{Path(__file__).parents[1]}/'


class Examination:
    """Runs each check that the ones before it leave meaningful."""

    def __init__(
        self,
        factory: Callable[[], Any],
        sent: Sequence[Any],
        *,
        seed: int,
        steps: int,
        seconds: float,
        timeout: float,
    ) -> None:
        """`sent` is what a pool would send to its workers. `steps` and `seconds` limit the recording, and
        `timeout` each stage."""
        self.findings: list[Finding] = []
        self.steps = 0
        self._factory, self._sent, self._timeout = factory, sent, timeout
        self._recording_args = seed, steps, min(seconds, timeout / 4)  # One replay takes twice as long.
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
                recording = subject.call("record", *self._recording_args)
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
        try:
            WorkerCodec().loads(ParentCodec().dumps(self._sent))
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
            host.group.set_timeout(self._timeout)  # The host's own start is not the env's fault.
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
