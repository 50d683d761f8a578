"""Trains a linear CartPole policy with REINFORCE on a WorkerSet.

python examples/worker_set.py --backend local
python examples/worker_set.py --backend ray      # The same numbers, from Ray actors.
"""

import argparse

import gymnasium as gym
import numpy as np

from shmvec import Fragment, WorkerSet

GAMMA, LEARNING_RATE, SOLVED = 0.99, 0.4, 475


class Policy:
    """Pushes right with probability sigmoid(obs . theta). Each worker builds its own from the spaces."""

    def __init__(self, observation_space, action_space):
        self.theta = np.zeros(observation_space.shape)

    def __call__(self, obs):  # [N, 4] -> [N], and the extras
        right = 1 / (1 + np.exp(-obs @ self.theta))
        return np.random.random(len(obs)) < right, {"right": right}


def add_returns(worker, fragment):
    """Runs in the workers, on whole episodes."""
    returns, following = np.zeros(len(fragment)), 0.0
    for t in reversed(range(len(fragment))):
        if fragment.terminated[t] or fragment.truncated[t]:
            following = 0.0
        returns[t] = following = fragment.rewards[t] + GAMMA * following
    fragment.extras["returns"] = returns


def main():
    parser = argparse.ArgumentParser(description="REINFORCE on a WorkerSet")
    parser.add_argument("--backend", choices=["local", "ray"], default="local")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--iterations", type=int, default=60)
    args = parser.parse_args()

    with WorkerSet(
        lambda context: gym.make("CartPole-v1"),
        Policy,
        num_workers=args.workers,
        backend=args.backend,
        envs_per_worker=8,
        fragment_length=100,
        batch_mode="complete_episodes",
        observation_filter="mean_std",
        callbacks={"postprocess_fragment": add_returns},
    ) as workers:
        policy = workers.local_worker().get_policy()
        for iteration in range(args.iterations):
            batch = Fragment.concat(workers.sample())  # [T, ...], T being the steps of all envs
            score = np.mean([episode.total_reward for episode in workers.finished_episodes()])
            print(f"iteration {iteration}  weights {batch.weights_version}  return {score:.1f}")
            if score >= SOLVED:
                print("solved")
                break
            advantages = batch.extras["returns"] - batch.extras["returns"].mean()
            gradient = (advantages * (batch.actions - batch.extras["right"])) @ batch.obs
            policy.theta += LEARNING_RATE * gradient / np.linalg.norm(gradient)
            workers.sync_weights()


if __name__ == "__main__":
    main()
