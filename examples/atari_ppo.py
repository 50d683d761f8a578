"""PPO on Atari, with each frame stored once. It needs torch, tensorboard, ale-py and opencv-python-headless.

The learner sees clipped rewards, and an episode for each life. The log also has the scores of whole games.

    python examples/atari_ppo.py --env ALE/Breakout-v5
    tensorboard --logdir runs
"""

import argparse
import time
from functools import partial
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
from rich.progress import track
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import shmvec

FRAME_STACK = 4


def parse_args(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)

    def count(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    def add(name, default, text):
        kind = count if isinstance(default, int) else type(default)
        parser.add_argument(name, default=default, type=kind, help=f"{text} (default: %(default)s)")

    parser.add_argument("--seed", type=int, default=0, help="of the network and the envs (default: 0)")
    parser.add_argument("--num-workers", type=int, help="by default, one for each core")
    add("--env", "ALE/Breakout-v5", "a Gymnasium id")
    add("--out", time.strftime("runs/atari-%Y%m%d-%H%M%S"), "the folder for TensorBoard's log and agent.pt")
    add("--device", "cuda" if torch.cuda.is_available() else "cpu", "of the network and the rollouts")
    add("--steps", 10_000_000, "env steps in all, of 4 frames each")
    add("--num-envs", 8, "N")
    add("--horizon", 128, "T: steps of each env in a rollout")
    add("--epochs", 4, "passes over each rollout")
    add("--minibatch", 256, "samples in a gradient step")
    add("--lr", 2.5e-4, "Adam's learning rate, which falls to 0 over the run")
    add("--gamma", 0.99, "the discount")
    add("--lam", 0.95, "GAE's lambda")
    add("--clip", 0.1, "how far the probability ratio may move from 1")
    add("--entropy", 0.01, "the weight of the entropy bonus")
    return parser.parse_args(argv)


class EpisodePerLife(gym.Wrapper):
    """Ends an episode when a life is lost. The next reset goes on with the game, unless it has a seed."""

    paused = None  # The observation and the info with which the game goes on.

    def reset(self, *, seed=None, options=None):
        if self.paused is None or seed is not None:
            obs, info = self.env.reset(seed=seed, options=options)
        else:
            obs, info = self.paused
        self.paused, self.lives = None, info["lives"]
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self.lives and not (terminated or truncated):
            self.paused, terminated = (obs, info), True
        self.lives = info["lives"]
        return obs, reward, terminated, truncated, info


def make_env(env_id):
    """It gives single frames, uint8 [84, 84]. The collector stacks them."""
    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1))
    # Beneath the other two, this sees whole games and true rewards. It adds "episode" to a game's last info.
    env = gym.wrappers.RecordEpisodeStatistics(env)
    return EpisodePerLife(gym.wrappers.ClipReward(env, -1, 1))


def initialized(layer, gain=2**0.5):
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Agent(nn.Module):
    """DQN's convolutional network, under a categorical policy and a value function."""

    def __init__(self, num_actions):
        super().__init__()
        self.torso = nn.Sequential(
            initialized(nn.Conv2d(FRAME_STACK, 32, 8, stride=4)),
            nn.ReLU(),
            initialized(nn.Conv2d(32, 64, 4, stride=2)),
            nn.ReLU(),
            initialized(nn.Conv2d(64, 64, 3)),
            nn.ReLU(),
            nn.Flatten(),
            initialized(nn.Linear(64 * 7 * 7, 512)),
            nn.ReLU(),
        )
        self.actor = initialized(nn.Linear(512, num_actions), gain=0.01)
        self.critic = initialized(nn.Linear(512, 1), gain=1.0)

    def forward(self, stacks):
        """The distribution of actions and the values, for uint8 [n, 4, 84, 84]."""
        features = self.torso(stacks / 255)
        pi = torch.distributions.Categorical(logits=self.actor(features), validate_args=False)
        return pi, self.critic(features).squeeze(-1)

    @torch.no_grad()
    def act(self, stacks):
        """The rollout's policy."""
        pi, values = self(stacks)
        actions = pi.sample()
        return actions, {"log_prob": pi.log_prob(actions), "value": values}


