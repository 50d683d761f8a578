"""PPO learns connect four by playing against itself, and is then tested against random play.

    python examples/self_play.py

One network plays both sides. It needs torch, and PettingZoo with pygame.
"""

import argparse

import numpy as np
import torch
from pettingzoo.classic.connect_four import connect_four
from rich.progress import track
from torch import nn

import shmvec


def parse_args(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=140_000, help="moves to train on")
    parser.add_argument("--num-envs", type=int, default=64)
    parser.add_argument("--horizon", type=int, default=32)
    parser.add_argument("--num-workers", type=int)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--minibatch", type=int, default=256)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--gamma", type=float, default=0.95)
    parser.add_argument("--lam", type=float, default=0.8)
    parser.add_argument("--clip", type=float, default=0.2)
    parser.add_argument("--entropy", type=float, default=0.01)
    parser.add_argument("--eval-games", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def make_env():
    return shmvec.turn_based(connect_four.env())


class Player(nn.Module):
    """It sees the board [6, 7, 2] as the mover does: its own pieces, and then its opponent's."""

    def __init__(self, width=32):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(2, width, 5, padding=2), nn.ReLU(), nn.Conv2d(width, width, (6, 1)), nn.ReLU()
        )
        self.actor, self.critic = nn.Conv2d(width, 1, 1), nn.Linear(7 * width, 1)

    def forward(self, obs):
        """A distribution over the legal moves, and the value [..., 2] of the position for each player."""
        board, mask, mover = (torch.as_tensor(obs[key]) for key in ("observation", "action_mask", "player"))
        columns = self.body(board.reshape(-1, 6, 7, 2).permute(0, 3, 1, 2).float())
        logits = self.actor(columns).reshape(mask.shape).masked_fill(mask == 0, -1e9)
        value = self.critic(columns.flatten(1)).reshape(*mover.shape, 1)
        # One player's gain is the other's loss.
        values = torch.where(mover[..., None] == torch.arange(2), value, -value)
        return torch.distributions.Categorical(logits=logits, validate_args=False), values

    @torch.no_grad()
    def act(self, obs):
        pi, values = self(obs)
        actions = pi.sample()
        return actions, {"log_prob": pi.log_prob(actions), "values": values}


@torch.no_grad()
def estimate(player, rollout, args):
    """Each player's advantages and returns [T, N, 2]. A player's reward counts whoever made the move."""
    values = rollout.extras["values"]
    # A game of connect four is never truncated, but a restart of its worker would do that.
    final_values = np.zeros_like(values)
    if len(rollout.final_index[0]):
        final_values[rollout.final_index] = player(rollout.final_obs)[1]
    return shmvec.gae(
        rollout.rewards,
        values,
        player(rollout.next_obs)[1],
        rollout.terminated,
        rollout.truncated,
        final_values,
        gamma=args.gamma,
        lam=args.lam,
    )


def update(player, optimizer, rollout, args):
    advantages, returns = estimate(player, rollout, args)
    # A move is judged by what it did for the player who made it.
    advantages = np.take_along_axis(advantages, rollout.obs["player"][..., None], axis=2)[..., 0]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    data = rollout.obs | {
        "action": rollout.actions,
        "log_prob": rollout.extras["log_prob"],
        "advantage": advantages,
        "returns": returns,
    }
    data = {key: torch.from_numpy(array).flatten(0, 1) for key, array in data.items()}
    for _ in range(args.epochs):
        for rows in torch.randperm(advantages.size).split(args.minibatch):
            batch = {key: tensor[rows] for key, tensor in data.items()}
            pi, values = player(batch)
            ratio = (pi.log_prob(batch["action"]) - batch["log_prob"]).exp()
            clipped = ratio.clamp(1 - args.clip, 1 + args.clip)
            surrogate = torch.min(ratio * batch["advantage"], clipped * batch["advantage"]).mean()
            value_loss = nn.functional.mse_loss(values, batch["returns"])
            optimizer.zero_grad()
            (value_loss - surrogate - args.entropy * pi.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(player.parameters(), 0.5)
            optimizer.step()


@torch.no_grad()
def win_rate(player, games, seed):
    """The share of games that it wins against random moves, on the plain game. It begins every other one."""
    game, rng, wins = connect_four.env(), np.random.default_rng(seed), 0
    for index in range(games):
        game.reset()
        side = index % 2
        for agent in game.agent_iter():
            obs, reward, terminated, truncated, _ = game.last()
            is_ours = agent == game.possible_agents[side]
            if terminated or truncated:
                wins += is_ours and reward > 0
                game.step(None)
            elif is_ours:
                game.step(player(obs | {"player": side})[0].mode.item())
            else:
                game.step(rng.choice(obs["action_mask"].nonzero()[0]))
    return wins / games


def main(argv=None):
    args = parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    player = Player()
    optimizer = torch.optim.Adam(player.parameters(), args.lr)
    with shmvec.RolloutCollector(
        [make_env] * args.num_envs, args.horizon, seed=args.seed, num_workers=args.num_workers
    ) as collector:
        for _ in track(range(0, args.steps, args.horizon * args.num_envs), "Training"):
            update(player, optimizer, collector.collect(player.act), args)
    wins = win_rate(player, args.eval_games, args.seed)
    print(f"won {wins:.0%} of {args.eval_games} games against random play")
    return wins


if __name__ == "__main__":
    main()
