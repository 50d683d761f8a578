"""Policies that take a context, and a mapping that is chosen for each episode."""

import functools
import itertools
import signal
from collections import defaultdict
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

from shmvec import DatasetReader, DatasetWriter, Fragment, WorkerSet, torch_policy
from tests.interrupts import Interrupter
from tests.support import assert_same
from tests.workerset.parts import (
    Constant,
    Duel,
    Recurrent,
    Relay,
    alone,
    assert_same_fragments,
    counter,
    league,
    league_across_a_restart,
    league_mapping,
)


def serial_steps(seed, vector_index):
    """Each step of one `Duel` of a `league`, without end."""
    env = Duel()
    for number in itertools.count():
        obs, infos = env.reset(None if number else seed)
        episode_id, sums = (seed << 32) + number, dict.fromkeys(env.agents, np.zeros(2))
        mapping = league_mapping(None, SimpleNamespace(id=episode_id))
        for t in range(env.left):
            actions = {a: (infos[a]["mask"].argmax() + 2 * (mapping[a] == "old")) % 5 for a in env.agents}
            following, rewards, ended, _, infos = env.step(actions)
            for k, a in enumerate(env.possible_agents):
                step = mapping[a], *obs[a], *following[a], actions[a], rewards[a], ended[a], *infos[a]["mask"]
                yield (episode_id, t, a), (*step, *sums[a], t, 2 * vector_index + k)
                sums[a] = sums[a] + obs[a]
            obs = following


def assert_serial(fragments):
    """Returns how many seeded runs of an env the fragments hold."""
    runs = defaultdict(list)
    for f in fragments:
        (h, c), ids, following = f.extras["state"], f.extras["seen"]["id"], f.next_obs
        for i, episode_id in enumerate(f.episode_ids.tolist()):
            step = f.policy_id, *f.obs[i], *following[i], f.actions[i], f.rewards[i], f.terminated[i]
            row = (episode_id, f.t[i], f.agent_id), (*step, *f.infos[i]["mask"], *h[i], c[i], ids[i])
            runs[episode_id >> 32, f.vector_index].append(row)
    for source, rows in runs.items():
        assert sorted(rows) == list(itertools.islice(serial_steps(*source), len(rows)))
    return len(runs)


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_mode": "complete_episodes"}, {"fragment_length": 1}, {"env_processes": 1}],
    ids=str,
)
def test_a_league_of_recurrent_policies_equals_a_serial_run(options):
    with league(num_workers=0, **options) as workers:
        samples = [workers.sample() for _ in range(20)]
        episodes = workers.finished_episodes()
    fragments = list(itertools.chain(*samples))
    assert assert_serial(fragments) == 2
    assert {type(f.policy_id) for f in fragments} | {type(f.agent_id) for f in fragments} == {str}
    for sample in samples:
        keys = [(f.vector_index, f.agent_id, f.policy_id) for f in sample]
        assert keys == sorted(set(keys))
    assert len({tuple(episode.policy_mapping.values()) for episode in episodes}) == 3
    for episode in episodes:
        assert episode.policy_mapping == league_mapping(None, episode)
        for agent, total in episode.agent_rewards.items():
            own = [f.rewards[f.episode_ids == episode.id].sum() for f in fragments if f.agent_id == agent]
            assert sum(own) == total


def test_state_outlasts_a_sync_and_a_replacement_begins_anew():
    assert assert_serial(league_across_a_restart("local")) == 4


def test_one_ctrl_c_anywhere_changes_nothing():
    interrupter = Interrupter("workerset/run", "workerset/lineup", "workerset/acting", "workerset/parts")
    with league(num_workers=0) as troubled, league(num_workers=0) as calm:
        got, count = troubled.sample(), 2
        while interrupter.run(lambda: got.extend(troubled.sample())):
            got.extend(troubled.sample())
            count += 1
        assert count > 100
        assert_same_fragments(got, [each for _ in range(count) for each in calm.sample()])
    assert assert_serial(got) == 2


