"""Whether the recurrent and the multi-agent example learn, with their default settings, for each seed.

The scores come from plain envs, on seeds that training does not use. Each run takes one core, and no target
depends on time. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
import time

from benchmarks.tables import hardware, markdown, verdict
from examples import mappo, recurrent_ppo
from shmvec.bench.lineup import describe_machine
from shmvec.cli.arguments import whole_number

LEAST_SUCCESS = 0.95
#: Guessing succeeds one time in three. This is four standard errors more, over 300 episodes.
MOST_SUCCESS_WITHOUT_MEMORY = 0.44
#: Returns are negative. A fifth of random play's is about seven standard errors, over 100 episodes.
LEAST_GAIN_OVER_RANDOM = 0.2

#: What was measured, the target, and whether it is met.
Result = tuple[str, str, bool]


def recurrent(arguments: list[str]) -> Result:
    rate = recurrent_ppo.main(arguments)
    return f"{rate:.1%} success", f"at least {LEAST_SUCCESS:.0%}", rate >= LEAST_SUCCESS


def feed_forward(arguments: list[str]) -> Result:
    rate, most = recurrent_ppo.main([*arguments, "--feed-forward"]), MOST_SUCCESS_WITHOUT_MEMORY
    return f"{rate:.1%} success", f"at most {most:.0%}", rate <= most


def multi_agent(arguments: list[str]) -> Result:
    trained, random = mappo.main(arguments)
    gain, least = (trained - random) / abs(random), LEAST_GAIN_OVER_RANDOM
    measured = f"return {trained:.1f} against {random:.1f} at random: {gain:.0%} better"
    return measured, f"{least:.0%} better", gain >= least


CHECKS = {"recurrent": recurrent, "feed-forward": feed_forward, "mappo": multi_agent}


def run(name: str, seed: int, settings: list[str]) -> tuple[list[str], bool]:
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        arguments = [f"--seed={seed}", f"--out={folder}", "--num-workers=0", *settings]
        measured, target, met = CHECKS[name](arguments)
    seconds = f"{time.process_time() - start:.0f}"
    return [f"{name}, seed {seed}", measured, seconds, f"{target} {verdict(met)}"], met


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(CHECKS)}")
    parser.add_argument("--seeds", nargs="+", type=whole_number(0), default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--steps", type=whole_number(1), help="of training (default: the example's)")
    parser.add_argument("--eval-episodes", type=whole_number(1), help="default: the example's")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.checks if name not in CHECKS]:
        parser.error(f"no check is named {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    given = {"--steps": args.steps, "--eval-episodes": args.eval_episodes}
    settings = [f"{flag}={value}" for flag, value in given.items() if value]
    results = [run(name, seed, settings) for name in args.checks or CHECKS for seed in args.seeds]
    table = markdown(["", "measured", "CPU-seconds", "target"], [row for row, _ in results])
    print(hardware(describe_machine()), table, sep="\n\n")
    return int(not all(met for _, met in results))


if __name__ == "__main__":
    raise SystemExit(main())
