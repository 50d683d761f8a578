"""An rsl-rl `VecEnv` on shmvec, and a short run of rsl-rl's PPO on it. It needs rsl-rl-lib.

Copy this file and import `RslRlEnv`, or run it:

    python examples/rsl_rl_env.py
"""

import argparse
import time
from contextlib import closing

import gymnasium as gym
import numpy as np
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import shmvec


class RslRlEnv(VecEnv):
    """N envs with a Box of actions, for rsl-rl's runners. They are reset here, and in the step that ends one.

    Each key of a Dict observation is an observation group, and any other observation is the group "policy".
    Groups are float32. Actions are not clipped. An env may put `{name: number}` in `info["log"]` and
    `{tag: image}` in `info["images"]`, and the runner logs them.

    Args:
        env_fns: A function for each env, which builds it in a worker.
        max_episode_length: The time limit, or a tensor [N] of them. An env's own limit applies too.
        seed: Env i is first reset with `seed + i`.
        device: Where the tensors are.
        cfg: What the runner logs as the env's configuration.
        step_dt: The seconds that a step simulates, by which RND scales its weight.
        **options: `num_workers`, `max_restarts` and the other options of `shmvec.Pool`.

    Attributes:
        episode_length_buf: int64 [N]: the steps of each episode so far. An episode is cut when this reaches
            `max_episode_length`, so assigning to it, or into it, staggers the time limits.
        pool: The `shmvec.Pool`, for `call`, `get_attr`, `set_attr` and `stats`.
    """

    def __init__(
        self, env_fns, max_episode_length, *, seed=None, device="cpu", cfg=None, step_dt=1.0, **options
    ):
        self.pool = pool = shmvec.Pool(env_fns, autoreset_mode="SameStep", **options)
        if not isinstance(pool.action_space, gym.spaces.Box):
            pool.close()
            raise TypeError(f"rsl-rl needs a Box of actions, but the envs have {pool.action_space}")
        self._action_shape = pool.action_space.shape
        self.num_envs, self.num_actions = pool.num_envs, gym.spaces.flatdim(pool.action_space)
        self.device, self.cfg, self.step_dt = device, cfg or {}, step_dt
        self.max_episode_length = max_episode_length
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long, device=device)
        self._obs = self._tensors(_groups(pool.reset(seed).obs))

    @property
    def unwrapped(self):
        return self

    def get_observations(self):
        return self._obs

    def step(self, actions):
        """Take actions [N, num_actions]. Returns observations, rewards [N], dones [N] and extras."""
        batch = self.pool.step(actions.reshape(len(actions), *self._action_shape))
        obs, ended = _groups(batch.obs), batch.terminated | batch.truncated
        infos = [batch.infos, batch.infos.get("final_info", {})]
        self.episode_length_buf += 1
        dones = ended | (self.episode_length_buf >= self.max_episode_length).cpu().numpy()

        final_obs = {name: rows.copy() for name, rows in obs.items()} if dones.any() else obs
        for env in np.flatnonzero(ended):
            for name, value in _groups(batch.infos["final_obs"][env]).items():
                final_obs[name][env] = value
        if (cut := np.flatnonzero(dones & ~ended)).size:  # These envs know nothing of the time limit.
            first = self.pool.reset(env_ids=cut)
            infos.append(first.infos)
            for name, rows in _groups(first.obs).items():
                obs[name][cut] = rows

        extras = {
            "time_outs": self._tensor(dones & ~batch.terminated, torch.bool),
            "final_obs": self._tensors(final_obs),
            "log": {name: self._tensor(values) for name, values in _reported(infos, "log").items()},
            "images": {tag: torch.as_tensor(all_[0]) for tag, all_ in _reported(infos, "images").items()},
        }
        self._obs, dones = self._tensors(obs), self._tensor(dones, torch.bool)
        self.episode_length_buf[dones] = 0
        return self._obs, self._tensor(batch.rewards), dones, extras

    def close(self):
        self.pool.close()

    def _tensor(self, values, dtype=torch.float32):
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def _tensors(self, groups):
        """rsl-rl's models need a feature axis, which a group of scalars lacks."""
        tensors = {name: self._tensor(x if x.ndim > 1 else x[:, None]) for name, x in groups.items()}
        return TensorDict(tensors, batch_size=[self.num_envs], device=self.device)


def _groups(obs):
    return obs if isinstance(obs, dict) else {"policy": obs}


def _reported(batches_of_infos, key):
    """For each name in `info[key]`, an array of the values of the envs that gave it."""
    found = {}
    for infos in batches_of_infos:
        columns = infos.get(key, {})
        for name, column in columns.items():
            if f"_{name}" in columns:  # Or it is itself a mask.
                found.setdefault(name, []).extend(column[columns[f"_{name}"]])
    return {name: np.array(values) for name, values in found.items()}


def train_config():
    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "obs_normalization": True}
    return {
        "algorithm": {"class_name": "PPO", "entropy_coef": 0.0},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "num_steps_per_env": 24,
        "save_interval": 100,
    }


def mean_reward(env, policy):
    """The reward of a step, over as many steps as the longest episode has."""
    with torch.inference_mode():
        steps = (env.step(policy(env.get_observations())) for _ in range(env.max_episode_length))
        return torch.stack([rewards for _, rewards, _, _ in steps]).mean().item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", default=time.strftime("runs/rsl-rl-%Y%m%d-%H%M%S"), help="the log's folder")
    parser.add_argument("--iterations", type=int, default=60, help="of 24 steps of each env (default: 60)")
    parser.add_argument("--num-envs", type=int, default=64, help="(default: 64)")
    parser.add_argument("--num-workers", type=int, help="by default, one for each core")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # A network this small gains nothing from more, and the workers need the cores.

    env_fns = [lambda: gym.make("Reacher-v5")] * args.num_envs
    with closing(RslRlEnv(env_fns, max_episode_length=50, seed=0, num_workers=args.num_workers)) as env:
        runner = OnPolicyRunner(env, train_config(), log_dir=args.out)
        runner.learn(args.iterations, init_at_random_ep_len=True)
        reward = mean_reward(env, runner.get_inference_policy())
    print(f"mean reward of a step: {reward:.3f}")


if __name__ == "__main__":
    main()