@pytest.mark.parametrize(("where", "runs"), [("policy", 4), ("mapping", 2)])
def test_a_second_ctrl_c_never_advances_a_state_twice(where, runs):
    calls = itertools.count()

    def pressing(function):
        def call(*args):
            result = function(*args)
            if next(calls) == 2:
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
            return result

        return call

    mapping = pressing(league_mapping) if where == "mapping" else league_mapping
    with league(num_workers=0, episode_mapping_fn=mapping) as workers:
        if where == "policy":
            workers.local_worker().policies["main"] = pressing(Recurrent())
        with pytest.raises(KeyboardInterrupt):
            workers.sample()
        assert assert_serial(workers.sample() + workers.sample()) == runs


def test_a_function_gets_the_infos_of_its_observations_whatever_happens_to_fragments():
    def policy(obs, ctx):
        return ctx.infos["action_mask"].argmax(axis=1), {
            "first": ctx.is_first,
            "mask": ctx.infos["action_mask"],
        }

    callbacks = {"on_episode_step": lambda worker, episode: episode.info["action_mask"].fill(0)}
    options = {"envs_per_worker": 3, "fragment_length": 5, "max_steps": 3, "callbacks": callbacks}
    with alone(lambda _: gym.make("Taxi-v4"), policy, context=True, **options) as workers:
        batch = Fragment.concat(workers.sample() + workers.sample())
    taxi = gym.make("Taxi-v4").unwrapped
    assert_same(batch.extras, {"first": batch.t == 0, "mask": np.array([*map(taxi.action_mask, batch.obs)])})


def test_an_agent_that_joins_late_begins_with_its_first_step():
    def policy(obs, ctx):
        return np.zeros(len(obs), int), {"first": ctx.is_first, "id": ctx.env_ids}

    options = {"policy_mapping_fn": lambda agent: agent == "wide", "envs_per_worker": 2, "fragment_length": 6}
    with alone(Relay, {False: policy, True: policy}, context=True, **options) as workers:
        late = workers.sample()[4]
    assert (late.agent_id, late.extras["first"].tolist()) == ("late", [True, False, False, True])
    assert late.extras["id"].tolist() == [4] * 4


class Lstm(torch.nn.Module):
    def __init__(self, observation_space, action_space, size):
        super().__init__()
        self.cell, self.state = torch.nn.LSTMCell(4, size), torch.zeros(2, 2, size)

    def forward(self, obs, ctx):
        self.state[:, ctx.env_ids[ctx.is_first]] = 0
        h, c = self.state[:, ctx.env_ids]
        self.state[:, ctx.env_ids] = torch.stack(self.cell(obs, (h, c)))
        return torch.zeros(len(obs), dtype=torch.int64), {"state": (h, c)}


def test_a_learner_can_replay_an_lstm_across_a_sync(capfd):
    options = {"num_workers": 1, "envs_per_worker": 2, "fragment_length": 5, "context": True}
    with WorkerSet(counter, functools.partial(Lstm, size=3), **options) as workers:
        first = workers.sample()
        workers.sync_weights()
        whole = Fragment.concat([first[1], workers.sample()[1]])
        cell = workers.local_worker().get_policy().cell
    for t, obs, *stored in zip(whole.t, whole.obs, *whole.extras["state"], strict=True):
        if t == 0:
            state = torch.zeros(3), torch.zeros(3)
        np.testing.assert_allclose(stored, torch.stack(state).detach(), atol=1e-6)
        state = cell(torch.from_numpy(obs).float(), state)
    assert "as it acts" not in capfd.readouterr().err


@pytest.mark.filterwarnings("always:policy 'default' changes")
def test_state_that_a_sync_would_overwrite_is_warned_of_once(capfd):
    class Exposed(Recurrent):
        get_weights = None

    with WorkerSet(Duel, Exposed, num_workers=1, context=True) as workers:
        workers.sample()
    assert capfd.readouterr().err.count("policy 'default' changes 'h' as it acts") == 1


