from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from rsl_rl.runners import OffPolicyRunner, OnPolicyRunner

from examples import rsl_rl_env
from examples.rsl_rl_env import RslRlEnv
from tests.examples.logs import scalars


class Walker(gym.Env):
    """Falls in step `falls`, and logs then. It has two observation groups, one of them a scalar."""

    observation_space = spaces.Dict(policy=spaces.Box(-99, 99, (2,), np.float64), t=spaces.Discrete(99))
    action_space = spaces.Box(-1, 1, (1, 2))

    def __init__(self, falls=None):
        self.falls = falls

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.normal(size=2), 0
        return {"policy": self.x, "t": 0}, {"log": {"resets": 1}}

    def step(self, action):
        assert action.shape == (1, 2)
        self.x, self.t = self.x + action[0], self.t + 1
        fell = self.t == self.falls
        info = {"log": {"fell/at": self.t}, "images": {"view": np.ones((2, 2, 3), np.uint8)}} if fell else {}
        return {"policy": self.x, "t": self.t}, self.x[0], fell, False, info


def assert_row(groups, env, obs):
    assert groups["policy"][env].tolist() == np.float32(obs["policy"]).tolist()
    assert groups["t"][env].tolist() == [obs["t"]]


@pytest.mark.parametrize("limit", [4, torch.tensor([4, 4, 5, 9])])
def test_equals_a_serial_run_with_time_limits(limit):
    env_fns = [Walker, partial(Walker, 4), partial(Walker, 3), lambda: gym.wrappers.TimeLimit(Walker(), 2)]
    serial = [
        gym.wrappers.TimeLimit(make(), int(n)) for make, n in zip(env_fns, limit * torch.ones(4), strict=True)
    ]
    with closing(RslRlEnv(env_fns, limit, seed=5, num_workers=0)) as envs:
        assert (envs.num_envs, envs.num_actions) == (4, 2)
        for i, env in enumerate(serial):
            assert_row(envs.get_observations(), i, env.reset(seed=5 + i)[0])
        for actions in torch.randn(13, 4, 2):
            held = envs.get_observations()
            before = held.clone()
            obs, rewards, dones, extras = envs.step(actions)
            assert (held == before).all() and obs is envs.get_observations()
            logs = {}
            for i, env in enumerate(serial):
                want, reward, terminated, truncated, info = env.step(actions[i : i + 1].numpy())
                assert (rewards[i], dones[i]) == (np.float32(reward), terminated or truncated)
                assert extras["time_outs"][i] == (truncated and not terminated)
                assert_row(extras["final_obs"], i, want)
                given = info.get("log", {})
                if terminated or truncated:
                    want, info = env.reset()
                    given |= info["log"]
                assert_row(obs, i, want)
                assert envs.episode_length_buf[i] == want["t"]
                for name, value in given.items():
                    logs.setdefault(name, []).append(value)
            assert {name: values.tolist() for name, values in extras["log"].items()} == logs


def test_the_runner_staggers_the_time_limits_and_logs(tmp_path):
    torch.manual_seed(0)
    with closing(RslRlEnv([Walker] * 15 + [partial(Walker, 2)], 20, num_workers=0)) as envs:
        config = rsl_rl_env.train_config()
        config["algorithm"]["num_learning_epochs"] = 1
        runner = OnPolicyRunner(envs, config, log_dir=str(tmp_path))
        runner.learn(0, init_at_random_ep_len=True)
        left = (20 - envs.episode_length_buf[:15]).tolist()
        time_outs = torch.stack([envs.step(torch.zeros(16, 2))[3]["time_outs"] for _ in range(40)])
        assert len(set(left)) > 5
        assert [(time_outs[:, i].nonzero()[:, 0] + 1).tolist() for i in range(15)] == [
            [n, n + 20] for n in left
        ]
        runner.learn(1)
    assert scalars(tmp_path)["fell/at"] == {0: 2}
    assert b"view" in b"".join(path.read_bytes() for path in tmp_path.glob("events*"))


def test_sac_trains():
    config = rsl_rl_env.train_config()
    config["algorithm"] = {
        "class_name": "SAC",
        "num_updates": 2,
        "batch_size": 8,
        "num_warmup_transitions": 8,
        "replay_buffer_capacity": 1000,
    }
    config["actor"]["distribution_cfg"] = {"class_name": "SquashedGaussianDistribution"}
    config["critic"]["class_name"] = "QMLPModel"
    with closing(RslRlEnv([Walker, partial(Walker, 3)], 5, num_workers=0)) as envs:
        runner = OffPolicyRunner(envs, config)
        runner.learn(2)
    assert runner.alg.num_critic_updates > 0


def test_discrete_actions_are_refused():
    with pytest.raises(TypeError, match=r"needs a Box of actions, but the envs have Discrete\(2\)"):
        RslRlEnv([lambda: gym.make("CartPole-v1")], 10, num_workers=0)


def test_main_trains(tmp_path, capsys):
    rsl_rl_env.main([f"--out={tmp_path}", "--iterations=3", "--num-envs=4", "--num-workers=0"])
    assert "mean reward of a step: -0." in capsys.readouterr().out
    assert (tmp_path / "model_2.pt").exists()
