"""The memory that collecting image rollouts needs.

It measures what is needed beyond the two rollouts that a training loop holds or, with `--frame-stack`, for
one rollout of 128 x 128 stacks of four Atari-sized frames.

Counted are all shared segments at their full size, whichever process maps them, and the private memory
that the parent and the workers gain. The exit status is 1 if the target is missed.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS, Synthetic
from shmvec import RolloutCollector
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import Spread, figure
from shmvec.cli.arguments import whole_number

MOST_EXTRA = 0.10
MOST_STACKED_MIB = 130
KEPT_STACKED = 4


def make_env() -> gym.Env:
    return gym.wrappers.TimeLimit(WORKLOADS["image"].make(), 100)  # So final observations count too.


def make_frames() -> gym.Env:
    """Single frames as `AtariPreprocessing` gives them. As in Atari, episodes end by termination."""
    return Synthetic((84, 84), np.uint8)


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


def two_rollouts(args: argparse.Namespace) -> tuple[list[list[object]], bool]:
    two, peaks = measure(args.horizon, args.num_envs or 64, args.groups, args.rollouts)
    extra = max(peaks) / two - 1
    rows = [
        ["MB of observations in two rollouts", figure(two / 1e6), ""],
        ["MB at each rollout's peak", Spread.of(peak / 1e6 for peak in peaks), ""],
        ["more at the highest peak", f"{extra:.1%}", f"{MOST_EXTRA:.0%} {verdict(extra <= MOST_EXTRA)}"],
    ]
    return rows, extra <= MOST_EXTRA


def stacked_rollout(args: argparse.Namespace) -> tuple[list[list[object]], bool]:
    """A rollout takes what the memory in use grows by when the caller keeps it."""
    fns, kept, own = [make_frames] * (args.num_envs or 128), [], private_bytes("self")
    with RolloutCollector(fns, args.horizon, seed=0, groups=args.groups, frame_stack=4) as collector:
        own += sum(map(private_bytes, collector.worker_pids))
        pids, used = ["self", *collector.worker_pids], []
        for _ in range(KEPT_STACKED):
            kept.append(collector.collect(lambda obs: np.zeros(len(obs), np.int64)))
            used.append((sum(map(private_bytes, pids)) + shared_bytes(pids) - own) / 2**20)
    each = (used[-1] - used[0]) / (KEPT_STACKED - 1)
    met = each <= MOST_STACKED_MIB
    rows = [
        ["MiB of frames in a rollout", figure(kept[0].obs.nbytes / 2**20), ""],
        ["MiB for each rollout that is kept", figure(each), f"{MOST_STACKED_MIB} {verdict(met)}"],
        ["MiB for the first, with the collector's own buffers", figure(used[0]), ""],
    ]
    return rows, met


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default, least in (
        ("horizon", 128, 1),
        ("groups", 1, 1),
        ("rollouts", 20, 2),
    ):
        parser.add_argument(
            f"--{name}", type=whole_number(least), default=default, help=f"default: {default}"
        )
    parser.add_argument("--num-envs", type=whole_number(1), help="default: 64, or 128 with --frame-stack")
    parser.add_argument("--frame-stack", action="store_true", help="measure the target for stacked frames")
    args = parser.parse_args(argv)
    rows, met = stacked_rollout(args) if args.frame_stack else two_rollouts(args)
    print(hardware(describe_machine()), markdown(["", "measured", "limit"], rows), sep="\n\n")
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
