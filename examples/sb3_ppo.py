"""Train Stable-Baselines3's PPO on CartPole, with ShmVecEnv where SubprocVecEnv would stand."""

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

from shmvec import ShmVecEnv

torch.set_num_threads(1)  # A network this small gains nothing from more, and the workers need the cores.

# VecMonitor does in this process what Monitor would do in each env, so the workers never load torch.
with ShmVecEnv([lambda: gym.make("CartPole-v1")] * 32) as envs:
    monitored = VecMonitor(envs)
    model = PPO("MlpPolicy", monitored, n_steps=32, batch_size=256, learning_rate=2e-3, seed=0, device="cpu")
    before, _ = evaluate_policy(model, monitored, n_eval_episodes=32, deterministic=False)
    model.learn(total_timesteps=12_000)
    after, _ = evaluate_policy(model, monitored, n_eval_episodes=32, deterministic=False)

print(f"mean return: {before:.0f} before training, {after:.0f} after")
