"""Compares the adapter with AgileRL's own class.

It is not part of the suite, since AgileRL needs other versions of its packages. AgileRL imports peft without
requiring it. In a virtual environment of its own, run:

    pip install -e . agilerl==2.58.0 peft pytest pytest-timeout hypothesis
    pytest tests/examples/check_agilerl_env.py
"""

import multiprocessing
import os
import signal
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from agilerl.algorithms import MADDPG
from agilerl.components import ReplayBuffer
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.vector import AsyncPettingZooVecEnv
from gymnasium import error
from mpe2 import simple_speaker_listener_v4

from examples import agilerl_env
from examples.agilerl_env import ShmPettingZooVecEnv
from tests.examples.shifts import Shifts
from tests.support import assert_same


def plain(value):
    """Without OrderedDicts."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return tuple(map(plain, value)) if isinstance(value, tuple) else value


def test_equals_agilerls_own_class():
    env_fns, rng = [partial(Shifts, length) for length in (4, 3, 6)], np.random.default_rng(0)
    with (
        closing(AsyncPettingZooVecEnv(env_fns)) as theirs,
        closing(ShmPettingZooVecEnv(env_fns, num_workers=2)) as ours,
    ):
        for name in "num_envs", "num_agents", "agents", "possible_agents", "render_mode":
            assert getattr(ours, name) == getattr(theirs, name)
        for name in "observation_space", "action_space", "single_observation_space", "single_action_space":
            assert all(getattr(ours, name)(agent) == getattr(theirs, name)(agent) for agent in "abc")
        assert_same(*(plain(env.reset(seed=1, options={"level": 2})) for env in (ours, theirs)))

        for step in range(30):
            actions = {"a": rng.integers(5, size=3), "b": rng.random((3, 2), np.float32), "c": np.ones(3)}
            actions["b"][rng.random(3) < 0.4] = actions["c"][rng.random(3) < 0.4] = np.nan
            if step % 5 == 0:
                del actions["b"]
            if step % 2:
                got, want = (
                    ours.step({a: torch.from_numpy(x) for a, x in actions.items()}),
                    theirs.step(actions),
                )
            else:
                rows = [{a: x[i] for a, x in actions.items() if not np.isnan(x[i]).all()} for i in range(3)]
                ours.step_async(rows)
                got, want = ours.step_wait(timeout=20), theirs.step(actions)
            assert_same(ours.get_attr("got"), theirs.get_attr("got"))
            assert_same(plain(got[:4]), plain(want[:4]))
            assert_same(ours.get_observations(), plain(theirs.get_observations()))
            for infos in got[4], want[4]:  # What lies in rows without a value is arbitrary.
                if "env_defined_actions" in infos["a"]:
                    infos["a"]["env_defined_actions"][~infos["a"]["_env_defined_actions"]] = 0
            assert_same(got[4], want[4])

        for env in ours, theirs:
            env.set_attr("level", [1, 2, 3])
            env.set_attr("pause", 0.0)
        for name in "level", "pause", "render", "possible_agents", "metadata":
            assert ours.call(name) == ours.get_attr(name) == theirs.call(name)
        assert ours.render() == theirs.render()
        assert ours.call("action_space", agent="a") == theirs.call("action_space", agent="a")


def test_misuse_raises_as_in_agilerl():
    with closing(ShmPettingZooVecEnv([Shifts] * 2, num_workers=1)) as envs:
        envs.reset(seed=0)
        with pytest.raises(error.NoAsyncCallError):
            envs.step_wait()
        with pytest.raises(ValueError, match="use the vec env's own step"):
            envs.call("step")
        with pytest.raises(ValueError, match="3 entries, but 2 envs"):
            envs.step({"a": np.zeros(3, int)})
        with pytest.raises(ValueError, match="no agent 'd'"):
            envs.step({"d": np.zeros(2, int)})
        with pytest.raises(ValueError, match="3 dicts of actions for 2 envs"):
            envs.step_async([{}] * 3)
        envs.set_attr("pause", 0.3)
        envs.step_async([{"a": 0}] * 2)
        with pytest.raises(error.AlreadyPendingCallError):
            envs.get_attr("t")
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.01)
    with pytest.raises(error.ClosedEnvironmentError):
        envs.reset()


@pytest.mark.filterwarnings("ignore:.*worker")
def test_a_restart_truncates_every_agent_and_keeps_attributes():
    with closing(ShmPettingZooVecEnv([Shifts] * 2, num_workers=2, max_restarts=1)) as envs:
        envs.reset(seed=0)
        envs.set_attr("level", [1, 2])
        os.kill(envs.envs.worker_pids[1], signal.SIGKILL)
        _, rewards, _, truncated, _ = envs.step({"a": np.zeros(2, int)})
        assert all(rewards[agent][1] == 0 and truncated[agent][1] == 1 for agent in "abc")
        assert not truncated["a"][0] and envs.get_attr("level") == (1, 2)


def test_ippo_learns_the_same_weights_as_with_agilerls_own_class():
    def weights(vec_env):
        torch.manual_seed(0)
        np.random.seed(0)
        with closing(vec_env([simple_speaker_listener_v4.parallel_env] * 2)) as env:
            env.reset(seed=0)
            return agilerl_env.train(env, 200).actors.state_dict()

    ours = weights(partial(ShmPettingZooVecEnv, num_workers=0))
    torch.testing.assert_close(ours, weights(AsyncPettingZooVecEnv), rtol=0, atol=0)


def test_maddpg_learns_the_same_weights_as_with_agilerls_own_class():
    def weights(vec_env):
        torch.manual_seed(0)
        np.random.seed(0)
        with closing(
            vec_env([partial(simple_speaker_listener_v4.parallel_env, continuous_actions=True)] * 2)
        ) as env:
            env.reset(seed=0)
            observed = [env.single_observation_space(agent) for agent in env.agents]
            team = MADDPG(
                observed,
                [env.single_action_space(a) for a in env.agents],
                env.agents,
                batch_size=8,
                vect_noise_dim=2,
            )
            train_multi_agent_off_policy(
                env, "mpe", "MADDPG", [team], ReplayBuffer(100), max_steps=60, evo_steps=60
            )
            return team.actors.state_dict()

    ours = weights(partial(ShmPettingZooVecEnv, num_workers=0))
    torch.testing.assert_close(ours, weights(AsyncPettingZooVecEnv), rtol=0, atol=0)


def test_main_trains(capsys):
    agilerl_env.main(["--steps=200", "--num-envs=2", "--num-workers=0"])
    assert "the team's return after each quarter: -" in capsys.readouterr().out
