"""Stable-Baselines3's algorithms and wrappers on ShmVecEnv."""

import contextlib
from functools import partial

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize, VecVideoRecorder

from shmvec import ShmVecEnv
from tests.support import assert_same
from tests.vector.sb3_envs import Busy, Masked, point_maze

ON_POLICY = {"seed": 3, "device": "cpu", "n_steps": 32, "batch_size": 32, "n_epochs": 2}
TWO_UPDATES = 2 * 3 * ON_POLICY["n_steps"]  # The second learns from actions that the first has changed.
OFF_POLICY = {"seed": 3, "device": "cpu", "buffer_size": 1000, "learning_starts": 60, "batch_size": 16}

pendulum = partial(gym.make, "Pendulum-v1", max_episode_steps=11)


@pytest.fixture(autouse=True)
def one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def weights(model):
    return {name: tensor.numpy().copy() for name, tensor in model.policy.state_dict().items()}


def assert_learns_alike(make_env, make_model, steps):
    make_env().close()  # Or each forked worker would import its libraries.
    learnt = []
    for cls in partial(ShmVecEnv, num_workers=2), SubprocVecEnv:
        with contextlib.closing(cls([make_env] * 3, "fork")) as envs:
            model = make_model(envs)
            before = weights(model)
            learnt.append(weights(model.learn(steps)))
        assert any((before[name] != learnt[-1][name]).any() for name in before)
    assert_same(*learnt)


@pytest.mark.parametrize("make_env", [partial(gym.make, "CartPole-v1", max_episode_steps=15), pendulum])
def test_ppo_learns_the_same_weights(make_env):
    assert_learns_alike(make_env, lambda envs: PPO("MlpPolicy", envs, **ON_POLICY), TWO_UPDATES)


def test_ppo_learns_the_same_weights_through_normalisation_and_stacking():
    assert_learns_alike(
        pendulum,
        lambda envs: PPO("MlpPolicy", VecFrameStack(VecNormalize(envs), 3), **ON_POLICY),
        TWO_UPDATES,
    )


def test_ppo_learns_the_same_weights_from_images():
    """These are large enough to be lent, not copied, and SB3 stores each a step after it came."""

    def make_env():
        env = gym.wrappers.TransformAction(
            Busy(), lambda push: {"push": push, "cell": 1}, Busy.action_space["push"]
        )
        return gym.wrappers.FilterObservation(env, ["image", "pos"])

    options = ON_POLICY | {"n_steps": 8, "batch_size": 24, "n_epochs": 1}
    assert_learns_alike(make_env, lambda envs: PPO("MultiInputPolicy", envs, **options), 48)


def test_sac_learns_the_same_weights():
    assert_learns_alike(pendulum, lambda envs: SAC("MlpPolicy", envs, **OFF_POLICY), 105)


def test_her_learns_the_same_weights():
    options = OFF_POLICY | {"replay_buffer_kwargs": {"copy_info_dict": True}}
    assert_learns_alike(
        point_maze,
        lambda envs: SAC("MultiInputPolicy", envs, replay_buffer_class=HerReplayBuffer, **options),
        90,
    )


def test_maskable_ppo_learns_the_same_weights():
    assert_learns_alike(Masked, lambda envs: MaskablePPO("MlpPolicy", envs, **ON_POLICY), TWO_UPDATES)


def test_make_vec_env_monitors_and_records_at_the_envs_frame_rate(tmp_path):
    options = {"num_workers": 1, "start_method": "fork"}  # A clean interpreter would load torch, for Monitor.
    with make_vec_env("CartPole-v1", 2, 5, vec_env_cls=ShmVecEnv, vec_env_kwargs=options) as envs:
        assert envs.env_is_wrapped(Monitor) == [True, True]
        video = VecVideoRecorder(envs, str(tmp_path), lambda step: step == 0, video_length=4)
        assert_same(video.reset()[1], gym.make("CartPole-v1").reset(seed=6)[0])
        assert envs.render().shape == (800, 600, 3)
        steps = [video.step(np.zeros(2, int)) for _ in range(12)]
        video.close()
    first_end = next(index for index, step in enumerate(steps) if step[2][0])
    assert steps[first_end][3][0]["episode"]["l"] == first_end + 1
    (path,) = tmp_path.glob("*.mp4")
    with contextlib.closing(imageio_ffmpeg.read_frames(str(path))) as frames:
        assert next(frames)["fps"] == 50
