"""Rollouts of PettingZoo parallel envs."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_spread_v4

from shmvec import Normalizer, RolloutCollector, ShmvecError
from tests.episodes.episode_envs import FORK
from tests.rollouts.rollout_reference import MODES, as_numpy, fields, mapped
from tests.support import assert_same

AGENTS = "a", "b", "c"


class Relay:
    """Agent c joins after a step. Each may end at random, either way, and a time limit cuts the rest."""

    possible_agents, state_space = list(AGENTS), spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, fuse=None):
        self.fuse = fuse

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (1 + AGENTS.index(agent),), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        assert self.agents or self.is_cut, "as PettingZoo's walkers, it has no terminal state"
        return np.array([self.t, self.total], np.float64)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.t, self.total = ["a", "b"], 0, 0
        return self.observe(self.agents), {agent: {"t": 0} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        if self.t == 1 and self.fuse and self.fuse.exists():
            self.fuse.unlink()
            raise RuntimeError("the fuse has blown")
        self.t, self.total, acted = self.t + 1, self.total + sum(actions.values()), self.agents
        terminated = {agent: self.rng.random() < 0.25 for agent in acted}
        truncated = {agent: self.t == 4 or self.rng.random() < 0.15 for agent in acted}
        joined = ["c"] * (self.t == 1)
        self.agents = [agent for agent in acted if not (terminated[agent] or truncated[agent])] + joined
        self.is_cut = any(truncated[agent] > terminated[agent] for agent in acted)
        rewards = {agent: self.rng.normal() + action for agent, action in actions.items()}
        return self.observe(acted + joined), rewards, terminated, truncated, {a: {"t": self.t} for a in acted}

    def observe(self, agents):
        return {agent: 5 + self.rng.normal(size=self.observation_space(agent).shape) for agent in agents}


def policy(obs):
    return {agent: np.asarray(obs["agents"][agent][..., 0] * 99).astype(np.int64) % 3 for agent in AGENTS}


def serial_column(seed, steps):
    """A row for each step of one env, and the returns of its episodes."""

    def joint(observed):
        blanks = {agent: np.zeros(env.observation_space(agent).shape) for agent in AGENTS}
        alive = {agent: np.bool_(agent in env.agents) for agent in AGENTS}
        return {"agents": blanks | observed, "alive": alive, "state": env.state()}

    def filled(values, blank):
        return {agent: type(blank)(values.get(agent, blank)) for agent in AGENTS}

    env, rows, returns = Relay(), [], [dict.fromkeys(AGENTS, 0.0)]
    obs = joint(env.reset(seed)[0])
    for _ in range(steps):
        actions, is_first = policy(obs), env.t == 0
        observed, rewards, terminated, truncated, infos = env.step({a: actions[a] for a in env.agents})
        is_cut = any(truncated[agent] and not terminated[agent] for agent in truncated)
        rows.append({
            "obs": obs, "actions": actions, "is_first": is_first, "rewards": filled(rewards, 0.0),
            "terminated": filled(terminated, False), "truncated": filled(truncated, False),
            "t": filled({agent: info["t"] for agent, info in infos.items()}, 0),
            "final": joint(observed) if is_cut else mapped(np.zeros_like, obs),
        })  # fmt: skip
        returns[-1] = mapped(np.add, returns[-1], rows[-1]["rewards"])
        if not env.agents:
            observed = env.reset()[0]
            returns.append(dict.fromkeys(AGENTS, 0.0))
        obs = joint(observed)
    return mapped(lambda *leaves: np.stack(leaves), *rows), returns[:-1]


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_equals_a_serial_reference(mode):
    with RolloutCollector(
        [Relay] * 4, 7, seed=5, info_keys=["t"], num_workers=2, **mode.options, **FORK
    ) as c:
        rollouts = [mode.collect(c, policy) for _ in range(3)]
    parts = []
    for rollout in rollouts:
        got = fields(rollout) | {"final": rollout.padded_final_obs(), "t": rollout.infos["t"]}
        got["t"] = {agent: got["t"][agent] for agent in AGENTS}
        names = "obs", "actions", "is_first", "rewards", "terminated", "truncated", "t", "final"
        parts.append(as_numpy({name: got[name] for name in names}))
        assert {*rollout.infos, *rollout.next_infos} == {"t", "_t"}
        assert all(list(info) == ["t"] for info in rollout.episode_infos)
    whole = mapped(lambda *leaves: np.concatenate(leaves), *parts)
    for env in range(4):
        want, returns = serial_column(5 + env, 21)
        assert_same(mapped(lambda leaf: leaf[:, env], whole), want)  # noqa: B023
        for agent in AGENTS:
            got = [each.episode_returns[agent][each.episode_index[1] == env] for each in rollouts]
            assert np.concatenate(got).tolist() == [episode[agent] for episode in returns]


def test_a_restart_truncates_those_alive_and_keeps_their_last_observations(tmp_path):
    (fuse := tmp_path / "fuse").touch()
    with RolloutCollector([partial(Relay, fuse)], 4, seed=0, max_restarts=1, **FORK) as collector:
        rollout = collector.collect(policy)
    assert rollout.restarted[:, 0].tolist() == [False, True, False, False] and rollout.is_first[2, 0]
    row = partial(mapped, lambda leaf: leaf[1, 0])
    assert_same(row(rollout.truncated), row(rollout.obs["alive"]))
    assert_same(row(rollout.padded_final_obs()), row(rollout.obs))
    assert row(rollout.rewards) == dict.fromkeys(AGENTS, 0)


def test_a_normaliser_counts_only_the_agents_that_are_alive():
    normalizer = Normalizer(keys=["agents"])
    with RolloutCollector([Relay] * 4, 30, seed=0, normalizer=normalizer, num_workers=0) as collector:
        rollout = collector.collect(policy)
    saved, alive = normalizer.state_dict(), rollout.obs["alive"]
    for agent, stats in zip(AGENTS, saved["observations"], strict=True):
        assert stats["count"] == alive[agent].sum() + rollout.next_obs["alive"][agent].sum()
        assert abs(stats["mean"][0] - 5) < 0.5
    assert saved["returns"]["count"] == sum(each.sum() for each in alive.values())
    scale = np.sqrt(saved["returns"]["squares"][0] / saved["returns"]["count"])
    np.testing.assert_allclose(rollout.rewards["c"], rollout.raw_rewards["c"] / scale)


def test_a_real_env_gives_its_final_state_and_calls_reach_it():
    def stand(obs, ctx):
        assert ctx.infos == {}
        return {agent: np.zeros(2, int) for agent in obs["agents"]}

    make = partial(simple_spread_v4.parallel_env, max_cycles=3)
    (env := make()).reset(seed=1)
    for _ in range(3):
        env.step(dict.fromkeys(env.agents, 0))
    with RolloutCollector([make] * 2, 4, seed=0, context=True, num_workers=0) as collector:
        rollout = collector.collect(stand)
        assert_same(np.stack(collector.call("state")), rollout.next_obs["state"])
    assert_same(rollout.final_obs["state"][1], env.state())
    assert rollout.truncated["agent_0"][2].all() and rollout.episode_infos == [{}, {}]


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="frame_stack cannot be used with multi-agent envs"):
        RolloutCollector([Relay], 2, frame_stack=2, num_workers=0)
    backwards = Relay()
    backwards.possible_agents = AGENTS[::-1]
    with pytest.raises(ShmvecError, match="in the same order"):
        RolloutCollector([Relay, lambda: backwards], 2, num_workers=0)
