"""PPO with an LSTM and action masks, on a task that needs memory.

With --feed-forward it has none, and can only guess. It needs torch and tensorboard.

    python examples/recurrent_ppo.py
    tensorboard --logdir runs
"""

import argparse
import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch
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

    parser.add_argument("--feed-forward", action="store_true", help="the same network with no memory")
    parser.add_argument("--seed", type=int, default=0, help="of the network and the envs (default: 0)")
    parser.add_argument("--num-workers", type=int, help="by default, one for each core")
    add("--out", time.strftime("runs/recurrent-%Y%m%d-%H%M%S"), "the folder for TensorBoard's log")
    add("--corridor", 8, "steps from the sign to the doors")
    add("--steps", 100_000, "env steps in all")
    add("--eval-episodes", 300, "episodes in the final evaluation")
    add("--num-envs", 64, "N")
    add("--horizon", 32, "T: steps of each env in a rollout, and the most that a gradient goes back")
    add("--width", 64, "of the LSTM")
    add("--epochs", 4, "passes over each rollout")
    add("--minibatch", 32, "envs in a gradient step, each with all of its T steps")
    add("--lr", 3e-3, "Adam's learning rate")
    add("--gamma", 0.97, "the discount")
    add("--lam", 0.9, "GAE's lambda")
    add("--clip", 0.2, "how far the probability ratio may move from 1")
    add("--entropy", 0.02, "the weight of the entropy bonus")
    return parser.parse_args(argv)


class Doors(gym.Env):
    """A sign at the start of a corridor names one of four doors at its end. Opening that door gives 1.

    Actions 0 to 3 open a door, 4 walks on and 5 walks back. `info["action_mask"]` says which are allowed.
    One wrong door is locked, so a policy with no memory succeeds at most one time in three.
    """

    observation_space = gym.spaces.Box(0, 1, (5,))  # The sign, while in sight; whether the doors are.
    action_space = gym.spaces.Discrete(6)

    def __init__(self, corridor):
        self.corridor = corridor

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.locked = self.np_random.permutation(4)[:2]
        self.position = 0
        return self.observe(), {"action_mask": self.mask()}

    def step(self, action):
        if not self.mask()[action]:
            raise ValueError(f"action {action} is not allowed at position {self.position}")
        self.position += {4: 1, 5: -1}.get(int(action), 0)
        info = {"action_mask": self.mask(), "is_success": bool(action == self.goal)}
        return self.observe(), float(info["is_success"]), bool(action < 4), False, info

    def observe(self):
        obs = np.zeros(5, np.float32)
        obs[self.goal], obs[4] = self.position == 0, self.position == self.corridor
        return obs

    def mask(self):
        at_doors = self.position == self.corridor
        doors = [at_doors and door != self.locked for door in range(4)]
        return np.array([*doors, not at_doors, self.position > 0])


def make_env(corridor):
    return gym.wrappers.TimeLimit(Doors(corridor), max_episode_steps=5 * corridor)


class Agent(nn.Module):
    """An LSTM under a categorical policy and a value function. Its state is (h, c), each [n, width]."""

    def __init__(self, obs_size, num_actions, width, feed_forward):
        super().__init__()
        self.feed_forward = feed_forward
        self.encoder = nn.Sequential(nn.Linear(obs_size, width), nn.LayerNorm(width), nn.ReLU())
        self.lstm = nn.LSTMCell(width, width)
        self.actor, self.critic = nn.Linear(width, num_actions), nn.Linear(width, 1)
        with torch.no_grad():
            self.lstm.bias_hh[width : 2 * width] += 2  # The forget gate, so that memories last at first.

    def blank_state(self, count):
        return torch.zeros(count, self.lstm.hidden_size), torch.zeros(count, self.lstm.hidden_size)

    def advance(self, obs, state, is_first):
        """The state after one step of n envs. It is cleared first where an episode begins."""
        keep = ~(is_first | self.feed_forward)[:, None]
        return self.lstm(self.encoder(obs), (state[0] * keep, state[1] * keep))

    def replay(self, obs, state, is_first):
        """h [T, n, width] for T steps of n envs, from their state before the first."""
        outputs = []
        for step_obs, step_is_first in zip(obs, is_first, strict=True):
            state = self.advance(step_obs, state, step_is_first)
            outputs.append(state[0])
        return torch.stack(outputs)

    def distribution(self, h, mask):
        return torch.distributions.Categorical(logits=self.actor(h).where(mask, -1e9), validate_args=False)

    def value(self, h):
        return self.critic(h).squeeze(-1)

    def value_after(self, obs, state):
        """The value of observations [n, ...] that go on with the episodes which led to `state`."""
        return self.value(self.advance(obs, state, torch.zeros(len(obs), dtype=torch.bool))[0])


