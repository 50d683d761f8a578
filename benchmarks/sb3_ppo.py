"""Stable-Baselines3's PPO with large batches, end to end, on ShmVecEnv and on SB3's own VecEnvs.

A turn is one rollout and its update. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS
from shmvec import ShmVecEnv
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import Contender, Results, interleave, repeat
from shmvec.cli.arguments import whole_number

VEC_ENVS = {
    # By its default start method each worker would load a torch of its own, at about 200 MB.
    "SubprocVecEnv": lambda fns: SubprocVecEnv(fns, start_method="fork"),
    "DummyVecEnv": DummyVecEnv,
    "ShmVecEnv": ShmVecEnv,
}
#: How many times as fast ShmVecEnv should be, where that is more than 1.
TARGETS = {("cheetah", "DummyVecEnv"): 1.2}
MINIBATCHES = EPOCHS = 4


def training(envs, horizon: int) -> Contender:
    steps = horizon * envs.num_envs
    options = {"n_steps": horizon, "batch_size": steps // MINIBATCHES, "n_epochs": EPOCHS}
    model = PPO("MlpPolicy", VecMonitor(envs), **options, seed=0, device="cpu")
    return repeat(lambda: model.learn(steps, reset_num_timesteps=False), steps, warmup=0)


def measure(workload: str, args: argparse.Namespace) -> Results:
    fns = WORKLOADS[workload].fns[:1] * args.envs
    with contextlib.ExitStack() as stack:
        contenders = {
            name: training(stack.enter_context(contextlib.closing(make(fns))), args.horizon)
            for name, make in VEC_ENVS.items()
        }
        return interleave(contenders, rounds=args.rounds, seconds=0)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", nargs="?", choices=["cartpole", "cheetah"], default="cartpole")
    add("--envs", type=whole_number(1), default=64, help="default: %(default)s")
    add("--horizon", type=whole_number(8), default=64, help="steps of an env a turn (default: %(default)s)")
    add("--rounds", type=whole_number(1), default=7, help="default: %(default)s")
    add("--threads", type=whole_number(1), help="torch's, for all three (default: torch's own choice)")
    args = parser.parse_args(argv)
    if args.threads:
        torch.set_num_threads(args.threads)

    results = measure(args.workload, args)
    rows = []
    for name in [name for name in VEC_ENVS if name != "ShmVecEnv"]:
        ratio, target = results.ratio("ShmVecEnv", name), TARGETS.get((args.workload, name), 1)
        rows.append([name, results.rate(name), ratio, target, verdict(ratio.median >= target)])
    rows.append(["ShmVecEnv", results.rate("ShmVecEnv"), "", "", ""])
    print(hardware(describe_machine()))
    print(
        f"{args.workload}, {args.envs} envs x {args.horizon} steps, {torch.get_num_threads()} torch threads\n"
    )
    print(markdown(["PPO on", "steps/s (quartiles)", "ShmVecEnv, times as fast", "target", ""], rows))
    return int(any(row[-1] == verdict(False) for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
