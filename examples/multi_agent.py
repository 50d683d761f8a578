"""Play MPE's speaker and listener in 8 envs at once. The two agents have different spaces.

The speaker sees which landmark is the goal and can only talk; the listener moves and can only hear.
"""

import numpy as np
from mpe2 import simple_speaker_listener_v4

from shmvec import MultiAgentVecEnv

N, T = 8, 25


def scripted(obs):
    goal = obs["speaker_0"].argmax(axis=1)  # [N]: the speaker sees the goal's colour.
    listener = obs["listener_0"]  # [N, 11]: velocity, three landmarks' offsets, the message.
    velocity, offsets, heard = listener[:, :2], listener[:, 2:8].reshape(N, 3, 2), listener[:, 8:]
    x, y = (offsets[np.arange(N), heard.argmax(axis=1)] - 0.3 * velocity).T
    move = 1 + np.argmax([-x, x, -y, y], axis=0)  # Left, right, down, up.
    return {"speaker_0": goal, "listener_0": move}


def mean_return(envs, policy):
    obs, _ = envs.reset(seed=0)
    returns = np.zeros(N)
    for _ in range(T):
        obs, rewards, _, _, _ = envs.step(policy(obs))
        returns += rewards["listener_0"]
    return returns.mean()


with MultiAgentVecEnv([lambda: simple_speaker_listener_v4.parallel_env(max_cycles=T)] * N) as envs:
    silent = mean_return(envs, lambda obs: scripted(obs) | {"speaker_0": np.zeros(N, int)})
    talking = mean_return(envs, scripted)

print(f"mean return: {silent:.1f} if the speaker always says the same, {talking:.1f} if it names the goal")
