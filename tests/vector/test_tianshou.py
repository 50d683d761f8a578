"""TianshouVecEnv against Tianshou's own DummyVectorEnv, by itself and under its collectors."""

import contextlib
import os
import signal
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic import connect_four_v3
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, PettingZooEnv, VectorEnvNormObs

import shmvec
from shmvec import TianshouVecEnv
from tests.support import Counter, Scripted, assert_same, counters, run_script
from tests.vector.tianshou_envs import OBSERVATIONS, Loose, loose

FORK = {"start_method": "fork"}
cartpole = partial(gym.make, "CartPole-v1")


def connect_four():
    return PettingZooEnv(connect_four_v3.env())


class ByObservation(Policy):
    """Each action depends only on its observation, and is legal if there is a mask."""

    def forward(self, batch, state=None, **kwargs):
        obs = batch.obs
        if isinstance(obs, Batch):
            order = (obs.obs.sum((1, 2, 3))[:, None] ** 2 * np.arange(1, 8)) % 11
            act = np.where(obs.mask, order, -1).argmax(1)
        else:
            act = (obs[:, 0] * 1000).astype(int) % 2
        return Batch(act=act, state=np.zeros((len(act), 1)))  # AsyncCollector fails without a state.


def collector_of(envs, kind=Collector):
    envs.seed(5)
    collector = kind(ByObservation(envs.action_space[0]), envs, VectorReplayBuffer(4000, len(envs)))
    collector.reset()
    return collector


def contents(batch):
    return {key: contents(part) if isinstance(part, Batch) else part for key, part in batch.items()}


def assert_same_steps(ours, dummy, steps=8):
    """Step both alike, all envs and subsets in turn, and reset the envs whose episodes end."""
    rng = np.random.default_rng(0)
    ours.seed(3), dummy.seed(3)
    assert_same(got := ours.reset(), want := dummy.reset())
    assert [list(x) for x in got[0] if isinstance(x, dict)] == [
        list(x) for x in want[0] if isinstance(x, dict)
    ]
    for step in range(steps):
        ids = [None, [2, 0], np.arange(3), 1][step % 4]
        actions = rng.integers(2, size=len(ours) if ids is None else np.size(ids))
        assert_same(got := ours.step(actions, ids), dummy.step(actions, ids))
        if ended := [info["env_id"] for info in got[4][got[2] | got[3]]]:
            assert_same(ours.reset(ended), dummy.reset(ended))


@pytest.mark.parametrize("observations", OBSERVATIONS)
@pytest.mark.parametrize("workers", [0, 2])
def test_observations_and_infos_are_what_the_envs_returned(observations, workers):
    fns = loose(3, observations=observations)
    with TianshouVecEnv(fns, num_workers=workers, **FORK) as envs:
        assert_same_steps(envs, DummyVectorEnv(fns))


@pytest.mark.parametrize("reward", [int, np.float32, lambda t: [t, -t], lambda t: np.full(3, t / 2)])
def test_rewards_are_what_the_envs_returned(reward):
    with TianshouVecEnv(loose(3, reward=reward), num_workers=0) as envs:
        assert_same_steps(envs, DummyVectorEnv(loose(3, reward=reward)))


def test_nothing_is_pickled_for_envs_that_keep_to_their_spaces():
    space = spaces.Dict(image=spaces.Box(0, 9, (300, 300), np.uint8), lives=spaces.Discrete(9))
    env = partial(Scripted, space, lambda t: {"lives": 3, "image": np.full((300, 300), t, np.uint8)}, 1)
    with TianshouVecEnv([env] * 2, num_workers=1, **FORK) as envs:
        envs.reset(), envs.step([0, 0])
        before = envs.stats()["control_bytes"]
        kept = [envs.step([0, 0])[0] for _ in range(8)]
        assert envs.stats()["control_bytes"] == before
    assert [obs[1]["image"].max() for obs in kept] == list(range(2, 10))


@pytest.mark.parametrize("space", [lambda i: spaces.Dict(), lambda i: spaces.Box(0, 1, (i + 1,))])
def test_actions_that_share_no_array_arrive_as_they_are(space):
    def make(index):
        (env := Loose()).action_space = space(index)
        return env

    with TianshouVecEnv([partial(make, 0), partial(make, 1)], num_workers=0) as envs:
        envs.reset()
        assert [info["action"].turn for info in envs.step(Batch(turn=[4, 5]))[4]] == [4, 5]


