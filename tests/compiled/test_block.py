"""Compiled blocks against the same envs stepped one by one."""

import copy
import os
import pickle
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import shmvec
from shmvec import CompiledEnv, Pool, ShmVectorEnv
from tests.compiled.compiled_envs import dice
from tests.support import assert_same

MODES = ["NextStep", "SameStep", "Disabled"]
COUNT = 11
ZEROS = np.zeros(COUNT, int)


def one_by_one():
    """Factories that hide what they are, so that a pool treats their envs as any Python env."""
    return [lambda: dice()] * COUNT


@pytest.mark.parametrize(("mode", "workers"), [(mode, 0) for mode in MODES] + [("SameStep", 3)])
def test_results_equal_gymnasiums_serial_vector_env(mode, workers):
    serial = gym.vector.SyncVectorEnv([dice] * COUNT, autoreset_mode=mode)
    serial.action_space.seed(0)
    with ShmVectorEnv([dice] * COUNT, context="fork", autoreset_mode=mode, num_workers=workers) as envs:
        assert_same(envs.reset(seed=2**70), serial.reset(seed=2**70))
        seen = np.zeros(2, bool)
        for _ in range(60):
            actions = serial.action_space.sample()
            assert_same(result := envs.step(actions), serial.step(actions))
            seen |= np.any(result[2:4], axis=1)
            if mode == "Disabled" and (mask := result[2] | result[3]).any():
                assert_same(*(each.reset(options={"reset_mask": mask}) for each in (envs, serial)))
        assert seen.all()


@pytest.mark.parametrize("mode", MODES)
def test_subsets_options_and_attributes_act_as_on_python_envs(mode):
    rng = np.random.default_rng(1)
    with (
        Pool([dice] * COUNT, autoreset_mode=mode, num_workers=0) as pool,
        Pool(one_by_one(), autoreset_mode=mode, num_workers=0) as reference,
    ):

        def both(method, *args, **kwargs):
            assert_same(*(getattr(each, method)(*args, **kwargs) for each in (pool, reference)))

        both("reset", 5)
        for turn in range(300):
            ids = rng.permutation(COUNT)[: rng.integers(1, COUNT + 1)]
            if turn % 17 == 0:
                both("reset", None, {"start": turn} if turn % 3 else None, ids, keep_options=turn % 2 == 0)
            if turn % 50 == 0:
                both("set_attr", "scale", rng.uniform(0.5, 2), ids)
            both("step", rng.integers(3, size=len(ids)).astype(rng.choice(["i1", "u8", "f4"])), ids)
        both("get_attr", "visits")
        assert pool.get_attr("start") == [0] * COUNT


@pytest.mark.parametrize("mode", MODES)
def test_a_restart_is_reported_as_for_python_envs(mode):
    def run(fns):
        with Pool(fns, autoreset_mode=mode, num_workers=0) as pool:
            pool.reset(0, {"start": 40}, keep_options=True)
            pool._stepper.broadcast(lambda session: session.restore(range(COUNT)))
            return [pool.step([0, 1], [7, 2]), *(pool.step(ZEROS) for _ in range(9))]

    results = run([dice] * COUNT)
    assert results[0].infos["restarted"].all()
    assert_same(results, run(one_by_one()))


def test_a_killed_worker_is_replaced():
    with Pool([dice] * COUNT, max_restarts=1, start_method="fork") as pool:
        pool.reset(0)
        pool.set_attr("scale", 9.0)
        (pid,) = pool.worker_pids  # Only a process can be restarted, so there is one.
        os.kill(pid, signal.SIGKILL)
        batch = pool.step(ZEROS)
        assert batch.truncated.all() and batch.infos["restarted"].all() and not batch.rewards.any()
        batch = pool.step(ZEROS)
        assert "restarted" not in batch.infos
        assert batch.rewards.max() > 1


def test_the_other_fronts_take_the_factory():
    def through_fronts(fns):
        with shmvec.PlainVecEnv(fns, num_workers=0) as plain:
            results = [plain.reset(seed=3), *(plain.step(ZEROS) for _ in range(9))]
        with shmvec.RolloutCollector(fns, 9, seed=3, groups=2, num_workers=0) as collector:
            rollout = collector.collect(lambda obs: obs[:, 1, 1].astype(int) % 3)
            results += [rollout.obs, rollout.rewards, rollout.truncated, rollout.final_obs]
        with Pool(fns, batch_size=4, num_workers=0) as pool:
            pool.async_reset(3)
            for _ in range(20):
                results.append(batch := pool.recv())
                pool.send(batch.env_ids % 3, batch.env_ids)
        with shmvec.ShmVecEnv(fns, num_workers=0) as sb3:
            sb3.seed(3)
            return [*results, sb3.reset(), *(sb3.step(ZEROS) for _ in range(9))]

    assert_same(through_fronts([dice] * COUNT), through_fronts(one_by_one()))


