"""What a state holds beside the envs, what is refused, and copying within a pool."""

import copy
import io
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch

import shmvec
from shmvec.stepping.state_format import State
from tests.snapshots.pool_envs import CARTPOLE, Connected, Global, Walk, game, steps
from tests.support import Counter, assert_same, counters, run_script


def test_the_state_is_the_callers_and_passes_through_torch():
    with shmvec.Pool([Walk] * 2, num_workers=0) as pool:
        pool.reset(0, {"start": 3.0}, keep_options=True)
        state = pool.state_dict()
        kept, expected = copy.deepcopy(state), steps(pool, 60)
        torch.save({"envs": state}, file := io.BytesIO())
        pool.reset(1, {"start": -1.0}, keep_options=True)
        for each in state, state, torch.load(io.BytesIO(file.getvalue()), weights_only=True)["envs"]:
            pool.load_state_dict(each)
            assert_same(steps(pool, 60), expected)
        assert state == kept
        assert any((batch.obs == 3.0).all(axis=1).any() for batch in expected)


def test_a_script_resumes_envs_of_its_own_classes_in_a_new_process(tmp_path):
    script = """
        import pickle, pathlib, gymnasium as gym, numpy as np, shmvec

        class Goal:
            def __init__(self, place):
                self.place = place

        class Env(gym.Env):
            observation_space, action_space = gym.spaces.Box(-9, 9, (1,), float), gym.spaces.Discrete(2)

            def reset(self, *, seed=None, options=None):
                super().reset(seed=seed)
                self.goal, self.t = Goal(self.np_random.random() + options["goal"].place), 0
                return np.zeros(1), {}

            def step(self, action):
                self.t += 1
                return np.zeros(1), self.goal.place, self.t == 3, False, {}

        file = pathlib.Path("state")
        with shmvec.Pool([Env] * 2, num_workers=1 + file.exists()) as pool:
            if file.exists():
                pool.load_state_dict(pickle.loads(file.read_bytes()))
            else:
                pool.reset(0, {"goal": Goal(5)}, keep_options=True)
                pool.step([0, 0])
                file.write_bytes(pickle.dumps(pool.state_dict()))
            print([pool.step([0, 0]).rewards.tolist() for _ in range(8)])
    """
    assert run_script(script, tmp_path) == run_script(script, tmp_path)


def test_global_generators_go_on_with_the_same_workers_and_else_are_warned_of():
    with shmvec.Pool([Global] * 2, num_workers=2) as pool, shmvec.Pool([Global] * 2, num_workers=1) as other:
        pool.reset()
        steps(pool)
        state, expected = pool.state_dict(), steps(pool)
        pool.load_state_dict(state)
        assert_same(steps(pool, 6), expected[:6])
        pool.recycle_workers()
        assert_same(steps(pool, 6), expected[6:])
        with pytest.warns(RuntimeWarning, match="global generator.*num_workers=2"):
            other.load_state_dict(state)
        pool.load_state_dict(state)
        with pytest.warns(RuntimeWarning, match="global generator.*copied by itself"):
            pool.copy_env(0, 1)


def edited(state, **fields):
    return State.from_dict(state)._replace(**fields).as_dict()


def test_a_state_that_does_not_fit_is_refused_before_anything_changes():
    def state_of(factories, **options):
        with shmvec.Pool(factories, num_workers=0, **options) as pool:
            pool.reset(5)
            return pool.state_dict()

    good = state_of([Walk] * 2)
    flipped = bytes([good["envs"][1][40] ^ 1]).join([good["envs"][1][:40], good["envs"][1][41:]])
    bad = {
        "but is list": [good],
        r"a dict of \['envs'\]": {"envs": good},
        "version 2.*upgrade shmvec": good | {"version": 2},
        "damaged": good | {"envs": [good["envs"][0], flipped]},
        "damaged or": {key: value for key, value in good.items() if key != "seeds"},
        "holds 3 envs, but 2": state_of([Walk] * 3),
        "mode NextStep": state_of([Walk] * 2, autoreset_mode="NextStep"),
        "a compiled env": state_of([shmvec.CompiledEnv.builtin("shmvec/CartPole-v1")] * 2),
        "(?s)CartPole.*env 1": edited(good, envs=[good["envs"][0], state_of([CARTPOLE])["envs"][0]]),
    }
    with shmvec.Pool([Walk] * 2, num_workers=2) as pool:
        pool.reset(0)
        expected = steps(pool)
        pool.reset(0)
        for message, state in bad.items():
            with pytest.raises(shmvec.UsageError, match=message):
                pool.load_state_dict(state)
        assert_same(steps(pool), expected)