def test_keywords_attributes_and_seeds():
    class Old(Loose):
        def seed(self, seed):
            return [seed]

    fns = [lambda: gym.wrappers.TimeLimit(Loose(), 7), partial(Old, 1)]
    with TianshouVecEnv(fns, num_workers=2, **FORK) as envs:
        assert [info["keywords"]["seed"] for info in envs.reset(seed=4)[1]] == [4, 4]
        assert envs.reset(1, level=2)[1][0] == {"keywords": {"level": 2}}
        assert envs.reset(env_id=1)[1][0] == {"keywords": {}}
        assert (envs.seed(7), envs.seed([1, 5]), envs.seed()) == ([None, [8]], [None, [5]], [None, [None]])
        assert envs.get_env_attr("index", [1, 0]) == [1, 0]
        assert envs.get_env_attr("_max_episode_steps") == [7, None]
        assert envs.get_env_attr("index", []) == []
        envs.set_env_attr("_max_episode_steps", 2, 0)
        assert envs.get_env_attr("unwrapped", 0)[0]._max_episode_steps == 2
        assert envs.action_space == [Loose.action_space] * 2
        assert envs.get_env_attr("observation_space") == envs.observation_space
        assert (len(envs), envs.env_num, envs.is_async, envs.is_closed) == (2, 2, False, False)
        assert envs.render()[1] == (1, {})
    assert envs.is_closed
    with pytest.raises(shmvec.UsageError, match="closed"):
        envs.reset()


def test_bad_input_names_its_cause():
    for arguments, message in [((3,), "wait_num .* from 1 to 2"), ((1, 0), "timeout must be a positive")]:
        with pytest.raises(ValueError, match=message):
            TianshouVecEnv(loose(2), *arguments)
    for factory, message in [(connect_four_v3.env, "PettingZooEnv"), (dict, "a dict, which lacks reset")]:
        with pytest.raises(TypeError, match=message):
            TianshouVecEnv([factory], num_workers=0)
    with TianshouVecEnv([partial(gym.make, "Blackjack-v1")] * 2, num_workers=0) as envs:
        with pytest.raises(TypeError, match="no tuples"):
            envs.reset()
        for arguments, message in [((None,), "wait_num"), (([0],), "1 entries"), (([0], 2), "no env 2")]:
            with pytest.raises(ValueError, match=message):
                envs.step(*arguments)


@pytest.mark.parametrize(
    ("make", "wrap"), [(cartpole, None), (cartpole, VectorEnvNormObs), (connect_four, None)]
)
def test_the_collector_fills_the_same_buffer(make, wrap):
    buffers = []
    for kind in DummyVectorEnv, partial(TianshouVecEnv, num_workers=2, **FORK):
        with contextlib.closing((wrap or (lambda envs: envs))(kind([make] * 4))) as envs:
            collector = collector_of(envs)
            collector.collect(n_step=120)
            collector.collect(n_episode=6, gym_reset_kwargs={"seed": 9})
            if make is cartpole:
                collector.collect(n_step=40, random=True)
            buffers.append(contents(collector.buffer[:]))
    assert buffers[0]["done"].sum() > 6
    assert_same(*buffers)


@pytest.mark.filterwarnings("ignore:Using async", "ignore:n_step")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (cartpole, {"wait_num": 2, "num_workers": 2}),
        (cartpole, {"timeout": 1e-5}),
        (connect_four, {"wait_num": 1}),
    ],
)
def test_the_async_collector_gives_each_env_its_serial_trajectory(make, options):
    serial = collector_of(DummyVectorEnv([make] * 4))
    with TianshouVecEnv([make] * 4, **options, **FORK) as envs:
        collector = collector_of(envs, AsyncCollector)
        collector.collect(n_step=100), collector.collect(n_episode=4)
        serial.collect(n_step=4 * max(map(len, collector.buffer.buffers)))
        for got, want in zip(collector.buffer.buffers, serial.buffer.buffers, strict=True):
            rows = np.arange(len(got))
            for key in "obs", "obs_next", "rew", "done":
                assert_same(*(contents(Batch(x=getattr(each, key)[rows])) for each in (got, want)), key)
        collector.reset()
        assert envs.waiting_id == []
        assert collector.collect(n_step=8).n_collected_steps >= 8


