"""What it costs to save, load and copy HalfCheetahs, and how that grows with ten times the envs.

The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import pickle
import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS
from shmvec import Pool
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import Spread, figure
from shmvec.cli.arguments import whole_number

MOST_SAVE_SECONDS, MOST_MB, MOST_STEPS_PER_COPY = 0.5, 20, 100
MOST_GROWTH = 13  # For ten times the envs.
STEPS = 10


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def one_round(pool: Pool, rng: np.random.Generator) -> dict[str, float]:
    """Seconds for each operation, and the size of the state. The envs all differ when they are saved."""
    pool.reset(int(rng.integers(1 << 30)))
    actions = rng.uniform(-1, 1, (STEPS, pool.num_envs, *pool.action_space.shape))
    costs, states = {"step": seconds(lambda: [*map(pool.step, actions)]) / STEPS}, []
    costs["save"] = seconds(lambda: states.append(pool.state_dict()))
    costs["load"] = seconds(lambda: pool.load_state_dict(states[0]))
    costs["copy"] = seconds(lambda: pool.copy_env(0, np.arange(1, pool.num_envs)))
    return costs | {"MB": len(pickle.dumps(states[0])) / 1e6}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=whole_number(2), default=64, help="default: %(default)s")
    parser.add_argument("--rounds", type=whole_number(1), default=7, help="default: %(default)s")
    args = parser.parse_args(argv)
    make, rng = WORKLOADS["cheetah"].make, np.random.default_rng(0)
    with Pool([make] * args.envs) as few, Pool([make] * args.envs * 10) as many:
        _, *rounds = [(one_round(few, rng), one_round(many, rng)) for _ in range(args.rounds + 1)]
    measures = [
        ("seconds to save", [each["save"] for each, _ in rounds], MOST_SAVE_SECONDS),
        ("MB", [each["MB"] for each, _ in rounds], MOST_MB),
        ("seconds to load", [each["load"] for each, _ in rounds], None),
        ("seconds to copy one into the rest", [each["copy"] for each, _ in rounds], None),
        (
            "the same in steps of the pool",
            [each["copy"] / each["step"] for each, _ in rounds],
            MOST_STEPS_PER_COPY,
        ),
        *(
            (f"{key}, with ten times the envs", [more[key] / each[key] for each, more in rounds], MOST_GROWTH)
            for key in ("save", "load", "copy", "MB")
        ),
    ]
    rows = [
        [
            name,
            Spread.of(values),
            f"{figure(most)} {verdict(statistics.median(values) <= most)}" if most else "",
        ]
        for name, values, most in measures
    ]
    print(
        hardware(describe_machine()), markdown([f"{args.envs} envs", "measured", "limit"], rows), sep="\n\n"
    )
    return int(any(verdict(False) in row[2] for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
