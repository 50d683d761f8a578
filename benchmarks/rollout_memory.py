"""The memory that collecting image rollouts needs, beyond the two that a training loop holds.

Counted are all shared segments at their full size, whichever process maps them, and the private memory
that the parent and the workers gain. The exit status is 1 if the target is missed.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS
from shmvec import RolloutCollector
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import Spread, figure
from shmvec.cli.arguments import whole_number

MOST_EXTRA = 0.10


def make_env() -> gym.Env:
    return gym.wrappers.TimeLimit(WORKLOADS["image"].make(), 100)  # So final observations count too.


def private_bytes(pid: int | str) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0])


def shared_bytes(pids: list[int | str]) -> int:
    sizes = {}
    for pid in pids:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, access, _, device, inode, *_ = line.split()
            if access == "rw-s":
                start, stop = (int(address, 16) for address in span.split("-"))
                sizes[device, inode] = stop - start
    return sum(sizes.values())


def measure(horizon: int, num_envs: int, groups: int, rollouts: int) -> tuple[int, list[int]]:
    """The bytes of two rollouts' observations, and the most in use during each rollout after the first."""
    own = private_bytes("self")
    with RolloutCollector([make_env] * num_envs, horizon, seed=0, groups=groups) as collector:
        own += sum(map(private_bytes, collector.worker_pids))
        pids, peaks = ["self", *collector.worker_pids], []

        def note_peak() -> None:
            peaks[-1] = max(peaks[-1], sum(map(private_bytes, pids)) + shared - own)

        def policy(obs):
            nonlocal shared
            shared = shared or shared_bytes(pids)  # Segments come and go only as a rollout begins.
            note_peak()
            return np.zeros(len(obs), np.int64)

        held = []
        for _ in range(rollouts):
            shared = 0
            peaks.append(0)
            held = [*held[-1:]]
            held.append(collector.collect(policy))
            shared = shared_bytes(pids)
            note_peak()
    return sum(rollout.obs.nbytes for rollout in held), peaks[1:]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default, least in (
        ("horizon", 128, 1),
        ("num-envs", 64, 1),
        ("groups", 1, 1),
        ("rollouts", 20, 2),
    ):
        parser.add_argument(
            f"--{name}", type=whole_number(least), default=default, help=f"default: {default}"
        )
    args = parser.parse_args(argv)
    two, peaks = measure(args.horizon, args.num_envs, args.groups, args.rollouts)
    extra = max(peaks) / two - 1
    rows = [
        ["MB of observations in two rollouts", figure(two / 1e6), ""],
        ["MB at each rollout's peak", Spread.of(peak / 1e6 for peak in peaks), ""],
        ["more at the highest peak", f"{extra:.1%}", f"{MOST_EXTRA:.0%} {verdict(extra <= MOST_EXTRA)}"],
    ]
    print(hardware(describe_machine()), markdown(["", "measured", "limit"], rows), sep="\n\n")
    return int(extra > MOST_EXTRA)


if __name__ == "__main__":
    raise SystemExit(main())
