"""ale-py's and EnvPool's vector envs under `shmvec.batched`, against the same envs stepped directly.

Each pair is first checked for identical results. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import functools

import numpy as np

import shmvec
from benchmarks.tables import hardware, markdown, verdict
from shmvec.bench.contenders import action_batches, stepping
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import Results, interleave
from shmvec.cli.arguments import whole_number

TARGET = 0.92
OWN, HOSTED = "own", "batched"


def ale(game: str, count: int):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, count)


def envpool(task: str, count: int):
    import envpool

    return envpool.make_gymnasium(task, num_envs=count, seed=0)


#: By name: `make`, the number of envs, and the seed to reset with.
CASES = {
    "ale-pong": (functools.partial(ale, "pong"), 16, 0),
    "envpool-pong": (functools.partial(envpool, "Pong-v5"), 16, None),
    "envpool-cheetah": (functools.partial(envpool, "HalfCheetah-v5"), 64, None),
    "envpool-cartpole": (functools.partial(envpool, "CartPole-v1"), 1024, None),
}


def require_identical(ours, own, seed: int | None, batches: list) -> None:
    np.testing.assert_array_equal(ours.reset(seed=seed)[0], own.reset(seed=seed)[0], strict=True)
    for actions in batches:
        for got, want in zip(ours.step(actions)[:4], own.step(actions)[:4], strict=True):
            np.testing.assert_array_equal(got, want)


def measure(case: str, args: argparse.Namespace) -> tuple[int, Results]:
    make, count, seed = CASES[case]
    count = args.envs or count
    with (
        shmvec.ShmVectorEnv(shmvec.batched(make, count), num_workers=args.workers) as ours,
        contextlib.closing(make(count)) as own,
    ):
        batches = action_batches(own.single_action_space, count)
        require_identical(ours, own, seed, batches)
        contenders = {OWN: stepping(own.step, batches, count), HOSTED: stepping(ours.step, batches, count)}
        return count, interleave(contenders, rounds=args.rounds, seconds=args.seconds)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=list(CASES), default=list(CASES), help="default: all")
    add("--envs", type=whole_number(1), help="default: from 16 to 1,024, by the cost of a step")
    add("--workers", type=whole_number(0), help="default: shmvec's choice, which is 1")
    add("--rounds", type=whole_number(1), default=11, help="default: %(default)s")
    add("--seconds", type=float, default=0.2, help="of each turn (default: %(default)s)")
    args = parser.parse_args(argv)

    rows = []
    for case in args.cases:
        count, results = measure(case, args)
        ratio = results.ratio(HOSTED, OWN)
        rows.append([case, count, results.rate(OWN), ratio, verdict(ratio.median >= TARGET)])
    print(hardware(describe_machine()) + "\n")
    print(markdown(["env", "envs", "own steps/s (quartiles)", "batched, of that", f"{TARGET} or more"], rows))
    return int(any(row[-1] != verdict(True) for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
