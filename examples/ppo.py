"""PPO on shmvec's rollouts, for discrete and continuous actions. It needs torch and matplotlib.

    python examples/ppo.py --env CartPole-v1 --target 475
    python examples/ppo.py --env HalfCheetah-v5 --steps 2000000 --out runs/cheetah
    python examples/ppo.py --env HalfCheetah-v5 --steps 4000000 --out runs/cheetah --resume

The output folder gets checkpoint.pt, curve.png and result.json. On Ctrl-C or SIGTERM it finishes its update,
saves and exits. With --resume it then ends with the same weights, bit for bit, as a run that never stopped.
"""

import argparse
import contextlib
import json
import math
import signal
import time
import warnings
from collections import Counter, deque
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from rich.progress import Progress
from torch import nn

import shmvec

CHECKPOINT_FORMATS = ("shmvec-ppo-example", 1), ("shmvec-ppo-example", 2)  # Version 2 adds the envs.
CHECKPOINT_SECONDS = 30
# Defaults for single envs. With the common ones, some seeds of Pendulum stall for long.
TUNED = {"Pendulum-v1": {"gamma": 0.97, "lam": 0.8, "entropy": 0.01}}


def parse_args(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)

    def add(name, default, text, kind=None, least=0):
        def number(value):
            if not (parsed := (kind or type(default))(value)) >= least:
                raise argparse.ArgumentTypeError(f"must be at least {least}")
            return parsed

        parser.add_argument(name, default=default, type=number, help=f"{text} (default: %(default)s)")

    parser.add_argument("--env", default="CartPole-v1", help="a Gymnasium id (default: %(default)s)")
    parser.add_argument("--out", type=Path, help="the output folder (default: runs/ENV-SEED)")
    parser.add_argument("--resume", action="store_true", help="go on from the folder's checkpoint")
    parser.add_argument("--overwrite", action="store_true", help="start anew though it has one")
    add("--seed", 0, "of the network and the envs")
    add("--steps", 500_000, "env steps in all, those before a resume included", least=1)
    add("--target", None, "stop once an evaluation reaches this mean return", float, -math.inf)
    add("--eval-episodes", 30, "episodes in an evaluation", least=1)
    add("--num-envs", 32, "N", least=1)
    add("--horizon", 128, "T: steps of each env in a rollout", least=1)
    add("--groups", 1, "with 2, half of the envs step while the policy runs on the rest", least=1)
    add("--num-workers", None, "by default, one for each core", int)
    add("--threads", 1, "torch's; more pay only for wider networks", least=1)
    add("--width", 64, "of the two hidden layers", least=1)
    add("--epochs", 6, "passes over each rollout", least=1)
    add("--minibatch", 512, "samples in a gradient step", least=1)
    add("--lr", 2e-3, "Adam's learning rate")
    add("--gamma", 0.98, "the discount")
    add("--lam", 0.95, "GAE's lambda")
    add("--clip", 0.2, "how far the probability ratio may move from 1")
    add("--entropy", 0.0, "the weight of the entropy bonus")
    parser.set_defaults(**TUNED.get(parser.parse_args(argv).env, {}))
    args = parser.parse_args(argv)
    args.out = args.out or Path("runs", f"{args.env.replace('/', '-')}-{args.seed}")
    return args


def mlp(inputs, width, outputs, last_gain):
    layers = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    """A categorical or Gaussian policy, and a value function."""

    def __init__(self, obs_space, action_space, width):
        super().__init__()
        self.space, self.discrete = action_space, isinstance(action_space, gym.spaces.Discrete)
        boxes = [obs_space] if self.discrete else [obs_space, action_space]
        if not all(isinstance(box, gym.spaces.Box) and len(box.shape) == 1 for box in boxes):
            raise SystemExit(f"this example is for flat Boxes and Discrete actions, not {boxes}")
        outputs = gym.spaces.flatdim(action_space)
        self.actor = mlp(obs_space.shape[0], width, outputs, last_gain=0.01)
        self.critic = mlp(obs_space.shape[0], width, 1, last_gain=1.0)
        if not self.discrete:
            span = np.where(np.isfinite(span := action_space.high - action_space.low), span, 2)
            self.log_std = nn.Parameter(torch.tensor(0.3 * span, dtype=torch.float32).log())

    def value(self, obs):
        return self.critic(obs).squeeze(-1)

    def log_prob_and_entropy(self, obs, samples):
        if self.discrete:
            pi = torch.distributions.Categorical(logits=self.actor(obs), validate_args=False)
            return pi.log_prob(samples), pi.entropy()
        pi = torch.distributions.Normal(self.actor(obs), self.log_std.exp(), validate_args=False)
        return pi.log_prob(samples).sum(-1), pi.entropy().sum(-1)

    @torch.inference_mode()
    def act(self, obs, explore=True):
        """The rollout's policy. Values and log-probabilities wait until they can be had in one batch."""
        out = self.actor(torch.from_numpy(obs))
        if self.discrete:  # Adding Gumbel noise and taking the largest samples the softmax.
            sample = (out - torch.empty_like(out).exponential_().log() if explore else out).argmax(-1).numpy()
            return sample + self.space.start, {"sample": sample}
        sample = (out + self.log_std.exp() * torch.randn_like(out) if explore else out).numpy()
        return sample.clip(self.space.low, self.space.high), {"sample": sample}


