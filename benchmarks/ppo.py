"""examples/ppo.py against its targets: how soon it learns, and its speed beside SB3's PPO.

A learning run is the example's whole process with its default settings, from start to exit. It stops once
an evaluation on Gymnasium's own envs reaches the target. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym

from benchmarks.tables import hardware, markdown, verdict
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import figure, interleave, repeat
from shmvec.cli.arguments import whole_number

EXAMPLE = Path(__file__).parent.parent / "examples" / "ppo.py"


class Goal(NamedTuple):
    env: str
    mean_return: float
    seconds: float
    seeds: int


LEARNING = {
    "cartpole": Goal("CartPole-v1", 475, 30, 3),
    "pendulum": Goal("Pendulum-v1", -250, 120, 3),
    "cheetah": Goal("HalfCheetah-v5", 1000, 900, 1),
}
SPEED = {"sb3-cartpole": "CartPole-v1", "sb3-cheetah": "HalfCheetah-v5"}
TIMES_SB3 = 2
LARGE_BATCH = ["--num-envs=8", "--horizon=1024", "--minibatch=2048", "--epochs=4"]

#: What was run, what was measured, the target, and whether it is met.
Row = tuple[str, str, str, bool]


def learn(goal: Goal, seed: int) -> Row:
    what, target = f"{goal.env}, seed {seed}", f"{goal.mean_return:g} within {goal.seconds:g} s"
    with tempfile.TemporaryDirectory() as folder:
        settings = {"env": goal.env, "seed": seed, "target": goal.mean_return, "steps": 10**9, "out": folder}
        command = [sys.executable, EXAMPLE, *(f"--{name}={value}" for name, value in settings.items())]
        start, cpu_before = time.perf_counter(), children_cpu_seconds()
        try:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=goal.seconds)
        except subprocess.TimeoutExpired:
            return what, "not reached", target, False
        seconds, cpu = time.perf_counter() - start, children_cpu_seconds() - cpu_before
        result = json.loads(Path(folder, "result.json").read_text())
    score, steps = result["mean_return"], result["steps"]
    measured = f"{figure(score)} in {figure(seconds)} s ({figure(cpu)} CPU-seconds, {steps:,} steps)"
    return what, measured, target, score >= goal.mean_return and seconds < goal.seconds


def children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def race(env: str, rounds: int) -> Row:
    """Whole iterations of both, in turns. Only the example pays for normalising."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from examples import ppo

    args = ppo.parse_args([f"--env={env}", *LARGE_BATCH])
    steps = args.num_envs * args.horizon
    with (
        contextlib.closing(SubprocVecEnv([partial(gym.make, env)] * args.num_envs)) as envs,
        ppo.make_collector(args) as collector,
    ):
        trainer = ppo.Trainer(args, collector)  # It sets torch's threads, for both.
        model = PPO(
            "MlpPolicy",
            envs,
            learning_rate=args.lr,
            n_steps=args.horizon,
            batch_size=args.minibatch,
            n_epochs=args.epochs,
            gamma=args.gamma,
            gae_lambda=args.lam,
            policy_kwargs={"net_arch": [args.width] * 2},
            seed=args.seed,
            device="cpu",
        )
        ours, theirs = (sum(p.numel() for p in net.parameters()) for net in (trainer.agent, model.policy))
        if ours != theirs:
            raise SystemExit(f"the networks differ: {ours} parameters against SB3's {theirs}")
        calls = {"example": trainer.iterate, "sb3": partial(model.learn, steps, reset_num_timesteps=False)}
        results = interleave({name: repeat(f, steps, warmup=0) for name, f in calls.items()}, rounds=rounds)
    ratio, rates = results.ratio("example", "sb3"), [figure(results.rate(name).median) for name in calls]
    measured = f"{ratio} times: {' against '.join(rates)} steps/s"
    return f"{env}, beside SB3 on SubprocVecEnv", measured, f"{TIMES_SB3} times", ratio.median >= TIMES_SB3


def rows_of(name: str, args: argparse.Namespace) -> Iterator[Row]:
    if name in SPEED:
        yield race(SPEED[name], args.rounds)
    else:
        yield from (learn(LEARNING[name], seed) for seed in args.seeds or range(LEARNING[name].seeds))


def main(argv: list[str] | None = None) -> int:
    names = [*LEARNING, *SPEED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--seeds", nargs="+", type=whole_number(0), help="default: 0 1 2; for cheetah 0")
    parser.add_argument("--rounds", type=whole_number(1), default=5, help="beside SB3 (default: 5)")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.checks if name not in names]:
        parser.error(f"no check is named {unknown[0]!r}; choose from {', '.join(names)}")
    rows = [row for name in args.checks or names for row in rows_of(name, args)]
    cells = [[what, measured, f"{target} {verdict(met)}"] for what, measured, target, met in rows]
    print(hardware(describe_machine()), markdown(["", "measured", "target"], cells), sep="\n\n")
    return int(not all(met for *_, met in rows))


if __name__ == "__main__":
    raise SystemExit(main())