class Trainer:
    def __init__(self, args, collector):
        self.args, self.agent = args, Agent(collector.action_space.n).to(args.device)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), args.lr, eps=1e-5)

    @torch.no_grad()
    def estimate(self, rollout):
        """Advantages and returns, each [T, N]. `next_obs` and `final_obs` are whole stacks."""
        args, values = self.args, rollout.extras["value"]
        _, next_values = self.agent(rollout.next_obs)
        # A game that the time limit cut is still worth the value of its last observation.
        final_values = torch.zeros_like(values)
        _, final_values[rollout.final_index] = self.agent(rollout.final_obs)
        ends = rollout.terminated, rollout.truncated, final_values
        estimates = shmvec.gae(rollout.rewards, values, next_values, *ends, gamma=args.gamma, lam=args.lam)
        return [torch.from_numpy(x).to(args.device) for x in estimates]

    def update(self, rollout):
        """Returns the means of what `loss` measures."""
        args, measured = self.args, []
        advantages, returns = self.estimate(rollout)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        batch = rollout.actions, rollout.extras["log_prob"], advantages, returns  # [T, N]
        for _ in range(args.epochs):
            for rows in torch.randperm(returns.numel()).split(args.minibatch):
                t, env = rows // args.num_envs, rows % args.num_envs
                # `rollout.obs` has single frames, so stacks exist for only one minibatch at a time.
                loss, metrics = self.loss(rollout.stacked(t, env), *(x[t, env] for x in batch))
                self.optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.agent.parameters(), 0.5)
                self.optimizer.step()
                measured.append(metrics)
        return {name: np.mean([each[name].item() for each in measured]) for name in metrics}

    def loss(self, stacks, actions, old_log_probs, advantages, returns):
        pi, values = self.agent(stacks)
        ratio = (pi.log_prob(actions) - old_log_probs).exp()
        clipped = ratio.clamp(1 - self.args.clip, 1 + self.args.clip)
        surrogate = torch.min(ratio * advantages, clipped * advantages).mean()
        value_loss, entropy = nn.functional.mse_loss(values, returns), pi.entropy().mean()
        metrics = {"value_loss": value_loss, "entropy": entropy, "kl": (ratio - 1 - ratio.log()).mean()}
        return 0.5 * value_loss - surrogate - self.args.entropy * entropy, metrics


def main(argv=None):
    args, scores = parse_args(argv), []
    torch.manual_seed(args.seed)
    with (
        shmvec.RolloutCollector(
            [partial(make_env, args.env)] * args.num_envs,
            args.horizon,
            seed=args.seed * args.num_envs,  # Env i gets this plus i, so other seeds give other envs.
            frame_stack=FRAME_STACK,
            device=args.device,
            num_workers=args.num_workers,
        ) as collector,
        SummaryWriter(args.out) as writer,
    ):
        trainer, size = Trainer(args, collector), args.horizon * args.num_envs
        for steps in track(range(size, args.steps + size, size), args.env):
            rollout = collector.collect(trainer.agent.act)
            trainer.optimizer.param_groups[0]["lr"] = args.lr * (1 - (steps - size) / args.steps)
            for name, value in trainer.update(rollout).items():
                writer.add_scalar(f"update/{name}", value, steps)
            # `episode_returns` are those of the outermost wrapper, so they are not the scores.
            if len(rollout.episode_returns):
                writer.add_scalar("lives/clipped_return", rollout.episode_returns.mean(), steps)
            if games := [info["episode"]["r"] for info in rollout.episode_infos if "episode" in info]:
                writer.add_scalar("games/score", np.mean(games), steps)
                scores += games
    torch.save(trainer.agent.state_dict(), Path(args.out, "agent.pt"))
    latest = scores[-100:]
    result = (
        f"mean score {np.mean(latest):.1f} in the last {len(latest)} games" if latest else "no game ended"
    )
    print(f"{result}; the log and the weights are in {args.out}")


if __name__ == "__main__":
    main()
