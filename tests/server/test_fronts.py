"""The fronts that see envs through an adapter: attached, each must equal one that owns the same envs."""

import os
import signal
from functools import partial

import numpy as np
import pytest

import shmvec
from shmvec.server.remote import ask_status
from tests.envs.batched_envs import cartpole
from tests.server.envs import Walk, Weather, clipped_pendulum
from tests.server.support import assert_equals_a_serial_run, serving
from tests.support import assert_same
from tests.vector.agent_envs import Relay
from tests.vector.embodied_envs import Corridor


def transitions(driver, actions, steps):
    log = []
    driver.on_step(lambda transition, env, **kwargs: log.append(transition | kwargs))
    driver(lambda carry, obs, **kwargs: (carry, actions, {}), steps=steps)
    return log


def test_plain_envs_are_flat_for_that_trainer_alone(walk):
    def run(envs):
        results = [(envs.n, envs.obs_dim, envs.act_dim), envs.reset(seed=1)]
        envs.set_attr("weather", Weather.WET)
        return results + [envs.step(np.ones((4, 1), int)) for _ in range(13)]

    with (
        shmvec.connect("walk", shmvec.PlainVecEnv, max_restarts=1) as attached,
        shmvec.PlainVecEnv([Walk] * 4, num_workers=0) as owned,
    ):
        assert_same(run(attached), run(owned))
        os.kill(attached.worker_pids[1], signal.SIGKILL)
        obs, *_, final = attached.step([0] * 4)
        assert_same([final[2], final[3]], list(obs[2:]))
        assert attached.get_attr("weather") == [Weather.WET] * 4
    with shmvec.connect("walk") as envs:
        assert_equals_a_serial_run(envs, seed=0, steps=3)


def test_a_driver_runs_gymnasium_envs(walk):
    def seeded(seed):
        env = Walk()
        env.reset(seed=seed)
        return env

    with shmvec.connect("walk") as envs:
        envs.reset(seed=0)
    with (
        shmvec.connect("walk", shmvec.Driver, context="eval") as attached,
        shmvec.Driver([partial(seeded, seed) for seed in range(4)], False, context="eval") as owned,
    ):
        assert repr(attached.act_space) == repr(owned.act_space)
        assert_same(*(transitions(each, {"action": np.ones(4, int)}, 80) for each in (attached, owned)))


@pytest.mark.parametrize(
    ("front", "arguments", "message"),
    [
        (shmvec.MultiAgentVecEnv, {}, "has single-agent envs, which MultiAgentVecEnv cannot step"),
        (shmvec.Driver, {"parallel": False}, "parallel cannot be False"),
        (shmvec.Driver, {"options": {"num_workers": 1}}, "num_workers cannot be chosen"),
        (type("Pool", (), {}), {}, "front must be one of"),
    ],
)
def test_a_front_that_does_not_fit_leaves_the_server_free(walk, front, arguments, message):
    with pytest.raises(shmvec.UsageError, match=message):
        shmvec.connect("walk", front, **arguments)
    assert ask_status("walk")["trainer"] is None


def test_embodied_envs_are_served_to_a_driver(tmp_path):
    actions = {"move": np.ones((4, 2), np.float32), "bonus": np.arange(4)}
    with serving(tmp_path, "hall", env="tests.vector.embodied_envs:Corridor"):
        with pytest.raises(shmvec.UsageError, match=r"connect\('hall', shmvec.Driver\)"):
            shmvec.connect("hall")
        with (
            shmvec.connect("hall", shmvec.Driver) as attached,
            shmvec.Driver([Corridor] * 4, False) as owned,
        ):
            assert repr((attached.obs_space, attached.act_space)) == repr((owned.obs_space, owned.act_space))
            assert_same(transitions(attached, actions, 28), transitions(owned, actions, 28))


def test_pettingzoo_envs_are_served_to_a_multi_agent_vec_env(tmp_path):
    def run(envs):
        actions = {agent: np.arange(4) for agent in envs.possible_agents}
        envs.set_attr("length", 4)
        results = [envs.possible_agents, envs.metadata, envs.reset(seed=3)]
        results += [(envs.step(actions), envs.alive, envs.state()) for _ in range(9)]
        return [*results, envs.call("count", env_ids=[2])]

    with (
        serving(tmp_path, "relay", env="tests.vector.agent_envs:Relay"),
        shmvec.connect("relay", shmvec.MultiAgentVecEnv) as attached,
        shmvec.MultiAgentVecEnv([Relay] * 4, num_workers=0) as owned,
    ):
        assert_same(run(attached), run(owned))


@pytest.mark.parametrize("flags", [(), ("--no-accelerate",)])
def test_a_server_accelerates_unless_told_not_to(tmp_path, flags):
    with (
        serving(tmp_path, "clip", *flags, env="tests.server.envs:clipped_pendulum"),
        shmvec.connect("clip") as envs,
    ):
        assert ("ClipAction" in envs.stats()["accelerated"]) == (not flags)
        with pytest.raises(shmvec.UsageError, match="accelerate cannot be chosen"):
            shmvec.connect("clip", accelerate=False)
        assert_equals_a_serial_run(envs, seed=0, make=clipped_pendulum)


def test_a_batched_env_is_served_whole_to_one_trainer_after_another(tmp_path):
    own, actions = cartpole(4), np.ones(4, np.int64)
    with serving(tmp_path, "batch", env="tests.server.batched_env:FNS", workers=None):
        for seed in 3, 4:
            with shmvec.connect("batch", max_restarts=1) as envs:
                assert len(envs.worker_pids) == 1
                assert_same(envs.reset(seed=seed)[0], own.reset(seed=seed)[0])
                for _ in range(20):
                    np.testing.assert_equal(envs.step(actions)[:4], own.step(actions)[:4])
                os.kill(envs.worker_pids[0], signal.SIGKILL)
                assert envs.step(actions)[4]["restarted"].all()
