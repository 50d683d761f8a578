"""Envs of other projects, each against the same envs stepped one by one."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import shmvec
from tests.support import assert_same


def serial_run(envs, seed, batches):
    """Observation, reward, flags and info of each env at each step, with resets in the same step."""
    firsts = [env.reset(seed=seed + index) for index, env in enumerate(envs)]
    yield [(obs, 0.0, False, False, info, None) for obs, info in firsts]
    for batch in batches:
        rows = []
        for env, action in zip(envs, batch, strict=True):
            obs, reward, terminated, truncated, info = env.step(action)
            final = obs if terminated or truncated else None
            obs, info = (obs, info) if final is None else env.reset()
            rows.append((obs, reward, terminated, truncated, info, final))
        yield rows


@pytest.mark.parametrize(
    "env_id", ["LunarLander-v3", "FrozenLake-v1", "gymnasium_robotics:PointMaze_UMaze-v3"]
)
def test_gymnasium_envs_match_a_serial_run(env_id):
    fns = [partial(gym.make, env_id, max_episode_steps=70)] * 3
    space = (envs := [make() for make in fns])[0].action_space
    space.seed(0)
    batches = [np.array([space.sample() for _ in fns]) for _ in range(150)]
    with shmvec.Pool(fns, num_workers=2) as pool:
        kept = [pool.reset(seed=3), *map(pool.step, batches)]
    assert sum("final_obs" in batch.infos for batch in kept) >= 2
    for batch, rows in zip(kept, serial_run(envs, 3, batches), strict=True):
        for env, (obs, reward, terminated, truncated, info, final) in enumerate(rows):
            got = {key: x[env] for key, x in batch.obs.items()} if isinstance(obs, dict) else batch.obs[env]
            assert_same(got, np.int64(obs) if isinstance(obs, int) else obs)
            assert (batch.rewards[env], batch.terminated[env], batch.truncated[env]) == (
                reward,
                terminated,
                truncated,
            )
            assert {key: batch.infos[key][env] for key in info} == info
            assert_same(batch.infos["final_obs"][env] if "final_obs" in batch.infos else None, final)


def test_dm_control_matches_a_serial_run(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")

    def walker(seed=None):
        from dm_control import suite

        return suite.load("walker", "walk", task_kwargs={"time_limit": 0.25, "random": seed})

    batches = np.random.default_rng(0).uniform(-1, 1, (25, 2, 6))
    with shmvec.Pool([walker] * 2, num_workers=1) as pool:
        assert pool.observation_space["height"].shape == ()
        assert pool.action_space == gym.spaces.Box(-1, 1, (6,), np.float64)
        first, *kept = [pool.reset(seed=3), *map(pool.step, batches)]
    assert sum(batch.truncated.sum() for batch in kept) == 4
    for index in range(2):
        env = walker(3 + index)
        assert_same({key: x[index] for key, x in first.obs.items()}, as_numpy(env.reset().observation))
        for batch, actions in zip(kept, batches, strict=True):
            step = env.step(actions[index])
            assert (batch.rewards[index], batch.terminated[index]) == (step.reward, False)
            assert batch.truncated[index] == step.last()
            if step.last():
                assert_same(batch.infos["final_obs"][index], step.observation)
                step = env.reset()
            assert_same({key: x[index] for key, x in batch.obs.items()}, as_numpy(step.observation))


def as_numpy(observation):
    return {key: np.asarray(value)[()] for key, value in observation.items()}