@pytest.mark.parametrize("options", [{"wait_num": 2}, {"timeout": 0.2}])
def test_an_asynchronous_step_leaves_a_slow_env_behind(tmp_path, options):
    def hold(env):
        while env.index == 1 and not (tmp_path / "go").exists():
            time.sleep(0.005)

    with TianshouVecEnv(counters(3, on_step=hold), **options, **FORK) as envs:
        envs.reset()
        seen = [info["env_id"] for info in envs.step([4, 5, 6])[4]]
        while len(seen) < 2:  # The machine may be slower than the timeout.
            seen += [info["env_id"] for info in envs.step(None)[4]]
        assert (sorted(seen), envs.ready_id, envs.waiting_id) == ([0, 2], [0, 2], [1])
        with pytest.raises(shmvec.UsageError, match="env 1: already stepping"):
            envs.step([0, 0], [0, 1])
        assert envs.reset([2])[0].tolist() == [[2, 1, 0, -1]]
        (tmp_path / "go").touch()
        assert envs.step([], [])[0].tolist() == [[1, 0, 1, 5]]
        assert [len(part) for part in envs.step(None)] == [0] * 5


@pytest.mark.parametrize("make", [cartpole, connect_four])
def test_a_run_through_a_restart_equals_a_serial_one(make):
    def run():
        with TianshouVecEnv([make] * 4, num_workers=2, max_restarts=1, **FORK) as envs:
            collector = collector_of(envs)
            collector.collect(n_step=12)
            os.kill(envs.worker_pids[1], signal.SIGKILL)
            collector.collect(n_step=4)
            generators = envs.get_env_attr("np_random_seed")
            collector.collect(n_step=100)
            return [each[np.arange(len(each))] for each in collector.buffer.buffers], generators

    (got, seeds), (again, _) = run(), run()
    serial = collector_of(dummy := DummyVectorEnv([make] * 4))
    serial.collect(n_step=16)
    for env in 2, 3:  # The restart's own reset, and then the collector's.
        dummy.reset(env, seed=seeds[env])
        (serial._pre_collect_obs_RO[env],), _ = dummy.reset(env)
    serial.collect(n_step=100)
    for env, want in enumerate(serial.buffer.buffers):
        rows = np.arange(29) if env < 2 else np.delete(np.arange(29), 3)
        for key in "obs", "act", "obs_next", "rew", "done":
            assert_same(
                *(contents(Batch(x=each[key][rows])) for each in (got[env], want[np.arange(29)])), key
            )
        assert_same(contents(got[env]), contents(again[env]))
    assert [bool(each.truncated[3] and each.info.restarted[3]) for each in got] == [False, False, True, True]
    assert not got[2].rew[3].any()


@pytest.mark.parametrize("restart", ["worker", "env"])
def test_a_restart_keeps_attributes_unequal_shapes_and_vector_rewards(restart):
    fns = loose(2, observations="unequal spaces", reward=lambda t: [t, 1 / (2 - t)])
    with TianshouVecEnv(fns, num_workers=2, max_restarts=1, restart=restart, **FORK) as envs:
        envs.set_env_attr("level", 4)
        envs.reset(), envs.step([0], 1)
        obs, rewards, _, truncated, infos = envs.step([0, 0])
        assert ([len(each) for each in obs], rewards.tolist()) == ([1, 2], [[1, 1], [0, 0]])
        assert (truncated.tolist(), infos[1]["restarted"]) == ([False, True], True)
        assert envs.get_env_attr("level") == [4, 4]


def test_an_envs_error_keeps_its_type():
    with TianshouVecEnv([Counter, partial(Counter, on_step=lambda env: 1 / 0)], num_workers=0) as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError):
            envs.step([0, 0])


def test_only_the_trainer_imports_tianshou(tmp_path):
    source = """
        import gymnasium as gym, shmvec
        assert shmvec.Pool and "tianshou" not in sys.modules

        class Modules(gym.Wrapper):
            heavy = property(lambda self: {"tianshou", "torch"} & set(sys.modules))

        with shmvec.TianshouVecEnv([lambda: Modules(gym.make("CartPole-v1"))] * 2) as envs:
            envs.seed(0), envs.reset(), envs.step([0, 1])
            print(envs.get_env_attr("heavy"), "TimeLimit" in envs.stats()["accelerated"])
    """
    assert run_script(source, tmp_path) == "[set(), set()] True\n"
