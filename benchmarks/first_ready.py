"""First-ready stepping against its targets. The exit status is 1 if one is missed."""

from __future__ import annotations

import argparse
import contextlib

import numpy as np

import shmvec
from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS
from shmvec.bench.ceiling import ceilings
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import ROUNDS, interleave, repeat
from shmvec.cli.arguments import duration, whole_number

# The workload, the pool's arguments, the baseline and the target.
CASES = [
    ("straggler", {"num_workers": 8, "batch_size": 4}, "lockstep", 1.8),
    ("pong", {"batch_size": 8}, "free_ceiling", 0.90),
]


@contextlib.contextmanager
def stepping(fns, **arguments):
    """The contender for a pool: first-ready if it has a `batch_size`, else lockstep."""
    with shmvec.Pool(fns, autoreset_mode="NextStep", **arguments) as pool:
        size, rng = pool.batch_size, np.random.default_rng(0)

        def actions():
            return rng.integers(pool.action_space.n, size=size)

        if size == len(fns):
            pool.reset(seed=0)
            yield repeat(lambda: pool.step(actions()), size)
        else:
            pool.async_reset(seed=0)
            # Between turns every env finishes a step. Those results must not count.
            yield repeat(lambda: pool.send(actions(), pool.recv().env_ids), size, warmup=2 * len(fns) // size)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=whole_number(1), default=2 * ROUNDS - 1, help="default: %(default)s")
    parser.add_argument(
        "--slice", type=duration, default=0.4, metavar="S", help="seconds a turn (default: 0.4)"
    )
    args = parser.parse_args(argv)
    rows, missed = [], False
    for name, arguments, baseline, target in CASES:
        fns = WORKLOADS[name].fns
        with contextlib.ExitStack() as stack:
            if baseline == "lockstep":
                other = stack.enter_context(stepping(fns))
            else:
                other = stack.enter_context(ceilings(fns))[baseline]
            contenders = {"first-ready": stack.enter_context(stepping(fns, **arguments)), baseline: other}
            results = interleave(contenders, rounds=args.rounds, seconds=args.slice)
        ratio = results.ratio("first-ready", baseline)
        missed |= ratio.median < target
        rate = results.rate("first-ready")
        rows.append([name, arguments, rate, baseline, ratio, f"{target:g} {verdict(ratio.median >= target)}"])
    print(hardware(describe_machine()), end="\n\n")
    print(markdown(["workload", "pool", "steps/s", "baseline", "ratio", "target"], rows))
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
