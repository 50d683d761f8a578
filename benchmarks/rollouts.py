"""The ways of collecting a rollout against the default `collect`. The exit status is 1 if a target is missed.

Both sides of a row run the same small torch actor and critic, on one thread. The default has shmvec's default
number of workers.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import torch
from torch import nn

import shmvec
from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS, Workload
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import ROUNDS, Contender, Slice, interleave, repeat
from shmvec.cli.arguments import duration, whole_number

HOPPER = Workload("hopper", partial(gym.make, "Hopper-v5"), 16)


class ActorCritic(nn.Module):
    """The networks of CleanRL's PPO. It samples an action, and keeps its log-probability and the value."""

    def __init__(self, observations: gym.Space, actions: gym.Space) -> None:
        super().__init__()
        self.is_discrete = isinstance(actions, gym.spaces.Discrete)
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(observations.shape[0], 64),
                nn.Tanh(),
                nn.Linear(64, 64),
                nn.Tanh(),
                nn.Linear(64, size),
            )
            for size in (int(actions.n) if self.is_discrete else actions.shape[0], 1)
        )

    @torch.no_grad()
    def forward(self, obs):
        obs = torch.from_numpy(obs).float()
        output = self.actor(obs)
        if self.is_discrete:
            log_probs = output.log_softmax(1)
            actions = torch.multinomial(log_probs.exp(), 1)
            actions, log_prob = actions[:, 0], log_probs.gather(1, actions)[:, 0]
        else:
            noise = torch.randn_like(output)
            actions, log_prob = output + noise, -0.5 * noise.square().sum(1)
        return actions, {"log_prob": log_prob, "value": self.critic(obs)[:, 0]}


def overlapped(start: Callable, learn: Callable[[], None], steps: int) -> Contender:
    """Each rollout is collected during the learning on the one before. None is in flight between turns."""

    def turn(seconds: float) -> Slice:
        rollout, count, began = start().result(), 0, time.perf_counter()
        while not count or time.perf_counter() - began < seconds:
            future = start()
            learn()
            rollout, count = future.result(), count + 1
        del rollout
        return Slice(steps * count, time.perf_counter() - began)

    return turn


@dataclass(frozen=True)
class Row:
    """With `learns`, both sides sleep after each rollout for as long as the default takes to collect one."""

    workload: Workload
    target: float
    options: dict = field(default_factory=dict)
    in_workers: bool = False
    learns: bool = False

    def measure(self, args: argparse.Namespace) -> tuple[list[object], bool]:
        fns, steps = self.workload.fns, args.horizon * self.workload.num_envs
        with contextlib.ExitStack() as stack:
            default, other = (
                stack.enter_context(shmvec.RolloutCollector(fns, args.horizon, seed=0, **options))
                for options in ({}, self.options)
            )
            policy = ActorCritic(default.observation_space, default.action_space)
            collect = partial(default.collect, policy)
            if self.learns:
                learn = partial(time.sleep, statistics.median(repeat(collect, steps)(args.slice).latencies))
                start = partial(other.collect_async, policy, in_workers=self.in_workers)
                baseline, way = repeat(lambda: (collect(), learn()), steps), overlapped(start, learn, steps)
            else:
                baseline = repeat(collect, steps)
                way = repeat(partial(other.collect, policy, in_workers=self.in_workers), steps)
            results = interleave({"way": way, "default": baseline}, rounds=args.rounds, seconds=args.slice)
        ratio = results.ratio("way", "default")
        rates = [f"{results.rate(name).median:,.0f}" for name in ("way", "default")]
        return [*rates, ratio, f"{self.target:g} or more"], ratio.median >= self.target


ROWS = {
    "in_workers-cartpole": Row(WORKLOADS["cartpole"], 1.15, in_workers=True),
    "in_workers-cheetah": Row(WORKLOADS["cheetah"], 1.15, in_workers=True),
    "in_workers-hopper": Row(HOPPER, 1.15, in_workers=True),
    "batch_size-straggler": Row(WORKLOADS["straggler"], 1.6, {"num_workers": 8, "batch_size": 4}),
    "async-cartpole": Row(WORKLOADS["cartpole"], 1.8, learns=True),
    "async-in_workers-cartpole": Row(WORKLOADS["cartpole"], 1.8, in_workers=True, learns=True),
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help="of: %(choices)s")
    add("--rounds", type=whole_number(1), default=ROUNDS, help="default: %(default)s")
    add("--slice", type=duration, default=0.4, metavar="S", help="seconds a turn (default: %(default)s)")
    add("--horizon", type=whole_number(1), default=128, help="default, and the targets': %(default)s")
    args = parser.parse_args(argv)
    threads, rows, missed = torch.get_num_threads(), [], False
    torch.set_num_threads(1)
    try:
        for name in args.rows:
            cells, met = ROWS[name].measure(args)
            rows.append([name, *cells, verdict(met)])
            missed |= not met
    finally:
        torch.set_num_threads(threads)
    print(hardware(describe_machine()), end="\n\n")
    print(markdown(["row", "steps/s", "default's", "ratio", "target", "verdict"], rows))
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
