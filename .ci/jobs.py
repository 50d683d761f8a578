"""A short job for each extra, which uses only what that extra installs. `installs` runs them."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import gymnasium as gym
import numpy as np
import threadpoolctl

import shmvec


def cartpole(context=None):
    return gym.make("CartPole-v1")


def lean(obs):
    return (obs[:, 2] > 0).astype(int)


class Camera(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, True, False, {"seen": "all"}

    def blas_threads(self):
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


def command(*words):
    subprocess.run([Path(sys.executable).with_name("shmvec"), *words], check=True, stdout=subprocess.DEVNULL)


def every_install():
    """An extra may bring another numpy, whose BLAS threadpoolctl must still find."""
    with shmvec.ShmVectorEnv([Camera] * 2, num_workers=1) as envs:
        assert list(envs.call("blas_threads")) == [{1}, {1}]


def core():
    command("check", "CartPole-v1", "--steps", "50")
    env_fns, normalizer = [shmvec.CompiledEnv.builtin("shmvec/CartPole-v1")] * 4, shmvec.Normalizer()
    with shmvec.RolloutCollector(env_fns, 8, normalizer=normalizer, num_workers=1) as collector:
        assert collector.collect(lean).raw_rewards.sum() == 32
    normalizer.save("normalizer.json")
    assert shmvec.Normalizer.load("normalizer.json").state_dict() == normalizer.state_dict()


def minari():
    from minari import MinariDataset

    options = {"num_workers": 0, "fragment_length": 1, "output": "camera-v0"}
    with shmvec.WorkerSet(lambda context: Camera(), lambda obs: [0], **options) as workers:
        (fragment,) = workers.sample()
    (episode,) = shmvec.DatasetReader("camera-v0")
    assert (episode.obs == fragment.obs).all() and episode.infos == [{"seen": "all"}]
    assert (MinariDataset("camera-v0/data")[0].observations[0] == fragment.obs[0]).all()


def pettingzoo():
    from pettingzoo import ParallelEnv

    class Pair(ParallelEnv):
        metadata, possible_agents, render_mode = {}, ["a", "b"], None

        def observation_space(self, agent):
            return gym.spaces.Discrete(3)

        action_space = observation_space

        def reset(self, seed=None, options=None):
            self.agents = ["a", "b"]
            return {"a": 0, "b": 0}, {"a": {}, "b": {}}

        def step(self, actions):
            no = {"a": False, "b": False}
            return actions, {"a": 1.0, "b": 2.0}, no, no, {"a": {}, "b": {}}

    with shmvec.MultiAgentVecEnv([Pair] * 2, num_workers=1) as envs:
        envs.reset(seed=0)
        obs, rewards, *_ = envs.step({"a": np.array([1, 2]), "b": np.array([0, 1])})
    assert obs["a"].tolist() == [1, 2] and rewards["b"].tolist() == [2, 2]


def plot():
    command("bench", "CartPole-v1", "--num-envs", "2", "--seconds", "0.5", "--plot", "speed.png")
    assert Path("speed.png").read_bytes().startswith(b"\x89PNG")


def ray():
    with shmvec.WorkerSet(cartpole, lean, num_workers=1, backend="ray", fragment_length=8) as workers:
        assert [len(fragment) for fragment in workers.sample()] == [8]


def sb3():
    from stable_baselines3 import PPO

    with shmvec.ShmVecEnv([cartpole] * 2, num_workers=1) as envs:
        assert PPO("MlpPolicy", envs, n_steps=32, n_epochs=1).learn(64).num_timesteps == 64


def tianshou():
    envs = shmvec.TianshouVecEnv([cartpole] * 2, num_workers=1)
    obs, _ = envs.reset()
    assert envs.step(lean(obs))[1].tolist() == [1, 1]
    envs.close()


def torch():
    from torch import nn

    policy = shmvec.torch_policy(nn.Linear(4, 2), "logits")
    with shmvec.EpisodeSampler(cartpole, policy, max_steps=5, num_workers=1) as sampler:
        assert [len(episode) for episode in sampler.sample(2)] == [5, 5]


if __name__ == "__main__":
    if (job := globals().get(sys.argv[1])) is None:
        sys.exit(f"the extra {sys.argv[1]!r} has no job; add a function of that name to {__file__}")
    print(*(f"{name} {metadata.version(name)}" for name in ("gymnasium", "numba", "numpy")), sep=", ")
    every_install()
    job()
