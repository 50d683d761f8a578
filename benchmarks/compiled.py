"""Compiled CartPole against Gymnasium's numpy vector env and EnvPool, then each built-in env by itself.

Each side gets the same number of envs, random actions drawn beforehand, and NextStep autoreset.
EnvPool comes from `python -m benchmarks.install_peers`. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib

import gymnasium as gym

import shmvec
from benchmarks import peers
from benchmarks.compare import search_path
from benchmarks.tables import hardware, markdown, verdict
from shmvec.bench.contenders import VectorContender
from shmvec.bench.host import Host
from shmvec.bench.lineup import describe_machine, installed_versions
from shmvec.bench.measure import ROUNDS, Spread, interleave
from shmvec.cli.arguments import duration, whole_number
from shmvec.compiled.classic import BUILT_IN
from shmvec.ipc import linux

NUMPY, ENVPOOL = "Gymnasium's numpy vector env", "EnvPool"
TARGETS = {NUMPY: 4, ENVPOOL: 40}
TARGET_ENVS = 4096


@contextlib.contextmanager
def compiled(env_id, num_envs, **options):
    with shmvec.make_vec(env_id, num_envs, vector_kwargs=options) as envs:
        yield VectorContender(envs)


@contextlib.contextmanager
def numpy_cartpole(num_envs):
    with contextlib.closing(gym.make_vec("CartPole-v1", num_envs, "vector_entry_point")) as envs:
        yield VectorContender(envs)


def envpool_settings(stack: contextlib.ExitStack, num_envs: int) -> dict:
    """EnvPool in lockstep with one thread and with one for each core; nothing if it is not installed."""
    path = search_path("peers")
    if not installed_versions(["envpool"], path):
        return {}
    host = stack.enter_context(Host(path=path))
    return {
        f"{ENVPOOL}, num_threads={threads}": host.open(
            peers.envpool, "CartPole-v1", num_envs=num_envs, batch_size=num_envs, num_threads=threads
        )
        for threads in sorted({1, linux.usable_cores()})
    }


def against_peers(num_envs: int, **timing) -> tuple[str, bool]:
    """The table, and whether no target was missed."""
    with contextlib.ExitStack() as stack:
        guests = {
            "shmvec": stack.enter_context(Host()).open(compiled, "shmvec/CartPole-v1", num_envs),
            NUMPY: stack.enter_context(Host()).open(numpy_cartpole, num_envs),
            **envpool_settings(stack, num_envs),
        }
        for guest in guests.values():
            guest.wait()
        results = interleave(guests, **timing)
    rows, met = [], True
    for name in guests:
        ratio, judgement = results.ratio("shmvec", name), ""
        if num_envs == TARGET_ENVS and (target := TARGETS.get(name.partition(",")[0])):
            judgement = f"{target} {verdict(ratio.median >= target)}"
            met &= ratio.median >= target
        rows.append([name, millions(results.rate(name)), "" if name == "shmvec" else ratio, judgement])
    if not any(name.startswith(ENVPOOL) for name in guests):
        rows.append([ENVPOOL, "not installed", "", "not measured"])
    return markdown([f"CartPole, N={num_envs}", "million steps/s", "shmvec's ratio", "target"], rows), met


def each_env(num_envs: int, **timing) -> str:
    with contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(compiled(name, num_envs)) for name in BUILT_IN}
        results = interleave(contenders, **timing)
        rows = [
            [name, millions(results.rate(name)), len(contender.envs.worker_pids)]
            for name, contender in contenders.items()
        ]
    return markdown([f"N={num_envs}", "million steps/s", "workers"], rows)


def millions(rate: Spread) -> Spread:
    return Spread(rate.median / 1e6, rate.low / 1e6, rate.high / 1e6)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--num-envs", type=whole_number(1), default=TARGET_ENVS, help="default, and the targets': 4096")
    add("--rounds", type=whole_number(1), default=ROUNDS, help="default: %(default)s")
    add("--slice", type=duration, default=0.1, metavar="S", help="seconds a turn (default: %(default)s)")
    args = parser.parse_args(argv)
    timing = {"rounds": args.rounds, "seconds": args.slice}
    table, met = against_peers(args.num_envs, **timing)
    print(hardware(describe_machine()), table, each_env(args.num_envs, **timing), sep="\n\n")
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
