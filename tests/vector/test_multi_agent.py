"""MultiAgentVecEnv against serial runs."""

import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo.sisl import multiwalker_v10

from shmvec import MultiAgentVecEnv, ShmvecError, UsageError
from tests.support import assert_same
from tests.vector.agent_envs import Relay, serial_step

ENVS = {
    "relay": Relay,
    "spread": partial(simple_spread_v4.parallel_env, max_cycles=7),
    "speaker": partial(simple_speaker_listener_v4.parallel_env, max_cycles=7),
    "walkers": partial(multiwalker_v10.parallel_env, terminate_on_fall=False, max_cycles=120),
}


def info_of(infos, env):
    """One env's dict, out of Gymnasium's layout."""
    return {
        key: info_of(value, env) if isinstance(value, dict) else value[env]
        for key, value in infos.items()
        if not key.startswith("_") and infos[f"_{key}"][env]
    }


def constant(envs, action):
    return dict.fromkeys(envs.possible_agents, np.full(envs.num_envs, action))


@pytest.mark.parametrize(
    ("name", "num_workers", "steps"),
    [("relay", 0, 20), ("relay", 3, 20), ("spread", 2, 20), ("speaker", 1, 20), ("walkers", 2, 130)],
)
def test_a_whole_run_equals_a_serial_one(name, num_workers, steps):
    has_state = name != "walkers"  # Its own state() raises once a walker has fallen.
    serial = [ENVS[name]() for _ in range(3)]
    for index, env in enumerate(serial):
        env.reset(seed=4 + index)
    start_method = "fork" if num_workers > 1 else None  # One clean interpreter shows as much as several.
    with MultiAgentVecEnv([ENVS[name]] * 3, num_workers=num_workers, start_method=start_method) as envs:
        assert envs.possible_agents == serial[0].possible_agents
        for index, agent in enumerate(envs.possible_agents):
            assert envs.single_observation_space(agent) == serial[0].observation_space(agent)
            assert envs.single_action_space(agent) == serial[0].action_space(agent)
            envs.action_space(agent).seed(index)
        envs.reset(seed=4)
        log = []
        for _ in range(steps):
            actions = {agent: envs.action_space(agent).sample() for agent in envs.possible_agents}
            log.append((actions, envs.step(actions), envs.alive, has_state and envs.state()))
    resets = absences = 0
    for actions, (obs, rewards, terminated, truncated, infos), alive, state in log:
        for index, env in enumerate(serial):
            want = serial_step(env, {agent: batch[index] for agent, batch in actions.items()})
            if has_state:
                assert_same(state[index], env.state())
            resets += want.final is not None
            for agent in env.possible_agents:
                space = env.observation_space(agent)
                assert_same(obs[agent][index], want.obs.get(agent, np.zeros(space.shape, space.dtype)))
                assert_same(rewards[agent][index], np.float64(want.rewards.get(agent, 0)))
                assert_same(terminated[agent][index], np.bool_(want.terminated.get(agent, False)))
                assert_same(truncated[agent][index], np.bool_(want.truncated.get(agent, False)))
                assert alive[agent][index] == (agent in env.agents)
                absences += agent not in env.agents
                info = info_of(infos[agent], index)
                if want.final and agent in want.final[0]:
                    assert_same(info.pop("final_obs"), want.final[0][agent])
                    assert info.pop("final_info") == want.final[1][agent]
                assert info == want.infos.get(agent, {})
    assert resets >= 3
    assert bool(absences) == (name in ("relay", "walkers"))


def test_next_step_shows_the_last_observation_and_state():
    with MultiAgentVecEnv([partial(Relay, 4)], autoreset_mode="NextStep", num_workers=0) as envs:
        obs, infos = envs.reset(seed=9, options={"level": 2})
        assert envs.get_attr("options") == [{"level": 2}]
        assert (obs["a"].tolist(), obs["c"].tolist()) == ([[9, 0, 0]], [[0, 0, 0]])
        assert infos["a"]["first"].tolist() == [True]
        seen = []
        for _ in range(5):
            obs, rewards, _, truncated, _ = envs.step(constant(envs, 6))
            alive = "".join(agent for agent, mask in envs.alive.items() if mask[0])
            seen.append((obs["a"][0, 1], envs.state()[0, 1], rewards["a"][0], truncated["a"][0], alive))
    assert seen == [
        (1, 1, 6, False, "ba"),
        (2, 2, 6, False, "a"),
        (3, 3, 6, False, "ac"),
        (4, 4, 6, True, ""),
        (0, 0, 0, False, "ba"),
    ]


def test_same_step_gives_the_final_state_of_an_episode_that_was_cut_short():
    fns = [lambda cycles=cycles: simple_spread_v4.parallel_env(max_cycles=cycles) for cycles in (2, 3)]
    serial = [fn() for fn in fns]
    with MultiAgentVecEnv(fns, num_workers=1) as envs, MultiAgentVecEnv(fns, num_workers=0) as late:
        for each in envs, late:
            each.reset(seed=0)
        assert_same(envs.state(final=True), envs.state())
        for seed, env in enumerate(serial):
            env.reset(seed=seed)
        for _ in range(6):
            actions = {agent: np.ones(2, int) for agent in envs.possible_agents}
            assert_same(envs.step(actions), late.step(actions))
            for env in serial:
                env.step(dict.fromkeys(env.agents, 1))
            assert_same(envs.state(final=True), np.stack([env.state() for env in serial]))
            for env in serial:
                if not env.agents:
                    env.reset()
            assert_same(envs.state(), np.stack([env.state() for env in serial]))
        with pytest.raises(UsageError, match="call state once before the first step"):
            late.state(final=True)


