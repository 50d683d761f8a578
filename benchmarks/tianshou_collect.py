"""Tianshou's Collector, with a small DQN policy, on TianshouVecEnv and on Tianshou's own vector envs.

A turn is one `collect` into a replay buffer. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib

import torch
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, ShmemVectorEnv
from tianshou.utils.net.common import Net

from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS
from shmvec import TianshouVecEnv
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import ROUNDS, Contender, interleave, repeat
from shmvec.cli.arguments import whole_number

VEC_ENVS = {
    "ShmemVectorEnv": ShmemVectorEnv,  # First, so that its forks inherit nothing of the others.
    "DummyVectorEnv": DummyVectorEnv,
    "TianshouVecEnv": TianshouVecEnv,
}
#: How many times as fast TianshouVecEnv should be.
TARGETS = {"ShmemVectorEnv": 4, "DummyVectorEnv": 1}
STEPS_KEPT = 1000  # Of each env, in the buffer.


def collecting(envs, horizon: int) -> Contender:
    """Every contender gets the same seeds and weights, and so plays the same episodes."""
    torch.manual_seed(0)
    observed, acted = envs.observation_space[0], envs.action_space[0]
    model = Net(state_shape=observed.shape, action_shape=acted.n, hidden_sizes=[64, 64])
    policy = DiscreteQLearningPolicy(model=model, action_space=acted)
    collector = Collector(policy, envs, VectorReplayBuffer(STEPS_KEPT * len(envs), len(envs)))
    envs.seed(0)
    collector.reset()
    steps = horizon * len(envs)
    return repeat(lambda: collector.collect(n_step=steps), steps, warmup=0)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--envs", type=whole_number(1), default=WORKLOADS["cartpole"].num_envs, help="default: %(default)s")
    add("--horizon", type=whole_number(1), default=64, help="steps of an env a turn (default: %(default)s)")
    add("--rounds", type=whole_number(1), default=ROUNDS, help="default: %(default)s")
    args = parser.parse_args(argv)

    fns = WORKLOADS["cartpole"].fns[:1] * args.envs
    with contextlib.ExitStack() as stack:
        contenders = {
            name: collecting(stack.enter_context(contextlib.closing(make(fns))), args.horizon)
            for name, make in VEC_ENVS.items()
        }
        results = interleave(contenders, rounds=args.rounds, seconds=0)
    rows = []
    for name, target in TARGETS.items():
        ratio = results.ratio("TianshouVecEnv", name)
        rows.append([name, results.rate(name), ratio, target, verdict(ratio.median >= target)])
    rows.append(["TianshouVecEnv", results.rate("TianshouVecEnv"), "", "", ""])
    print(hardware(describe_machine()))
    print(f"cartpole, {args.envs} envs x {args.horizon} steps\n")
    header = ["Collector on", "steps/s (quartiles)", "TianshouVecEnv, times as fast", "target", ""]
    print(markdown(header, rows))
    return int(any(row[-1] == verdict(False) for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
