"""An evolution strategy that solves CartPole. Each candidate plays a whole episode inside a worker.

python examples/evolution_strategy.py
"""

import functools

import gymnasium as gym
import numpy as np

import shmvec

PAIRS = 16  # Each direction is tried both ways.
SIGMA = 0.3
LEARNING_RATE = 0.2
GENERATIONS = 60
TEST_EPISODES = 100
SOLVED = 475  # CartPole-v1's threshold, for the mean return of 100 episodes.


def make_env():
    return gym.make("CartPole-v1")


def policy(weights, obs):
    return int(weights @ obs > 0)


def main():
    rng = np.random.default_rng(0)
    theta = np.zeros(4)
    with (
        # All candidates of a generation start alike, so their returns differ only by their weights.
        shmvec.ParameterEvaluator(make_env, seed=0, policy=policy, common_random_numbers=True) as evaluator,
        shmvec.EpisodeSampler(make_env, functools.partial(policy, theta), seed=1) as tester,
    ):
        for generation in range(1, GENERATIONS + 1):
            noise = rng.standard_normal((PAIRS, len(theta)))
            noise = np.concatenate([noise, -noise])  # [2 * PAIRS, 4]
            _, returns, _, _ = evaluator(theta + SIGMA * noise)
            advantages = (returns - returns.mean()) / (returns.std() + 1e-8)
            theta += LEARNING_RATE / SIGMA * advantages @ noise / len(noise)  # In place: `tester` sees it.
            print(f"generation {generation}: mean return {returns.mean():.0f}")

            if np.median(returns) >= SOLVED:
                score = np.mean([episode.rewards.sum() for episode in tester.sample(TEST_EPISODES)])
                if score >= SOLVED:
                    print(f"solved: mean return {score:.1f} over {TEST_EPISODES} episodes")
                    print(f"weights: {theta.tolist()}")
                    return
    raise SystemExit(f"not solved in {GENERATIONS} generations")


if __name__ == "__main__":
    main()