def test_states_that_do_not_stack_come_as_a_tuple():
    with MultiAgentVecEnv([Relay] * 2, num_workers=0) as envs:
        envs.reset(seed=1)
        for odd in np.ones(3), "fog":
            envs.set_attr("state", lambda odd=odd: odd, env_ids=1)
            assert_same(envs.state(), (np.array([1, 0]), odd))


def test_attributes_reach_through_pettingzoos_wrappers():
    make = partial(simple_spread_v4.parallel_env, render_mode="rgb_array")
    with MultiAgentVecEnv([make] * 2, num_workers=0) as envs:
        envs.set_attr("max_cycles", 1, env_ids=[1])
        assert envs.get_attr("max_cycles") == [25, 1]
        envs.reset(seed=0)
        assert envs.step(constant(envs, 0))[3]["agent_0"].tolist() == [False, True]
        assert envs.call("action_space", "agent_0", env_ids=0) == [gym.spaces.Discrete(5)]
        assert [frame.ndim for frame in envs.render()] == [3, 3]


def test_infos_that_name_no_agent_go_to_all():
    make = partial(Relay, spoil=lambda env, result: result[4].update(weather="rain"))
    with MultiAgentVecEnv([Relay, make], num_workers=0) as envs:
        envs.reset()
        infos = envs.step(constant(envs, 0))[4]
    assert [infos[agent]["weather"].tolist() for agent in "abc"] == [[None, "rain"]] * 3


@pytest.mark.filterwarnings("ignore:.*(restart|replac)")
@pytest.mark.parametrize(("mode", "alive"), [("SameStep", True), ("NextStep", False)])
def test_a_restart_truncates_every_agent(mode, alive):
    options = {"num_workers": 2, "max_restarts": 1, "start_method": "fork"}
    with MultiAgentVecEnv([Relay] * 2, autoreset_mode=mode, **options) as envs:
        envs.reset(seed=0)
        envs.set_attr("length", 9)
        os.kill(envs.worker_pids[1], signal.SIGKILL)
        *_, truncated, infos = envs.step(constant(envs, 1))
        assert [truncated[agent].tolist() for agent in "abc"] == [[False, True]] * 3
        assert infos["a"]["restarted"].tolist() == [False, True]
        assert envs.alive["a"].tolist() == [True, alive]
        assert envs.get_attr("length") == [9, 9]


def test_bad_calls_are_named_and_cost_nothing():
    with MultiAgentVecEnv([Relay] * 2, num_workers=0) as envs:
        good = constant(envs, 3)
        with pytest.raises(UsageError, match="call reset before step"):
            envs.step(good)
        envs.reset(seed=0)
        for actions, message in [
            ([1, 2], "must be a dict"),
            (good | {"d": [1, 2]}, "there is no agent 'd'"),
            ({"a": [1, 2], "b": [1, 2]}, r'action\["c"\] is missing'),
            (good | {"b": [1]}, r'action\["b"\] has 1 entries'),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                envs.step(actions)
        assert envs.step(good)[0]["a"].tolist() == [[0, 1, 3], [1, 1, 3]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda env, result: result[0].__delitem__("a"), "'a' is alive, but the env gave it no observation"),
        (lambda env, result: result[0].update(a=np.zeros(1)), r'\["a"\] has shape \(1,\)'),
        (lambda env, result: result[1].update(a=[1, 2]), "reward must be one number"),
        (lambda env, result: result[4].update(a=3), "info of 'a' must be a dict"),
        (lambda env, result: env.agents.append("z"), "'z' is not one of the env's possible_agents"),
        (lambda env, result: result[:4], "step must return 5 dicts"),
    ],
)
def test_a_broken_env_is_named(spoil, message):
    with MultiAgentVecEnv([Relay, partial(Relay, spoil=spoil)], num_workers=0) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=message) as caught:
            envs.step(constant(envs, 0))
    assert "env 1" in caught.exconly()


@pytest.mark.parametrize(
    ("fns", "message"),
    [
        ([simple_spread_v4.env], "build the env with parallel_env"),
        ([partial(gym.make, "CartPole-v1")], "lacks possible_agents"),
        ([partial(Relay, agents="aba")], "each once"),
        ([Relay, partial(Relay, agents="abc")], "env 1 has the possible_agents .* same order"),
        ([Relay()], "not a function"),
    ],
)
def test_unfit_envs_are_refused(fns, message):
    with pytest.raises((TypeError, ShmvecError), match=message):
        MultiAgentVecEnv(fns, num_workers=0)


@pytest.mark.parametrize("mode", ["Disabled", "Soon"])
def test_only_two_autoreset_modes_are_offered(mode):
    with pytest.raises(ValueError, match=f'"SameStep" or "NextStep" for multi-agent envs, not .{mode}'):
        MultiAgentVecEnv([Relay], autoreset_mode=mode)
