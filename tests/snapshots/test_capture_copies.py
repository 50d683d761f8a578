"""A live env in a factory, or in the result of a call, arrives with its state, or with a warning."""

import ale_py
import gymnasium
import numpy as np
import pytest

import shmvec
from shmvec.server.portable import ServerCodec, TrainerCodec
from tests.snapshots.captured import plain, play

gymnasium.register_envs(ale_py)


class Height(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.qpos = env.unwrapped.data.qpos

    def reward(self, reward):
        return self.qpos[1]


def under_way(env):
    env.reset(seed=0)
    play(env, 5)
    return env


@pytest.mark.parametrize(
    "factory", [lambda: Height(gymnasium.make("Hopper-v5")), lambda: gymnasium.make("ALE/Pong-v5")]
)
def test_an_env_keeps_its_state_on_the_way_to_a_worker_and_back(factory):
    env = under_way(factory())
    action = env.action_space.sample()
    with shmvec.Pool([lambda: env] * 2, num_workers=1) as pool:
        first = pool.call("step", action)
        back = pool.get_attr("unwrapped")[1]
    assert plain(first) == [plain(env.step(action))] * 2
    assert play(back, 5) == play(env.unwrapped, 5)


def test_a_result_keeps_its_state_without_workers():
    with shmvec.Pool([lambda: gymnasium.make("Hopper-v5")], num_workers=0) as pool:
        pool.reset(seed=0)
        (copy,) = pool.get_attr("unwrapped")
        action = np.ones(3, np.float32)
        assert plain(copy.step(action)) == plain(pool.call("step", action)[0])


def test_an_env_that_loses_its_state_is_warned_of_in_the_users_process():
    env = under_way(gymnasium.make("LunarLander-v3"))
    with pytest.warns(UserWarning, match=r"copied without its state.*LunarLander\.world"):
        pool = shmvec.Pool([lambda: env], num_workers=1)
    with pool, pytest.warns(UserWarning, match=r"copied without its state.*LunarLander\.world"):
        pool.get_attr("unwrapped")


def test_each_env_of_a_forked_worker_gets_the_state():
    env = under_way(gymnasium.make("Hopper-v5"))
    action = env.action_space.sample()
    with shmvec.Pool([lambda: env] * 2, num_workers=1, start_method="fork") as pool:
        assert plain(pool.call("step", action)) == [plain(env.step(action))] * 2


def test_an_env_that_cannot_leave_a_server_is_warned_of():
    payload = ServerCodec().dumps(gymnasium.make("CartPole-v1").unwrapped)
    with pytest.warns(UserWarning, match="a CartPoleEnv cannot leave its server"):
        TrainerCodec().loads(payload)