def test_each_filter_counts_only_what_its_policy_saw():
    with league(num_workers=0, observation_filter="mean_std", batch_mode="complete_episodes") as filtered:
        filtered.sample(), filtered.sample()
        filters = filtered.get_filters()
    with league(num_workers=0, batch_mode="complete_episodes") as raw:
        fragments = raw.sample() + raw.sample()
    for policy_id in "main", "old":
        seen = np.concatenate([f.obs for f in fragments if f.policy_id == policy_id])
        assert filters[policy_id]["obs"]["count"] == len(seen)
        assert filters[policy_id]["obs"]["mean"] == pytest.approx(seen.mean(axis=0))


def test_datasets_keep_nested_extras_and_whole_episodes_of_each_policy(tmp_path):
    spaces = Duel().observation_space("left"), Duel().action_space("left")
    with league(num_workers=0, output=tmp_path / "each") as workers:
        fragments = [fragment for _ in range(6) for fragment in workers.sample()]
    with DatasetWriter(tmp_path / "all", *spaces) as writer:
        writer.write(fragments)
    each = [episode for name in ("main", "old") for episode in DatasetReader(tmp_path / f"each/{name}-v0")]
    for episodes in each, list(DatasetReader(tmp_path / "all")):
        assert assert_serial(episodes) == 2 and sum(map(len, episodes)) == sum(map(len, fragments))
        assert all(episode.t[0] == 0 and type(episode.extras["state"]) is tuple for episode in episodes)


def test_agents_that_a_mapping_leaves_out_keep_their_usual_policy():
    def make(mapping, **options):
        policies = {"narrow": Constant, "wide": Constant, "old": Constant()}
        usual = {"early": "narrow", "late": "narrow", "wide": "wide"}.get
        return alone(Relay, policies, policy_mapping_fn=usual, episode_mapping_fn=mapping, **options)

    with make(
        lambda worker, episode: {"wide": "old"} if episode.id % 2 else {}, fragment_length=8
    ) as workers:
        played = [(f.agent_id, f.policy_id, len(f)) for f in workers.sample()]
    assert played == [("early", "narrow", 4), ("late", "narrow", 6), ("wide", "wide", 4), ("wide", "old", 4)]
    with (
        make(lambda *_: {"wide": "narrow"}) as workers,
        pytest.raises(ValueError, match="each kind of agent"),
    ):
        workers.sample()
    with pytest.raises(ValueError, match="need the spaces of policy 'old'"):
        make(lambda *_: {}, observation_filter="mean_std")


def test_without_a_context_a_tuple_is_still_a_row_for_each_env():
    def policy(obs):
        return [0, 0], {"rows": tuple(obs), "nest": {"index": obs[:, 0]}}

    with alone(policies=policy, envs_per_worker=2, fragment_length=3) as workers:
        for fragment in workers.sample():
            assert_same(fragment.extras, {"rows": fragment.obs, "nest": {"index": fragment.obs[:, 0]}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episode_mapping_fn": lambda episode: {}}, r"must take \(worker, episode\)"),
        ({"episode_mapping_fn": lambda *_: "default"}, r"must return a dict .* the agents are \[None\]"),
        ({"episode_mapping_fn": lambda *_: {"x": "default"}}, "names the agent 'x'"),
        ({"episode_mapping_fn": lambda *_: {None: "x"}}, "episode_mapping_fn names the policy 'x'"),
        ({"episode_mapping_fn": lambda *_: {}, "policies": {1: Constant, 2: Constant}}, "name every agent"),
        ({"context": True, "policies": lambda *spaces: Constant()}, "from its spaces, pass a class"),
        ({"context": True, "policies": torch_policy(torch.nn.Identity())}, "takes no context"),
        ({"policies": lambda obs: ([0], {"s": (obs, obs)})}, r"\(h, c\), needs context=True"),
        ({"context": True, "policies": lambda obs, _: ([0], {"s": (obs, 1)})}, r"extra 's\[1\]' has shape"),
        ({"policies": lambda obs: ([0], {"s": {obs[0, 2]: obs}})}, "return the same at each step"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message), alone(**options) as workers:
        workers.sample()
