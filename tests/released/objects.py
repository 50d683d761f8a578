"""The public objects that a user can pickle. Run under release 0.1.0, this wrote objects_0_1_0.pickle."""

import pickle
import sys

import gymnasium as gym
import numpy as np
import torch

import shmvec


def cartpole(context=None):
    return gym.make("CartPole-v1")


class Linear:
    def __init__(self):
        self.theta = np.array([0.0, 0.0, 1.0, 0.0])

    def __call__(self, obs):
        return (obs @ self.theta > 0).astype(int)


def make_objects():
    def policy(obs, context):
        made["context"] = context
        return Linear()(obs)

    made = {"noise": shmvec.OUNoise(sigma=0.5), "normalizer": shmvec.Normalizer(gamma=0.9)}
    made["policy"] = shmvec.torch_policy(torch.nn.Identity(), "logits", columns=[1, 0], deterministic=True)
    with shmvec.Pool([cartpole] * 2, num_workers=0) as pool:
        made["batch"] = pool.reset(seed=0)
    with shmvec.RolloutCollector(
        [cartpole] * 2, 3, normalizer=made["normalizer"], num_workers=0
    ) as collector:
        collector.reset(seed=0)
        made["rollout"] = collector.collect(policy, context=True)
    with shmvec.EpisodeSampler(cartpole, Linear(), max_steps=3, num_workers=0) as sampler:
        made["episodes"] = sampler.sample(2)
    options = {"fragment_length": 4, "max_steps": 3, "observation_filter": "mean_std", "env_config": {"a": 1}}
    with shmvec.WorkerSet(cartpole, Linear(), num_workers=0, **options) as workers:
        made["fragments"] = workers.sample()
        made["records"] = workers.finished_episodes()
        made["env_context"] = workers.foreach_env_with_context(lambda env, context: context)[0][0]
        made["weights"], made["filters"] = workers.local_worker().get_weights(), workers.get_filters()
    return made


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(make_objects()))
