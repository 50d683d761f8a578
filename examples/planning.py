"""Random shooting on Pendulum: before each real step, copies of the env try many plans, and the best wins.

python examples/planning.py
"""

import gymnasium as gym
import numpy as np

import shmvec

PLANS = 32
HORIZON = 15
STEPS = 100
REAL, COPIES = 0, np.arange(1, PLANS + 1)


def make_env():
    return gym.make("Pendulum-v1")


def random_plans(rng):
    """Torques [HORIZON, PLANS, 1]. Each is held for five steps, which is long enough to swing the pole."""
    return rng.uniform(-2, 2, (HORIZON // 5, PLANS, 1)).repeat(5, axis=0)


def plan(pool, rng):
    pool.copy_env(REAL, COPIES)
    plans = random_plans(rng)
    returns = sum(pool.step(actions, COPIES).rewards for actions in plans)
    return plans[0, np.argmax(returns)]


def play(pool, act):
    return sum(pool.step([act()], REAL).rewards.item() for _ in range(STEPS))


def main():
    rng = np.random.default_rng(0)
    with shmvec.Pool([make_env] * (1 + PLANS)) as pool:
        pool.reset(seed=0)
        start = pool.state_dict(REAL)
        print(f"planning: {play(pool, lambda: plan(pool, rng)):.0f}")
        pool.load_state_dict(start, REAL)  # So that random play has the same start.
        print(f"random play: {play(pool, lambda: rng.uniform(-2, 2, 1)):.0f}")


if __name__ == "__main__":
    main()
