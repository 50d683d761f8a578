"""MAPPO on MPE's simple_spread, in which three agents cover three landmarks without colliding.

The agents share one policy, and each acts on its own observation. The critic sees the global state. It needs
torch, tensorboard and mpe2.

    python examples/mappo.py
    tensorboard --logdir runs
"""

import argparse
import time

import numpy as np
import torch
from mpe2 import simple_spread_v4
from rich.progress import track
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import shmvec


def parse_args(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)

    def count(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    def add(name, default, text):
        kind = count if isinstance(default, int) else type(default)
        parser.add_argument(name, default=default, type=kind, help=f"{text} (default: %(default)s)")

    parser.add_argument("--seed", type=int, default=0, help="of the networks and the envs (default: 0)")
    parser.add_argument("--num-workers", type=int, help="by default, one for each core")
    add("--out", time.strftime("runs/mappo-%Y%m%d-%H%M%S"), "the folder for TensorBoard's log")
    add("--steps", 48_000, "env steps in all; every agent acts in each")
    add("--eval-episodes", 100, "episodes in the final evaluation")
    add("--num-envs", 16, "N")
    add("--horizon", 25, "T: steps of each env in a rollout")
    add("--width", 64, "of the two hidden layers")
    add("--epochs", 5, "passes over each rollout")
    add("--minibatch", 200, "env steps in a gradient step")
    add("--lr", 2e-3, "Adam's learning rate, which falls to 0 over the run")
    add("--gamma", 0.85, "the discount")
    add("--lam", 0.8, "GAE's lambda")
    add("--clip", 0.2, "how far the probability ratio may move from 1")
    add("--entropy", 0.01, "the weight of the entropy bonus")
    return parser.parse_args(argv)


def mlp(inputs, width, outputs, last_gain):
    layers = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


class Team(nn.Module):
    """A policy for any one of the A agents, and a critic that gives A values for a global state."""

    def __init__(self, obs_space, action_space, width):
        super().__init__()
        self.agents = list(action_space)
        first = self.agents[0]  # All have the same spaces.
        self.actor = mlp(obs_space["agents"][first].shape[0], width, action_space[first].n, last_gain=0.01)
        self.critic = mlp(obs_space["state"].shape[0], width, len(self.agents), last_gain=1.0)

    def stack(self, by_agent, axis):
        """One tensor for a dict of arrays, with the agents along `axis`."""
        return torch.from_numpy(np.stack([by_agent[agent] for agent in self.agents], axis))

    def distribution(self, obs):
        return torch.distributions.Categorical(logits=self.actor(obs), validate_args=False)

    @torch.no_grad()
    def act(self, obs):
        """The rollout's policy. `obs` has "agents", "alive" and "state", and it looks only at the first."""
        pi = self.distribution(self.stack(obs["agents"], axis=1))
        actions = pi.sample()  # [N, A]
        return dict(zip(self.agents, actions.T, strict=True)), {"log_prob": pi.log_prob(actions)}

    @torch.no_grad()
    def best_actions(self, observations):
        """The likeliest action of each agent of one plain env."""
        actions = self.actor(self.stack(observations, axis=0)).argmax(-1)
        return dict(zip(self.agents, actions.tolist(), strict=True))


class Trainer:
    def __init__(self, args, collector):
        self.args = args
        self.team = Team(collector.observation_space, collector.action_space, args.width)
        self.optimizer = torch.optim.Adam(self.team.parameters(), args.lr, eps=1e-5, fused=True)

    @torch.no_grad()
    def estimate(self, rollout):
        """Advantages and returns, each [T, N, A]."""
        team, args = self.team, self.args
        # A time limit cuts every episode, so each is still worth the value of its final state.
        values, next_values, final_values = (
            team.critic(torch.from_numpy(obs["state"]))
            for obs in (rollout.obs, rollout.next_obs, rollout.padded_final_obs())
        )
        rewards, terminated, truncated = (
            team.stack(by_agent, axis=2)
            for by_agent in (rollout.rewards, rollout.terminated, rollout.truncated)
        )
        estimates = shmvec.gae(
            rewards, values, next_values, terminated, truncated, final_values, gamma=args.gamma, lam=args.lam
        )
        return tuple(map(torch.from_numpy, estimates))

    def update(self, rollout):
        """Returns the means of what `loss` measures."""
        team, args, measured = self.team, self.args, []
        advantages, returns = self.estimate(rollout)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        obs, actions = team.stack(rollout.obs["agents"], axis=2), team.stack(rollout.actions, axis=2)
        states, log_probs = map(torch.from_numpy, (rollout.obs["state"], rollout.extras["log_prob"]))
        batch = [x.flatten(0, 1) for x in (obs, states, actions, log_probs, advantages, returns)]
        for _ in range(args.epochs):
            for rows in torch.randperm(args.horizon * args.num_envs).split(args.minibatch):
                loss, metrics = self.loss(*(x[rows] for x in batch))
                self.optimizer.zero_grad()
                loss.backward()
                for network in team.actor, team.critic:
                    nn.utils.clip_grad_norm_(network.parameters(), 0.5)
                self.optimizer.step()
                measured.append(metrics)
        return {name: np.mean([each[name].item() for each in measured]) for name in metrics}

    def loss(self, obs, states, actions, old_log_probs, advantages, returns):
        """No agent leaves early here. Where some do, average only over `rollout.obs["alive"]`."""
        pi = self.team.distribution(obs)
        ratio = (pi.log_prob(actions) - old_log_probs).exp()  # [n, A]
        clipped = ratio.clamp(1 - self.args.clip, 1 + self.args.clip)
        surrogate = torch.min(ratio * advantages, clipped * advantages).mean()
        value_loss, entropy = nn.functional.mse_loss(self.team.critic(states), returns), pi.entropy().mean()
        metrics = {"value_loss": value_loss, "entropy": entropy, "kl": (ratio - 1 - ratio.log()).mean()}
        return 0.5 * value_loss - surrogate - self.args.entropy * entropy, metrics


def evaluate(policy, episodes):
    """An agent's mean return on a plain PettingZoo env, with seeds that training does not use."""
    env, total = simple_spread_v4.parallel_env(), 0.0
    for episode in range(episodes):
        observations, _ = env.reset(seed=2**32 + episode)
        while env.agents:
            observations, rewards, *_ = env.step(policy(observations))
            total += sum(rewards.values()) / len(rewards)
    env.close()
    return total / episodes


def random_actions(observations):
    return {agent: torch.randint(5, ()).item() for agent in observations}


def main(argv=None):
    args = parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    with (
        shmvec.RolloutCollector(
            [simple_spread_v4.parallel_env] * args.num_envs,
            args.horizon,
            seed=args.seed * args.num_envs,  # Env i gets this plus i, so other seeds give other envs.
            normalizer=shmvec.Normalizer(observations=False, gamma=args.gamma),
            num_workers=args.num_workers,
        ) as collector,
        SummaryWriter(args.out) as writer,
    ):
        trainer, size = Trainer(args, collector), args.horizon * args.num_envs
        for steps in track(range(size, args.steps + size, size), "Training"):
            rollout = collector.collect(trainer.team.act)
            trainer.optimizer.param_groups[0]["lr"] = args.lr * (1 - (steps - size) / args.steps)
            for name, value in trainer.update(rollout).items():
                writer.add_scalar(f"update/{name}", value, steps)
            if len(rollout.episode_lengths):
                writer.add_scalar("episodes/return", np.mean([*rollout.episode_returns.values()]), steps)
    trained, random = (
        evaluate(policy, args.eval_episodes) for policy in (trainer.team.best_actions, random_actions)
    )
    print(f"mean return {trained:.1f}, against {random:.1f} for random play; the log is in {args.out}")
    return trained, random


if __name__ == "__main__":
    main()
