"""The checks of `shmvec check`: which experiments to run on an env, and what their outcomes mean."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from shmvec.bench.check_subject import Recording, Subject
from shmvec.bench.check_values import ERROR, WARNING, Finding
from shmvec.bench.host import Guest, Host, HostError
from shmvec.bench.kinds import EnvFn
from shmvec.bench.measure import figure
from shmvec.bench.tracebacks import place_of
from shmvec.pickling.codec import ParentCodec, WorkerCodec

CHECKS = "factory", "observations", "results", "fast path", "seeds", "shared state", "resets", "gymnasium"
OK, SKIPPED = "ok", "skipped"

# A reset is slow if it takes both this long and this many steps' time.
_SLOW_RESET_SECONDS, _SLOW_RESET_STEPS = 0.02, 20

EXACT, UNSAVED, DIFFERS = "exact", "cannot be saved", "differs"


class Restore(NamedTuple):
    """Whether a saved env goes on exactly. A pool works either way, so this is no finding."""

    result: str = SKIPPED
    problem: str | None = None


class Examination:
    """Runs each check that the ones before it leave meaningful."""

    def __init__(
        self,
        factories: Sequence[EnvFn],
        sent: Sequence[Any],
        *,
        seed: int,
        steps: int,
        seconds: float,
        timeout: float,
    ) -> None:
        """Only the first of `factories` is checked in full. `sent` is what a pool would send to its workers.
        `steps` and `seconds` limit the recording, and `timeout` each stage."""
        self.findings: list[Finding] = []
        self.errors: list[HostError] = []  #: Those behind the findings.
        self.restore = Restore()
        self.kind: str | None = None  #: None until the env has been built.
        self.steps, self.action_mask = 0, False
        self._factories, self._sent, self._timeout = factories, sent, timeout
        self._recording_args = seed, steps, min(seconds, timeout / 4)  # One replay takes twice as long.
        self._done: set[str] = set()

    def status(self, check: str) -> str:
        severities = {finding.severity for finding in self.findings if finding.check == check}
        worst = next((severity for severity in (ERROR, WARNING) if severity in severities), None)
        return worst or (OK if check in self._done else SKIPPED)

    def run(self, on_built: Callable[[], object] = lambda: None) -> None:
        self._pickle()
        with self._subject() as subject:
            traits = recording = None
            with self._attempt("factory", "building the env"):
                traits = subject.call("build")
            if traits is None:
                return
            self.kind = traits["kind"]
            on_built()
            with self._attempt("results", "playing random actions"):
                recording = subject.call("record", *self._recording_args)
            if recording is None:
                return
            self.findings += recording.findings
            self.steps = sum(move.action is not None for move in recording.moves)
            self.action_mask = recording.action_mask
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
            for index, factory in enumerate(self._factories[1:], 1):
                if subject.host.alive:
                    with self._attempt("factory", f"trying env {index} of the list"):
                        subject.call("compare", factory, index)
            # If seeds do not reproduce, the env's state does not decide what follows.
            if subject.host.alive and self.status("seeds") != ERROR:
                self.restore = self._restore(subject, recording)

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
                fix = (
                    "Set all of the env's state in reset, unless it is meant to last, as a curriculum or a "
                    "normaliser's statistics are."
                )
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

    def _restore(self, subject: Guest, recording: Recording) -> Restore:
        """As when a run resumes, the state goes to a newly built env in another process."""
        try:
            saved = subject.call("save", recording)
            subject.call("close")
        except HostError as error:
            saved = str(error)
        if isinstance(saved, str):
            return Restore(UNSAVED, saved)
        try:
            with self._subject() as other:
                for each in saved:
                    if when := other.call("restore", each):
                        return Restore(DIFFERS, f"after a restore the env gave other results, first {when}")
        except HostError as error:
            return Restore(DIFFERS, f"restoring the env, or going on after that, failed: {error}")
        return Restore(EXACT)

    @contextlib.contextmanager
    def _subject(self) -> Iterator[Guest]:
        with Host(timeout=None, quiet=False) as host:
            subject = host.open(Subject, self._factories[0])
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
            self.errors.append(error)
            problem = "\n".join(filter(None, [f"{doing} failed: {error}", place_of(error)]))
            fix = (
                fix or "Correct this in the env; a pool fails likewise. If it is only slow, raise --timeout."
            )
            self.findings.append(Finding(check, ERROR, problem, fix))


def _generators(recording: Recording) -> str:
    names = " and ".join(f"`{name}`" for name in recording.generators)
    return f"; it uses the global generator of {names}" if names else ""