def test_compiled_envs_refuse_the_state_of_another():
    cartpole, car = (
        shmvec.CompiledEnv.builtin(f"shmvec/{name}") for name in ("CartPole-v1", "MountainCar-v0")
    )
    refusal = pytest.raises(shmvec.UsageError, match=r"max_episode_steps=500.*max_episode_steps=200")
    with shmvec.Pool([cartpole]) as pool, shmvec.Pool([car]) as other, refusal:
        other.load_state_dict(pool.state_dict())


def test_another_version_of_a_library_is_warned_of():
    with shmvec.Pool([CARTPOLE], num_workers=0) as pool:
        state = pool.state_dict()
        assert state["libraries"]["gymnasium"] == gym.__version__
        with pytest.warns(RuntimeWarning, match="saved with gymnasium 0.1,"):
            pool.load_state_dict(edited(state, libraries={"gymnasium": "0.1"}))


def test_an_env_that_cannot_be_saved_is_named_and_goes_on():
    with shmvec.ShmVectorEnv([Counter, Connected], num_workers=1) as envs:
        envs.reset()
        with pytest.raises(shmvec.UsageError, match=r"(?s)Connected.*link.*env 1"):
            envs.state_dict()
        with pytest.raises(TypeError, match=r"cannot copy.*link"):
            copy.deepcopy(envs)
        assert steps(envs, 1)[0][1].tolist() == [1, 1]


def test_pending_envs_are_not_saved_and_are_dropped_by_loading():
    with shmvec.Pool(counters(3), batch_size=1, num_workers=2) as pool:
        pool.reset()
        state = pool.state_dict()
        pool.send([1, 1], [0, 2])
        for refused in pool.state_dict, lambda: pool.copy_env(0, 1):
            with pytest.raises(shmvec.UsageError, match="already stepping"):
                refused()
        pool.load_state_dict(pool.state_dict(1), 2)
        assert pool.pending().tolist() == [0]
        pool.load_state_dict(state)
        assert pool.step([7] * 3).obs.tolist() == [[env, 0, 1, 7] for env in range(3)]


@pytest.mark.parametrize("factory", [CARTPOLE, shmvec.CompiledEnv.builtin("shmvec/CartPole-v1")])
def test_copies_step_as_their_source_and_leave_the_others_alone(factory):
    with shmvec.Pool([factory] * 5, num_workers=2, autoreset_mode="NextStep") as pool:
        pool.reset(0)
        while not pool.step([1] * 5).terminated[3]:  # So a reset is due in the source.
            pass
        state, expected = pool.state_dict(), steps(pool, 40)
        for copied, source_of in [(lambda: pool.copy_env(3, [4, 0]), [3, 1, 2, 3, 3]),
            (lambda: pool.load_state_dict(pool.state_dict([4, 0]), [1, 3]), [0, 4, 2, 0, 4])]:  # fmt: skip
            pool.load_state_dict(state)
            copied()
            for got, want in zip(steps(pool, 40), expected, strict=True):
                assert_same(got[:4], tuple(column[source_of] for column in want[:4]))
        with pytest.raises(ValueError, match="source must be an integer from 0 to 4"):
            pool.copy_env([0, 1], 2)


@pytest.mark.parametrize("restart", ["worker", "env"])
def test_a_restarted_env_has_the_settings_of_the_state_that_was_loaded(restart):
    def fail_once(env):
        if env.t == 2 and env.seeds == [0]:
            raise ValueError("broken")

    with shmvec.Pool(counters(1, on_step=fail_once), max_restarts=1, restart=restart, num_workers=1) as pool:
        pool.reset(0, {"level": 1}, keep_options=True)
        pool.set_attr("index", 7)
        state = pool.state_dict()
        pool.set_attr("index", 8)
        pool.reset(0, {"level": 2}, keep_options=True)
        pool.load_state_dict(state)
        *_, batch = steps(pool, 2)
        assert batch.infos["restarted"].all()
        assert batch.obs[0, 0] == 7
        assert pool.get_attr("options")[0][-1] == {"level": 1}


