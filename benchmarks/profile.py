"""Where a lockstep step's time goes, and what each remedy that is not the default would gain."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
from functools import partial
from time import perf_counter_ns

import shmvec
from benchmarks.tables import hardware, markdown
from benchmarks.workloads import WORKLOADS
from shmvec.bench.contenders import VectorContender, action_batches
from shmvec.bench.host import Host
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import figure, interleave
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.report import progress
from shmvec.ipc import spinner
from shmvec.workers.protocol import BUSY_NS, DONE_AT, ISSUED_AT

PARTS = (
    "The caller checks and writes the actions",
    "Posting, until the worker starts",
    "The worker steps its envs and stores the results",
    "Until the caller has read the results",
)
REMEDIES = {
    "caller_steps=True": {"caller_steps": True},
    'start_method="fork"': {"start_method": "fork"},
    "pin_workers=True": {"pin_workers": True},
    "num_workers=1": {"num_workers": 1},
    "Spinning for 1.5 ms": {"spin_ns": 1_500_000},
}


class Profiled(VectorContender):
    def parts(self, seconds: float) -> list[tuple[int, ...]]:
        """Nanoseconds for each step and part, by the time stamps of the worker that ends last."""
        envs, steps = self.envs, []
        workers = [link.words for link in envs._stepper.group.links]
        batches = itertools.cycle(action_batches(envs.single_action_space, envs.num_envs))
        deadline = perf_counter_ns() + seconds * 1e9
        while not steps or perf_counter_ns() < deadline:
            actions, before = next(batches), [words[BUSY_NS] for words in workers]
            called = perf_counter_ns()
            envs.step(actions)
            returned = perf_counter_ns()
            finished, busy, issued = max(
                (words[DONE_AT], words[BUSY_NS] - earlier, words[ISSUED_AT])
                for words, earlier in zip(workers, before, strict=True)
            )
            steps.append((issued - called, finished - busy - issued, busy, returned - finished))
        return steps


def spin_for(_session, nanoseconds: int) -> None:
    spinner.SPIN_NS = nanoseconds


@contextlib.contextmanager
def profiled(fns, spin_ns: int = spinner.SPIN_NS, **options):
    with shmvec.ShmVectorEnv(fns, **options) as envs:
        spin_for(None, spin_ns)
        envs._stepper.broadcast(spin_for, spin_ns)
        yield Profiled(envs)


def measure(fns, rounds: int, seconds: float, advance) -> tuple[list[float], list[float]]:
    """Mean microseconds for each part, the percentage outside the worker, and each remedy's factor."""
    with contextlib.ExitStack() as stack:
        contenders = {
            name: stack.enter_context(Host()).open(profiled, fns, **options)
            for name, options in ({"default": {}} | REMEDIES).items()
        }
        steps, parts = [], partial(contenders["default"].call, "parts", seconds)

        def between_turns():
            advance()
            if next(turns) % len(contenders) == 0:
                steps.extend(parts())

        turns = itertools.count()
        results = interleave(contenders, rounds=rounds, seconds=seconds, on_slice=between_turns)
    times = [statistics.fmean(part) / 1e3 for part in zip(*steps, strict=True)]
    outside = 100 * (1 - times[2] / sum(times))
    return [*times, outside], [results.ratio(name, "default").median for name in REMEDIES]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, usual = parser.add_argument, [name for name in WORKLOADS if name != "straggler"]
    add("workloads", nargs="*", metavar="WORKLOAD", default=usual, help=f"default: {', '.join(usual)}")
    add("--rounds", type=whole_number(1), default=41, help="default: %(default)s")
    add("--slice", type=duration, default=0.05, metavar="S", help="seconds a turn (default: %(default)s)")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is named {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    with progress("profile", len(args.workloads) * args.rounds * (len(REMEDIES) + 1)) as advance:
        columns = [measure(WORKLOADS[name].fns, args.rounds, args.slice, advance) for name in args.workloads]
    print(hardware(describe_machine()))
    tables = {"microseconds": (*PARTS, "Percent outside the worker"), "times the default": REMEDIES}
    for (title, labels), table in zip(tables.items(), zip(*columns, strict=True), strict=True):
        rows = [[label, *map(figure, row)] for label, *row in zip(labels, *table, strict=True)]
        print("\n" + markdown([title, *args.workloads], rows))


if __name__ == "__main__":
    main()
