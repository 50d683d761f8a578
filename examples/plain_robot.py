"""Random search for a controller of a hand-written env, with a curriculum. No Gymnasium in sight.

Run it with `python examples/plain_robot.py`.
"""

from functools import partial

import numpy as np

import shmvec

NUM_ENVS, HORIZON, GENERATIONS = 32, 40, 30


class Puck:
    """Pushed around a plane, it should move at a commanded velocity."""

    obs_dim, act_dim = 4, 2
    task, command_scale = "track velocity", 1.0

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        angle = self.rng.uniform(0, 2 * np.pi)
        self.heading, self.velocity, self.t = np.array([np.cos(angle), np.sin(angle)]), np.zeros(2), 0
        return np.concatenate([self.velocity, self.command_scale * self.heading])

    def step(self, action):
        command = self.command_scale * self.heading
        self.velocity = 0.8 * self.velocity + 0.2 * np.clip(action, -3, 3)
        self.t += 1
        error = np.linalg.norm(self.velocity - command) / self.command_scale
        return np.concatenate([self.velocity, command]), -error, False, self.t == HORIZON, {}


rng = np.random.default_rng(0)
with shmvec.PlainVecEnv([partial(Puck, seed) for seed in range(NUM_ENVS)]) as envs:
    print(f"{envs.n} envs, task: {envs.get_attr('task')[0]}")
    mean = np.zeros((envs.act_dim, envs.obs_dim))
    obs = envs.reset()  # [N, obs_dim]
    for generation in range(GENERATIONS):
        envs.set_attr("command_scale", 0.5 + generation / GENERATIONS)
        gains = mean + 0.9**generation * rng.normal(size=(envs.n, *mean.shape))  # A controller for each env.
        returns = np.zeros(envs.n)
        for _ in range(HORIZON):  # Envs reset themselves at the time limit, where `final` has their last obs.
            obs, rewards, terminated, truncated, final = envs.step(np.einsum("nao,no->na", gains, obs))
            returns += rewards
        mean = gains[np.argsort(returns)[-8:]].mean(0)
        if generation in (0, GENERATIONS - 1):
            speed = np.mean([np.linalg.norm(last[:2]) for last in final.values()])
            print(f"generation {generation}: error {-returns.mean() / HORIZON:.2f}, final speed {speed:.2f}")