class Trainer:
    def __init__(self, args, collector):
        torch.set_num_threads(args.threads)
        torch.manual_seed(args.seed)
        self.args, self.collector = args, collector
        self.agent = Agent(collector.observation_space, collector.action_space, args.width)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), args.lr, eps=1e-5, fused=True)
        self.steps, self.curve = 0, []
        self.recent = deque(maxlen=max(args.num_envs, 20))  # The latest episodes' returns.
        self.seconds = Counter()

    def iterate(self):
        """Collect one rollout, and learn from it."""
        start, policy_before = time.perf_counter(), self.seconds["policy"]
        rollout = self.collector.collect(self.timed_policy)
        collected = time.perf_counter()
        self.update(rollout)
        self.seconds["envs"] += collected - start - (self.seconds["policy"] - policy_before)
        self.seconds["update"] += time.perf_counter() - collected
        self.steps += rollout.rewards.size
        if len(rollout.episode_returns):
            self.recent.extend(rollout.episode_returns.tolist())
            self.curve.append((self.steps, float(np.mean(self.recent))))

    def timed_policy(self, obs):
        start = time.perf_counter()
        answer = self.agent.act(obs)
        self.seconds["policy"] += time.perf_counter() - start
        return answer

    def update(self, rollout):
        agent, args = self.agent, self.args
        obs, samples = (
            torch.from_numpy(rollout.obs),
            torch.from_numpy(rollout.extras["sample"]),
        )  # [T, N, ...]
        with torch.no_grad():
            old_log_probs, _ = agent.log_prob_and_entropy(obs, samples)
            values = agent.value(obs)
            next_values = agent.value(torch.from_numpy(rollout.next_obs))
            # An episode that a time limit cut is still worth the value of its last observation.
            final_values = np.zeros(values.shape)
            final_values[rollout.final_index] = agent.value(torch.from_numpy(rollout.final_obs)).numpy()
        flags = rollout.terminated, rollout.truncated
        estimates = shmvec.gae(
            rollout.rewards, values, next_values, *flags, final_values, gamma=args.gamma, lam=args.lam
        )
        advantages, returns = map(torch.from_numpy, estimates)
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)

        batch = [x.flatten(0, 1) for x in (obs, samples, old_log_probs, advantages, returns)]  # [T * N, ...]
        for _ in range(args.epochs):
            for rows in torch.randperm(values.numel()).split(args.minibatch):
                self.optimizer.zero_grad()
                self.loss(*(x.index_select(0, rows) for x in batch)).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
                self.optimizer.step()

    def loss(self, obs, samples, old_log_probs, advantages, returns):
        log_probs, entropy = self.agent.log_prob_and_entropy(obs, samples)
        ratio = (log_probs - old_log_probs).exp()
        clipped = ratio.clamp(1 - self.args.clip, 1 + self.args.clip)
        surrogate = torch.min(ratio * advantages, clipped * advantages)
        value_loss = nn.functional.mse_loss(self.agent.value(obs), returns)
        return 0.5 * value_loss - (surrogate + self.args.entropy * entropy).mean()

    def evaluate(self):
        """The mean return of the likeliest actions, on Gymnasium's own envs with seeds not used before."""
        count = self.args.eval_episodes
        envs = gym.vector.SyncVectorEnv([partial(gym.make, self.args.env)] * count)
        obs, _ = envs.reset(seed=first_seed(self.args.seed, self.steps, purpose=1))
        returns, running = np.zeros(count), np.ones(count, bool)
        while running.any():
            actions, _ = self.agent.act(self.collector.normalizer.normalize(obs), explore=False)
            obs, rewards, terminated, truncated, _ = envs.step(actions)
            returns += rewards * running
            running &= ~(terminated | truncated)
        envs.close()
        return float(returns.mean())

    def save(self, path):
        state = {
            "format": CHECKPOINT_FORMATS[-1],
            "network": (self.args.env, self.args.width),
            "agent": self.agent.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "normalizer": self.collector.normalizer.state_dict(),
            "rng": torch.get_rng_state(),
            "steps": self.steps,
            "curve": self.curve,
            "recent": list(self.recent),
            "num_envs": self.collector.num_envs,
        }
        try:
            state["collector"] = self.collector.state_dict()
        except shmvec.UsageError as error:  # Such as Box2D's envs.
            warnings.warn(f"a resumed run will begin new episodes: {error}", stacklevel=1)
        torch.save(state, draft := path.with_suffix(".tmp"))
        draft.replace(path)  # So a crash while saving leaves the last checkpoint whole.

    def load(self, path):
        """The settings are those of this run."""
        state, collector = torch.load(path, weights_only=True), self.collector
        for key, ours in ("format", CHECKPOINT_FORMATS), ("network", [(self.args.env, self.args.width)]):
            if state.get(key) not in ours:
                raise SystemExit(f"{path} has the {key} {state.get(key)}, but this run needs {ours[-1]}")
        self.agent.load_state_dict(state["agent"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.optimizer.param_groups[0]["lr"] = self.args.lr
        self.steps, self.curve = state["steps"], state["curve"]
        torch.set_rng_state(state["rng"])
        if state.get("collector") and state["num_envs"] == collector.num_envs:
            collector.load_state_dict(state["collector"])
            self.recent.extend(state["recent"])
        else:
            print(f"{path} does not hold {collector.num_envs} envs, so they begin new episodes.")
            collector.normalizer = shmvec.Normalizer.from_state_dict(state["normalizer"])
            collector.reset(first_seed(self.args.seed, self.steps))
        collector.normalizer.gamma = self.args.gamma


def first_seed(seed, steps, purpose=0):
    """Env i gets this plus i. Hashing keeps runs with neighbouring seeds from sharing envs."""
    return int(np.random.SeedSequence([seed, steps, purpose]).generate_state(1)[0])


def make_collector(args):
    def outlive_sigterm(worker):
        """A scheduler signals every process of a job, and workers must live until their envs are saved."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    return shmvec.RolloutCollector(
        [partial(gym.make, args.env)] * args.num_envs,
        args.horizon,
        seed=first_seed(args.seed, 0),
        groups=args.groups,
        normalizer=shmvec.Normalizer(gamma=args.gamma),
        num_workers=args.num_workers,
        worker_init=None if args.num_workers == 0 else outlive_sigterm,
    )


@contextlib.contextmanager
def stop_requests():
    """A list that gets each SIGINT or SIGTERM, in place of its usual effect. A second Ctrl-C acts at once."""
    received, usual = [], {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def note(number, frame):
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, usual[number])

    try:
        for number in usual:
            signal.signal(number, note)
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def train(trainer, checkpoint, stops):
    """Returns the evaluation that reached the target, if one did."""
    args, saved = trainer.args, time.monotonic()
    with Progress() as progress:
        bar = progress.add_task(args.env, total=args.steps, completed=trainer.steps)
        while trainer.steps < args.steps and not stops:
            trainer.iterate()
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                trainer.save(checkpoint)
                saved = time.monotonic()
            steps, mean = trainer.curve[-1] if trainer.curve else (0, math.nan)
            progress.update(bar, completed=trainer.steps, description=f"{args.env}, return {mean:.0f}")
            promising = args.target is not None and steps == trainer.steps and mean >= args.target
            if promising and (score := trainer.evaluate()) >= args.target:
                return score
    return None


def plot(curve, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.reshape(curve, (-1, 2)).T)
    axes.set(title=title, xlabel="env steps", ylabel="mean return of the latest episodes")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def main(argv=None):
    args = parse_args(argv)
    checkpoint = args.out / "checkpoint.pt"
    if args.resume and not checkpoint.exists():
        raise SystemExit(f"there is no {checkpoint} to resume from")
    if checkpoint.exists() and not (args.resume or args.overwrite):
        raise SystemExit(f"{checkpoint} exists; pass --resume, --overwrite or another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    with make_collector(args) as collector:
        trainer = Trainer(args, collector)
        if args.resume:
            trainer.load(checkpoint)
        first_step = trainer.steps
        with stop_requests() as stops:
            score = train(trainer, checkpoint, stops)
            trainer.save(checkpoint)
        if stops:
            print(f"Stopped after {trainer.steps:,} steps. Go on with --resume.")
            raise SystemExit(128 + stops[0])
        score = trainer.evaluate() if score is None else score

    print(f"mean return {score:.1f} over {args.eval_episodes} episodes, after {trainer.steps:,} steps")
    if total := trainer.seconds.total():
        split = ", ".join(
            f"{part} {trainer.seconds[part] / total:.0%}" for part in ("envs", "policy", "update")
        )
        print(f"{(trainer.steps - first_step) / total:,.0f} steps/s: {split}")
    result = {
        "mean_return": score,
        "steps": trainer.steps,
        "seconds": trainer.seconds,
        "curve": trainer.curve,
    }
    (args.out / "result.json").write_text(json.dumps(result))
    plot(trainer.curve, args.env, args.out / "curve.png")


if __name__ == "__main__":
    main()