def test_streams_are_independent_and_well_distributed():
    with Pool([dice] * 4000, autoreset_mode="Disabled", num_workers=0) as pool:
        unseeded, first = pool.reset().obs, pool.reset(0).obs
        uniforms = np.array([pool.step(np.zeros(4000, int)).rewards for _ in range(2)])
    assert len(set(unseeded[:, 0, 1])) == 4000
    assert stats.kstest(first[:, 0, 1], "norm").pvalue > 1e-3
    assert stats.chisquare(np.bincount(first[:, 1, 1].astype(int), minlength=6)).pvalue > 1e-3
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > 1e-3
    neighbours = np.corrcoef([uniforms[0, :-1], uniforms[0, 1:], uniforms[1, :-1]])
    assert abs(neighbours - np.eye(3)).max() < 0.06


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (3, r"env 4: the action is 3, which is not in Discrete\(3\)"),
        (-1, "env 4"),
        (0.5, "env 4: the action"),
    ],
)
def test_a_bad_action_names_its_env(action, message):
    with Pool([dice] * COUNT, num_workers=0) as pool:
        pool.reset()
        with pytest.raises(ValueError, match=message):
            pool.step([action if env == 4 else 0 for env in range(COUNT)])


def test_an_env_that_is_due_a_reset_ignores_its_action():
    with Pool([dice.configured(max_episode_steps=1)] * 2, autoreset_mode="NextStep", num_workers=0) as pool:
        pool.reset()
        for ignored in [-1, 99], [np.nan, 0.5]:
            assert pool.step([0, 0]).truncated.all()
            assert not pool.step(ignored).obs[:, 0, 0].any()


def test_an_index_out_of_bounds_is_an_error_of_its_env():
    with Pool([dice] * COUNT, num_workers=0) as pool:
        pool.reset()
        pool.set_attr("cell", 6, env_ids=7)
        with pytest.raises(IndexError, match="env 7, during step"):
            pool.step(ZEROS)


def test_misuse_is_refused():
    with Pool([dice] * 2, num_workers=0) as pool:
        with pytest.raises(AttributeError, match=r"no field 'sclae'; it has t, .*scale"):
            pool.set_attr("sclae", 2.0)
        with pytest.raises(ValueError, match=r"start holds int64 .* 0\.5 does not fit"):
            pool.set_attr("start", 0.5)
        with pytest.raises(gym.error.ResetNeeded):
            pool.step([0, 0])
    with pytest.raises(ValueError, match=r"takes only \['start'\]"):
        dice().reset(options={"scale": 2.0})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_single_env_goes_on_as_the_original_does(clone):
    env = CompiledEnv.builtin("shmvec/CartPole-v1", max_episode_steps=3)()
    env.reset(seed=0), env.step(0)
    assert_same(*([each.step(1), each.step(0), each.reset()] for each in [clone(env), env]))


def test_equal_factories_share_a_block_and_unequal_ones_keep_their_settings():
    assert dice.configured(scale=2.0) == dice.configured(scale=2.0) != dice
    with Pool([dice, dice.configured(scale=2.0)], num_workers=0) as pool:
        assert pool.get_attr("scale") == [1.0, 2.0]


def test_discrete_observations_and_multi_discrete_actions():
    def reset(state, params, rng):
        state.total = 0

    def step(state, params, action, rng):
        state.total += action[0] + action[1]
        return 1, state.total >= 5

    moves = spaces.MultiDiscrete([2, 3], start=[-1, 1])
    env = CompiledEnv(
        reset, step, observation_space=spaces.Discrete(9), action_space=moves, state={"total": 0}
    )
    serial = gym.vector.SyncVectorEnv([env] * 3, autoreset_mode="SameStep")
    serial.action_space.seed(0)
    with ShmVectorEnv([env] * 3, autoreset_mode="SameStep") as envs:
        assert_same(envs.reset(), serial.reset())
        for _ in range(12):
            actions = serial.action_space.sample()
            assert_same(envs.step(actions), serial.step(actions))
        with pytest.raises(ValueError, match=r"env 2: the action is \[0 0\]"):
            envs.step([[0, 1], [0, 1], [0, 0]])


def test_a_registered_env_works_by_its_id(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Dice-v0", dice, kwargs={"start": 7})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with shmvec.make_vec("Dice-v0", 3) as envs:
        assert envs.env_fns[0] == dice.configured(start=7)
        assert_same(envs.reset(seed=1)[0][0], gym.make("Dice-v0").reset(seed=1)[0])
