"""Q-learning with DreamerV3's collection loop: a policy, a Driver, and callbacks that see each transition.

Run it with `python examples/driver.py`. It needs `pip install elements`.
"""

import elements
import numpy as np

import shmvec

CELLS, TIME_LIMIT = 6, 40
GAMMA, LEARNING_RATE = 0.9, 0.5


class Corridor:
    """An env in embodied's dialect. The reward lies at the far end, five steps to the right."""

    obs_space = {
        "cell": elements.Space(np.int32, (), 0, CELLS),
        "reward": elements.Space(np.float32),
        "is_first": elements.Space(bool),
        "is_last": elements.Space(bool),
        "is_terminal": elements.Space(bool),
    }
    act_space = {"move": elements.Space(np.int32, (), 0, 2), "reset": elements.Space(bool)}

    def step(self, action):
        if action["reset"]:
            self.cell = self.t = 0
        else:
            self.cell, self.t = max(0, self.cell + (1 if action["move"] else -1)), self.t + 1
        arrived = self.cell == CELLS - 1
        return {
            "cell": self.cell,
            "reward": float(arrived),
            "is_first": self.t == 0,
            "is_last": arrived or self.t == TIME_LIMIT,
            "is_terminal": arrived,
            "log/length": self.t,
        }


rng = np.random.default_rng(0)
q = np.zeros((CELLS, 2))
previous, lengths = {}, []


def explore(carry, obs):
    return carry, {"move": rng.integers(2, size=len(obs["cell"]))}, {}


def exploit(carry, obs):
    values = q[obs["cell"]]  # [N, 2]
    return carry, {"move": values.argmax(1)}, {"value": values.max(1)}


def learn(transition, env):
    if not transition["is_first"]:
        target = transition["reward"] + GAMMA * q[transition["cell"]].max() * (not transition["is_terminal"])
        entry = previous[env]["cell"], previous[env]["move"]
        q[entry] += LEARNING_RATE * (target - q[entry])
    previous[env] = transition  # Safe to keep: no later step changes it.


def log(transition, env):
    if transition["is_last"]:
        lengths.append(transition["log/length"])


with shmvec.Driver([Corridor] * 8) as driver:
    driver.on_step(learn)
    driver.on_step(log)
    for policy in explore, exploit:
        driver.reset()
        lengths.clear()
        driver(policy, episodes=100)
        print(f"{policy.__name__}: {np.mean(lengths):.1f} steps an episode")