def test_a_rebuilt_env_has_the_options_that_were_kept_after_a_load():
    def fail_once(env):
        if env.seeds[-1] == 5:
            raise ValueError("broken")

    with shmvec.Pool(counters(1, on_step=fail_once), max_restarts=1, restart="env", num_workers=1) as pool:
        pool.reset(0, {"level": 1}, keep_options=True)
        pool.load_state_dict(pool.state_dict())
        pool.reset(5, {"level": 2}, keep_options=True)
        assert steps(pool)[0].infos["restarted"].all()
        assert pool.get_attr("options")[0] == [{"level": 1}] + [{"level": 2}] * 3


def test_the_report_of_a_restart_is_saved():
    with shmvec.Pool(counters(2), max_restarts=1, num_workers=2) as pool:
        pool.reset(0)
        os.kill(pool.worker_pids[1], signal.SIGKILL)
        state, expected = pool.state_dict(), steps(pool)
        assert expected[0].infos["restarted"].tolist() == [False, True]
        pool.load_state_dict(state)
        assert_same(steps(pool), expected)


def test_a_batched_env_is_saved_as_a_whole():
    batch = shmvec.batched(lambda n: gym.make_vec("CartPole-v1", n, "vector_entry_point"), 4)
    with shmvec.Pool(batch, num_workers=1) as pool, shmvec.Pool(batch, num_workers=0) as other:
        pool.reset(0)
        steps(pool, 9)
        other.load_state_dict(pool.state_dict())
        pool.recycle_workers()
        assert_same(steps(other, 40), steps(pool, 40))
        with pytest.raises(shmvec.UsageError, match="only all together"):
            pool.copy_env(0, 1)


VECTOR_ENVS = {
    "Pool": lambda **options: shmvec.Pool([CARTPOLE] * 2, **options),
    "ShmVectorEnv": lambda **options: shmvec.ShmVectorEnv([CARTPOLE] * 2, **options),
    "wrapped": lambda **options: gym.wrappers.vector.NormalizeReward(VECTOR_ENVS["ShmVectorEnv"](**options)),
    "ShmVecEnv": lambda **options: shmvec.ShmVecEnv([CARTPOLE] * 2, **options),
    "PlainVecEnv": lambda **options: shmvec.PlainVecEnv([CARTPOLE] * 2, **options),
    "as_vector_env": lambda **options: shmvec.MultiAgentVecEnv([game] * 2, **options).as_vector_env(),
    "as_sb3": lambda **options: shmvec.MultiAgentVecEnv([game] * 2, **options).as_sb3(),
}


@pytest.mark.parametrize("name", VECTOR_ENVS)
def test_a_deep_copy_is_independent_and_a_state_goes_back(name):
    envs = VECTOR_ENVS[name](num_workers=int(name == "ShmVectorEnv"))
    envs.reset()
    steps(envs, 7)
    twin, state = copy.deepcopy(envs), None if name == "wrapped" else envs.state_dict()
    expected = steps(envs, 30)
    if state:
        envs.load_state_dict(state)
        assert_same(steps(envs, 30), expected)
    envs.close()
    assert_same(steps(twin, 30), expected)
    twin.close()


def test_a_copy_never_shares_an_env_with_its_original():
    env = Counter()
    refusal = pytest.raises(TypeError, match="returns the env that it steps already")
    with shmvec.ShmVectorEnv([lambda: env], num_workers=0) as envs, refusal:
        copy.deepcopy(envs)


def test_classes_with_more_than_envs_refuse_to_be_copied():
    refusal = pytest.raises(TypeError, match="make another from the same env_fns")
    with shmvec.RolloutCollector(counters(1), 4, num_workers=0) as collector, refusal:
        copy.deepcopy(collector)


def test_the_classes_keep_what_goes_with_their_envs():
    with shmvec.ShmVectorEnv(counters(2), num_workers=0) as envs:
        envs.reset()
        obs, state = steps(envs, 2)[1][0], envs.state_dict()
        envs.step_async([0, 0])
        for refused in envs.state_dict, envs.recycle_workers, lambda: envs.load_state_dict(state):
            with pytest.raises(gym.error.AlreadyPendingCallError):
                refused()
        envs.step_wait()
        envs.load_state_dict(state)
        assert_same(envs.observations, obs)
        assert envs.reset(options={"reset_mask": np.array([False, True])})[0][0].tolist() == obs[0].tolist()
    with shmvec.ShmVecEnv(counters(2), num_workers=0) as envs:
        envs.seed(3)
        state = envs.state_dict()
        envs.reset()
        envs.load_state_dict(state)
        envs.reset()
        assert envs.get_attr("seeds") == [[3], [4]]
