"""The sampler's context and last infos, and reaching into the envs of a sampler or an evaluator."""

import os
import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from shmvec import EpisodeSampler, OUNoise, ParameterEvaluator, torch_policy
from tests.episodes.episode_envs import FORK, Dice, assert_same_episodes, dice, first_time, vectors
from tests.support import assert_same, eventually


class Doors(gym.Env):
    """One door of five is open. It reuses its info and its mask, and pays `prize` for the open door."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(5)
    prize = 1.0

    def __init__(self, on_step=None):
        self.info, self.on_step = {"mask": np.zeros(5, bool), "taken": []}, on_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.info["taken"].clear()
        self.length = self.np_random.integers(1, 7)
        return self._observe(), self.info

    def step(self, action):
        reward = self.prize * self.info["mask"][action]
        self.info["taken"].append(int(action))
        if self.on_step:
            self.on_step(self)
        return self._observe(), reward, len(self.info["taken"]) == self.length, False, self.info

    def scaled_prize(self, factor, *, plus):
        return factor * self.prize + plus

    def _observe(self):
        self.info["mask"][:] = np.arange(5) == self.np_random.integers(5)
        return np.float32([len(self.info["taken"])])


def open_door(obs, ctx):
    assert (ctx.env_ids, ctx.is_first, len(ctx.infos["taken"])) == (0, obs[0] == 0, obs[0])
    action = ctx.infos["mask"].argmax()
    ctx.infos["mask"][:] = False
    ctx.infos["taken"].append(-1)
    return action


def assert_serial(episodes, prize=1.0, max_steps=None):
    env = Doors()
    for episode in episodes:
        (_, info), over = env.reset(seed=episode.seed), False
        while not (over or len(info["taken"]) == max_steps):
            _, _, over, _, info = env.step(info["mask"].argmax())
        assert_same((episode.actions.tolist(), episode.info), (info["taken"], info))
        assert episode.rewards.tolist() == [prize] * len(episode)


@pytest.mark.parametrize(("workers", "max_steps"), [(0, None), (0, 2), (2, None)])
def test_the_policy_gets_each_info_and_the_episode_keeps_the_last(workers, max_steps):
    options = {"num_workers": workers, "max_steps": max_steps} | FORK
    with EpisodeSampler(Doors, open_door, context=True, **options) as sampler:
        assert_serial(sampler.sample(20), max_steps=max_steps)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_contexts_and_attributes_outlast_a_restart_and_ctrl_c(signal_number, tmp_path):
    trainer = os.getpid()

    def on_step(env):
        if len(env.info["taken"]) == 3 and first_time(tmp_path / "once"):
            os.kill(trainer if signal_number == signal.SIGINT else os.getpid(), signal_number)
            assert eventually((tmp_path / "caught").exists)

    options = {"context": True, "num_workers": 2, "max_restarts": 1} | FORK
    with EpisodeSampler(lambda: Doors(on_step), open_door, **options) as sampler:
        sampler.set_attr("prize", 7.0)
        if signal_number == signal.SIGINT:
            with pytest.raises(KeyboardInterrupt):
                sampler.sample(20)
            (tmp_path / "caught").touch()
        episodes = sampler.sample(20)
        assert sampler.get_attr("prize") == [7.0, 7.0]
        assert sampler.call("scaled_prize", 2, plus=1, env_ids=1) == [15.0]
        assert sampler.stats()["restarts"] == (signal_number == signal.SIGKILL)
    assert_serial(episodes, prize=7.0)
    with EpisodeSampler(Doors, open_door, context=True, num_workers=0) as serial:
        serial.set_attr("prize", 7.0)
        assert_same_episodes(episodes, serial.sample(20))


def test_an_evaluators_attributes_reach_every_env_and_a_replacement():
    options = {"num_envs": 3, "num_workers": 2, "max_restarts": 1} | FORK
    with ParameterEvaluator(dice(vectors(1)), policy=lambda params, obs: params, **options) as evaluator:
        evaluator.set_attr("length", 11)
        os.kill(evaluator.worker_pids[0], signal.SIGKILL)
        assert evaluator(np.ones((8, 1)))[1].tolist() == [33] * 8
        assert evaluator.get_attr("length") == [11] * 3
        assert evaluator.call("get_wrapper_attr", "length", env_ids=[2, 0]) == [11, 11]
        assert evaluator.stats()["restarts"] == 1
        with pytest.raises(AttributeError, match="lenght"):
            evaluator.get_attr("lenght")


def test_a_module_gets_a_tensor_and_the_context_but_torch_policy_is_refused():
    class Masked(torch.nn.Linear):
        def forward(self, obs, ctx):
            return super().forward(obs).masked_fill(~torch.from_numpy(ctx.infos["mask"]), -torch.inf).argmax()

    with EpisodeSampler(Doors, Masked(1, 5).double(), context=True, num_workers=0) as sampler:
        assert_serial(sampler.sample(4))
        sampler.policy = torch_policy(torch.nn.Linear(1, 5), "logits")
        with pytest.raises(TypeError, match="applies no action mask"):
            sampler.sample(1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:Episode.info leaves out")
def test_an_info_that_cannot_be_pickled_costs_no_episode(workers):
    env_fn = dice(on_step=lambda env, action: env.info.update(lock=[threading.Lock()]))
    with EpisodeSampler(env_fn, lambda obs: 1, num_workers=workers, **FORK) as sampler:
        (episode,) = sampler.sample(1)
        assert (sorted(episode.info), episode.info["seed"]) == (["action", "context", "seed"], episode.seed)
        if not workers:
            with pytest.warns(RuntimeWarning, match="leaves out 'lock', which cannot be pickled"):
                sampler.sample(1)


@pytest.mark.parametrize("noise", [None, OUNoise()])
def test_play_n_episodes_ignores_epsilon_on_a_continuous_env(noise):
    def play(epsilon):
        with EpisodeSampler(dice(vectors()), lambda obs: obs[:3], noise=noise, num_workers=0) as sampler:
            return sampler.play_n_episodes(3, epsilon)

    assert_same(play(0.5), play(None))
    with pytest.raises(ValueError, match="epsilon must be"):
        play(2)


def test_play_n_episodes_explores_on_a_discrete_env():
    with EpisodeSampler(Dice, lambda obs: 1, num_workers=0) as sampler:
        assert len(np.unique(np.concatenate(sampler.play_n_episodes(5, 1)[1]))) > 5