class Trainer:
    def __init__(self, args, collector):
        self.args = args
        obs_size, num_actions = collector.observation_space.shape[0], collector.action_space.n
        self.agent = Agent(obs_size, num_actions, args.width, args.feed_forward)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), args.lr, eps=1e-5, fused=True)
        self.state = self.agent.blank_state(args.num_envs)  # It runs on from one rollout to the next.

    @torch.no_grad()
    def act(self, obs, ctx):
        """The rollout's policy. With `groups` or `batch_size`, each call is for some of the envs."""
        (h, c), envs = self.state, ctx.env_ids
        before = h[envs], c[envs]
        h[envs], c[envs] = self.agent.advance(torch.from_numpy(obs), before, torch.from_numpy(ctx.is_first))
        # The mask that came with `obs`. `info_keys` would keep the one that each step returns.
        mask = torch.from_numpy(ctx.infos["action_mask"])
        pi = self.agent.distribution(h[envs], mask)
        actions = pi.sample()
        log_probs, values = pi.log_prob(actions), self.agent.value(h[envs])
        return actions, {"state": before, "mask": mask, "log_prob": log_probs, "value": values}

    @torch.no_grad()
    def estimate(self, rollout):
        """Advantages and returns, each [T, N]."""
        agent, cut, (h, c) = self.agent, rollout.final_index, rollout.extras["state"]
        # An episode that the time limit cut is still worth the value of its last observation. The state that
        # goes with that is the one after the episode's last step.
        obs, is_first, *state = (torch.from_numpy(x[cut]) for x in (rollout.obs, rollout.is_first, h, c))
        last_state = agent.advance(obs, state, is_first)
        final_values = np.zeros(rollout.rewards.shape)
        final_values[cut] = agent.value_after(torch.from_numpy(rollout.final_obs), last_state).numpy()
        next_values = agent.value_after(torch.from_numpy(rollout.next_obs), self.state)
        ends = rollout.terminated, rollout.truncated, final_values
        values = rollout.extras["value"]
        return shmvec.gae(
            rollout.rewards, values, next_values, *ends, gamma=self.args.gamma, lam=self.args.lam
        )

    def update(self, rollout):
        """Returns the means of what `loss` measures."""
        args, extras, measured = self.args, rollout.extras, []
        advantages, returns = self.estimate(rollout)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        steps = rollout.obs, rollout.is_first, extras["mask"], rollout.actions, extras["log_prob"]
        batch = [torch.from_numpy(x) for x in (*steps, advantages, returns)]  # [T, N, ...]
        h, c = (torch.from_numpy(x[0]) for x in extras["state"])
        for _ in range(args.epochs):
            for envs in torch.randperm(args.num_envs).split(args.minibatch):
                loss, metrics = self.loss((h[envs], c[envs]), *(x[:, envs] for x in batch))
                self.optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.agent.parameters(), 0.5)
                self.optimizer.step()
                measured.append(metrics)
        return {name: np.mean([each[name].item() for each in measured]) for name in metrics}

    def loss(self, state, obs, is_first, masks, actions, old_log_probs, advantages, returns):
        h = self.agent.replay(obs, state, is_first)
        pi = self.agent.distribution(h, masks)
        ratio = (pi.log_prob(actions) - old_log_probs).exp()
        clipped = ratio.clamp(1 - self.args.clip, 1 + self.args.clip)
        surrogate = torch.min(ratio * advantages, clipped * advantages).mean()
        value_loss, entropy = nn.functional.mse_loss(self.agent.value(h), returns), pi.entropy().mean()
        metrics = {"value_loss": value_loss, "entropy": entropy, "kl": (ratio - 1 - ratio.log()).mean()}
        return 0.5 * value_loss - surrogate - self.args.entropy * entropy, metrics


@torch.no_grad()
def evaluate(agent, corridor, episodes):
    """The success rate on a plain env, with seeds that training does not use."""
    env, successes = make_env(corridor), 0
    for episode in range(episodes):
        (obs, info), state, done = env.reset(seed=2**32 + episode), agent.blank_state(1), False
        while not done:
            state = agent.advance(torch.from_numpy(obs[None]), state, torch.tensor([False]))
            action = agent.distribution(state[0], torch.from_numpy(info["action_mask"])).sample().item()
            obs, _, terminated, truncated, info = env.step(action)
            done = terminated or truncated
        successes += info["is_success"]
    return successes / episodes


def main(argv=None):
    args = parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    with (
        shmvec.RolloutCollector(
            [partial(make_env, args.corridor)] * args.num_envs,
            args.horizon,
            seed=args.seed * args.num_envs,  # Env i gets this plus i, so other seeds give other envs.
            context=True,
            num_workers=args.num_workers,
        ) as collector,
        SummaryWriter(args.out) as writer,
    ):
        trainer, size = Trainer(args, collector), args.horizon * args.num_envs
        for steps in track(range(size, args.steps + size, size), "Training"):
            rollout = collector.collect(trainer.act)
            for name, value in trainer.update(rollout).items():
                writer.add_scalar(f"update/{name}", value, steps)
            if successes := [info["is_success"] for info in rollout.episode_infos]:
                writer.add_scalar("episodes/success_rate", np.mean(successes), steps)
                writer.add_scalar("episodes/length", rollout.episode_lengths.mean(), steps)
    score = evaluate(trainer.agent, args.corridor, args.eval_episodes)
    print(f"opened the right door in {score:.0%} of {args.eval_episodes} episodes; the log is in {args.out}")
    return score


if __name__ == "__main__":
    main()
