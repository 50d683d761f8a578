"""Each class, on envs that are not its server's first, must equal one that owns the same envs."""

import contextlib
import json
import os
import signal
from functools import partial

import numpy as np
import pytest

import shmvec
from shmvec.server.remote import RemoteSupervisor, ask_status
from tests.envs.batched_envs import cartpole
from tests.server.envs import Walk
from tests.server.leased_envs import StatefulRelay, TwoRewards
from tests.server.support import assert_equals_a_serial_run, serving, stand_still
from tests.server.test_fronts import transitions
from tests.support import assert_same
from tests.vector.embodied_envs import Corridor


@pytest.fixture(scope="module")
def zoo(sockets, tmp_path_factory):
    """`zoo(first, ...)` leases the two envs from `first` on. Each worker has another kind."""

    @contextlib.contextmanager
    def lease(first, *args, **kwargs):
        before = RemoteSupervisor("zoo", {}, first)
        with contextlib.closing(before), shmvec.connect("zoo", *args, num_envs=2, **kwargs) as envs:
            yield envs

    env = "tests.server.leased_envs:zoo"
    with serving(tmp_path_factory.mktemp("zoo"), "zoo", env=env, num_envs=10, workers=5):
        yield lease


def test_a_lease_has_the_spaces_of_its_own_envs(zoo, tmp_path):
    with zoo(2) as envs, envs.trace(tmp_path / "trace.json"):
        assert_equals_a_serial_run(envs, seed=1)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "step" for event in events) == 30
    with pytest.raises(shmvec.UsageError, match=r"embodied envs, .* pass num_envs to lease envs of one kind"):
        shmvec.connect("zoo")


def run_pool(pool):
    pool.async_reset(seed=3)
    return [pool.recv(), pool.step([1], env_ids=[1]), pool.reset(seed=5, env_ids=[1])]


def run_sb3(envs):
    envs.seed(3)
    return [envs.reset(), *(stand_still(envs) for _ in range(13))]


def run_plain(envs):
    return [envs.reset(seed=3), *(envs.step([1, 2]) for _ in range(13))]


def run_collector(collector):
    rollout = collector.collect(lambda obs: np.ones(2, int))
    return rollout.obs, rollout.rewards, rollout.final_obs


@pytest.mark.parametrize(
    ("name", "arguments", "run"),
    [
        ("Pool", {}, run_pool),
        ("ShmVecEnv", {}, run_sb3),
        ("PlainVecEnv", {}, run_plain),
        ("RolloutCollector", {"horizon": 14, "seed": 3}, run_collector),
    ],
)
def test_gymnasium_envs(zoo, name, arguments, run):
    front = getattr(shmvec, name)
    with zoo(2, front, **arguments) as leased, front([Walk] * 2, num_workers=0, **arguments) as owned:
        assert_same(run(leased), run(owned))


def test_a_lease_saves_loads_and_recycles(zoo):
    def run(pool):
        pool.reset(seed=3)
        state, first = pool.state_dict(), [stand_still(pool) for _ in range(13)]
        pool.load_state_dict(state)
        pool.recycle_workers()
        assert_same([stand_still(pool) for _ in range(13)], first)
        return first, pool.stats()["restarts"]

    with zoo(2, shmvec.Pool) as leased, shmvec.Pool([Walk] * 2, num_workers=1, start_method="fork") as owned:
        pids = [worker["pid"] for worker in ask_status("zoo")["workers"]]
        assert_same(run(leased), run(owned))
        now = [(each["pid"] in pids, each["restarts"]) for each in ask_status("zoo")["workers"][:3]]
        assert now == [(True, 0), (False, 0), (True, 0)]


def test_only_the_lease_of_such_envs_has_vector_rewards(zoo):
    with zoo(8, shmvec.Pool) as leased, shmvec.Pool([TwoRewards] * 2, num_workers=0) as owned:
        assert_same(leased.reset(seed=0), owned.reset(seed=0))
        assert_same(batch := stand_still(leased), stand_still(owned))
        assert batch.rewards.shape == (2, 2)


def test_embodied_envs(zoo):
    actions = {"move": np.ones((2, 2), np.float32), "bonus": np.arange(2)}
    with (
        zoo(4, shmvec.Driver) as leased,
        shmvec.Driver([partial(Corridor, i) for i in (0, 1)], False) as owned,
    ):
        assert leased.kwargs == {}
        assert_same(transitions(leased, actions, 20), transitions(owned, actions, 20))


@pytest.mark.parametrize("restart", ["worker", "env"])
def test_rollouts_of_pettingzoo_envs_through_a_restart(zoo, restart):
    def run(collector):
        def collect():
            rollout = collector.collect(lambda obs: {agent: np.arange(2) for agent in "abc"})
            return rollout.obs, rollout.rewards, rollout.truncated, rollout.final_obs, rollout.next_obs

        collector.set_attr("length", 4)
        first = collect()
        if restart == "worker":
            os.kill(collector.worker_pids[0], signal.SIGKILL)
        else:
            collector.call("__setattr__", "spoil", "not callable", env_ids=1)
        return collector.observation_space, first, collect(), collector.stats()["restarts"]

    arguments = {"horizon": 9, "seed": 3, "max_restarts": 1, "restart": restart}
    with (
        zoo(6, shmvec.RolloutCollector, fresh=True, **arguments) as leased,
        shmvec.RolloutCollector(
            [StatefulRelay] * 2, num_workers=1, start_method="fork", **arguments
        ) as owned,
    ):
        assert_same(got := run(leased), run(owned))
    assert "state" in got[0].spaces and got[-1] == 1


def test_pettingzoo_envs(zoo):
    def run(envs):
        actions = {agent: np.arange(2) for agent in envs.possible_agents}
        return [envs.metadata, envs.reset(seed=3), *((envs.step(actions), envs.state()) for _ in range(7))]

    with (
        zoo(6, shmvec.MultiAgentVecEnv, fresh=True) as leased,
        shmvec.MultiAgentVecEnv([StatefulRelay] * 2, num_workers=0) as owned,
    ):
        assert_same(run(leased), run(owned))


def test_a_shard_of_a_batched_env_counts_its_envs_from_zero(tmp_path):
    own = cartpole(2)
    with (
        serving(tmp_path, "batch", env="tests.server.batched_env:FNS", workers=2),
        shmvec.connect("batch", num_envs=2),
        shmvec.connect("batch", num_envs=2, autoreset_mode="Disabled") as envs,
    ):
        assert_same(envs.reset(seed=3)[0], own.reset(seed=3)[0])
        ended = np.zeros(2, bool)
        while not ended.any():
            obs, _, ended, *_ = stand_still(envs)
            assert_same(obs, stand_still(own)[0])
        with pytest.raises(shmvec.ShmvecError, match=f"the episode of env {ended.argmax()} has ended"):
            stand_still(envs)
