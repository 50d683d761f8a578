"""The envs of gym 0.26.2 and crafter, each against the same envs stepped one by one."""

from functools import partial

import crafter
import gym
import gymnasium
import numpy as np
import pytest

import shmvec
from shmvec.envs.foreign import as_space
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def make(env_id):
    return gym.make(env_id, max_episode_steps=15, disable_env_checker=True)


class AsGym21(gym.Wrapper):
    """The API of gym 0.21, with gym's own translation of the flags."""

    next_seed = None

    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        seed, self.next_seed = self.next_seed, None
        return self.env.reset(seed=seed)[0]

    def step(self, action):
        return gym.utils.step_api_compatibility.convert_to_done_step_api(self.env.step(action))


def test_gym_matches_a_serial_run_under_both_apis():
    fns = [partial(make, "CartPole-v1"), lambda: gym.Wrapper(AsGym21(make("CartPole-v1")))]
    serial = [make("CartPole-v1") for _ in fns]
    endings = set()
    with shmvec.ShmVectorEnv(fns, num_workers=2) as envs:
        assert envs.get_attr("spec")[0].id == "CartPole-v1"
        firsts = [env.reset(seed=3 + index)[0] for index, env in enumerate(serial)]
        assert_same(envs.reset(seed=3)[0], np.array(firsts))
        for actions in np.random.default_rng(0).integers(2, size=(300, 2)):
            obs, rewards, terminated, truncated, infos = envs.step(actions)
            for index, env in enumerate(serial):
                seen, reward, ended, cut, _ = env.step(actions[index])
                cut = cut and (index == 0 or not ended)  # The older API cannot say both.
                assert (rewards[index], terminated[index], truncated[index]) == (reward, ended, cut)
                if ended or cut:
                    endings.add((index, ended))
                    assert_same(infos["final_observation"][index], seen)
                    seen = env.reset()[0]
                assert_same(obs[index], seen)
    assert len(endings) == 4


def test_every_space_of_gym_converts():
    def build(spaces):
        parts = [spaces.MultiBinary(3), spaces.MultiDiscrete([2, 3]), spaces.Discrete(4, start=-1)]
        return spaces.Dict(z=spaces.Tuple(parts), a=spaces.Box(0, np.array([1, 2]), (2,), np.int16))

    assert as_space(build(gym.spaces), "space") == build(gymnasium.spaces)
    for unsized in gym.spaces.Text(5), gym.spaces.Sequence(gym.spaces.Discrete(2)):
        converted = as_space(unsized, "space")
        assert converted.sample() in unsized and 1.5 not in converted


def test_crafter_matches_a_serial_run():
    # From its tenth step on, crafter picks creatures out of a set, whose order differs from run to run.
    make_crafter = partial(crafter.Env, area=(16, 16), length=9, seed=1)
    with shmvec.ShmVectorEnv([make_crafter], num_workers=1) as envs:
        envs.reset_async()
        serial = make_crafter()
        assert_same(serial.reset(), envs.reset_wait()[0][0])
        for t, action in enumerate(np.random.default_rng(0).integers(17, size=20), 1):
            obs, rewards, terminated, _, infos = envs.step([action])
            seen, reward, done, info = serial.step(action)
            assert (rewards[0], terminated[0]) == (reward, done) and done == (t % 9 == 0)
            if done:
                assert_same(infos["final_observation"][0], seen)
                assert_same(infos["final_info"][0], info)
                seen = serial.reset()
            assert_same(obs[0], seen)
