import json
import os
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from shmvec import Normalizer, RolloutCollector, UsageError
from tests.rollouts.rollout_reference import Serial, Walk, mapped, policy
from tests.support import Counter, Scripted, assert_same, counters

VERSION_1 = Path(__file__).with_name("normalizer_v1.json")


def collector(normalizer, num_envs=4, horizon=6, **kwargs):
    return RolloutCollector(
        [Walk] * num_envs, horizon, seed=0, normalizer=normalizer, num_workers=0, **kwargs
    )


def trained(**settings):
    with collector(normalizer := Normalizer(**settings)) as c:
        c.collect(policy)
    return normalizer


def standardized(values, history, clip):
    history = np.concatenate(history)
    return np.clip((values - history.mean(0)) / np.sqrt(history.var(0) + 1e-8), -clip, clip)


@pytest.mark.parametrize("groups", [1, 2])
def test_equals_statistics_taken_directly(groups):
    close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    serial, history, returns, discounted = Serial([Walk] * 4, 6, seed=0), [], [], np.zeros(4)
    with collector(Normalizer(gamma=0.9, clip=1.5), groups=groups) as c:
        for _ in range(3):
            rollout, raw = c.collect(policy), serial.collect()
            seen, positions = rollout.obs["state"][0], raw["obs"]["state"][0]
            assert seen.dtype == np.float32
            assert_same(rollout.extras["value"], 2 * seen)
            history = history or [positions[0]]
            for t, group in np.ndindex(6, groups):
                rows = positions[t, group::groups]
                history += [rows] if t else []
                close(seen[t, group::groups], standardized(rows, history, 1.5))
            history.append(raw["next_obs"]["state"][0])
            for name in "next_obs", "final_obs":
                close(getattr(rollout, name)["state"][0], standardized(raw[name]["state"][0], history, 1.5))
            for rewards, ended in zip(raw["rewards"], raw["terminated"] | raw["truncated"], strict=True):
                returns.append(discounted := 0.9 * discounted + rewards)
                discounted = np.where(ended, 0, discounted)
            close(rollout.rewards, np.clip(raw["rewards"] / np.std(returns), -1.5, 1.5))
            for name in "raw_rewards", "episode_returns", "actions":
                assert_same(getattr(rollout, name), raw[name])
            assert_same(rollout.obs["image"], raw["obs"]["image"])
            assert_same(rollout.obs["state"][1], raw["obs"]["state"][1])


def test_either_half_can_be_off():
    raw = Serial([Walk] * 4, 6, seed=0).collect()
    with collector(Normalizer(observations=False)) as c:
        rollout = c.collect(policy)
        assert_same(rollout.obs, raw["obs"])
        assert (rollout.rewards != raw["rewards"]).all()
    with collector(Normalizer(rewards=False)) as c:
        assert_same(c.collect(policy).rewards, raw["rewards"])


def test_saved_then_loaded_frozen_at_another_env_count(tmp_path):
    normalizer = trained(gamma=0.5, clip=None)
    normalizer.save(tmp_path / "n.json")
    assert Normalizer.load(tmp_path / "n.json").state_dict() == normalizer.state_dict()
    loaded = Normalizer.load(tmp_path / "n.json", frozen=True)
    before, raw = loaded.state_dict(), Serial([Walk] * 7, 6, seed=0).collect()
    with collector(loaded, num_envs=7, groups=2) as c:
        rollout = c.collect(policy)
        assert loaded.state_dict() == before
        assert_same(rollout.obs, normalizer.normalize(raw["obs"]))
        one = mapped(lambda leaf: leaf[3], raw["next_obs"])
        assert_same(normalizer.normalize(one)["state"][0], rollout.next_obs["state"][0][3])
        loaded.frozen = False
        assert_same(mapped(lambda leaf: leaf[0], c.collect(policy).obs), rollout.next_obs)
        assert loaded.state_dict()["returns"]["count"] == 6 * (4 + 7)


def test_a_file_of_version_1_still_opens():
    """Never regenerate this file: it stands for those that users have."""
    normalizer = Normalizer.load(VERSION_1)
    assert (normalizer.frozen, normalizer.gamma, normalizer.clip) == (True, 0.9, 5)
    obs = normalizer.normalize({"image": 7, "state": ([3.0, 100.0], 1)})
    assert_same(obs, {"image": 7, "state": (np.array([1, 5], np.float32), 1)})
    with collector(normalizer) as c:
        rollout = c.collect(policy)
    np.testing.assert_allclose(rollout.rewards, np.clip(rollout.raw_rewards / 3, -5, 5))


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("no space left")

    Normalizer().save(path := tmp_path / "n.json")
    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        trained().save(path)
    assert path.read_bytes() == old
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3, but this shmvec reads up to 2; upgrade"),
        ("shmvec-normalizer", "other", "not a saved normaliser"),
        ("}}", "", "not a saved normaliser, or is damaged"),
        ('"mean"', '"average"', "damaged"),
        ('"shape": [2]', '"shape": [3]', "damaged"),
        ("40.0", "-40.0", "impossible"),
        ("40.0", "NaN", "impossible"),
        ('"count": 10', '"count": -1', "the count is -1"),
        ('"gamma": 0.9', '"gamma": 9', "gamma must be"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(old, new, message, tmp_path):
    text = json.dumps(json.loads(VERSION_1.read_text()))
    (path := tmp_path / "n.json").write_text(text.replace(old, new))
    with pytest.raises(ValueError, match=f"n.json.*{message}"):
        Normalizer.load(path)


def test_a_normaliser_that_does_not_fit_is_refused():
    with pytest.raises(
        ValueError, match=r"is for observation\['state'\]\[0\] of shape \(2,\), but .* \(4,\)"
    ):
        RolloutCollector(counters(2), 4, normalizer=trained(), num_workers=0)
    with pytest.raises(ValueError, match=r"use Normalizer\(observations=False\)"):
        RolloutCollector([partial(gym.make, "FrozenLake-v1")], 4, normalizer=Normalizer(), num_workers=0)
    with pytest.raises(UsageError, match="has seen no observation"):
        Normalizer().normalize(np.zeros(4))
    for settings in {"gamma": 2}, {"clip": 0}, {"clip": float("nan")}, {"rewards": "no"}:
        with pytest.raises((TypeError, ValueError), match=f"^{next(iter(settings))} must be"):
            Normalizer(**settings)


@pytest.mark.parametrize(("part", "name"), [(0, "observation"), (1, "the reward")])
def test_a_nan_names_its_env_and_spoils_no_statistics(part, name):
    class Spoilt(Counter):
        def step(self, action):
            result = list(super().step(action))
            result[part] *= np.nan if action else 1
            return tuple(result)

    with RolloutCollector([Spoilt] * 3, 2, normalizer=Normalizer(), num_workers=0) as c:
        c.collect(lambda obs: [0, 0, 0])
        before = c.normalizer.state_dict()
        with pytest.raises(ValueError, match=f"^env 2: {name}: .*nan.*call reset"):
            c.collect(lambda obs: [0, 0, 1])
        assert c.normalizer.state_dict() == before
        c.reset()
        assert np.isfinite(c.collect(lambda obs: [0, 0, 0]).obs).all()


def test_one_that_is_added_between_rollouts_counts_the_first_observations():
    with collector(None) as envs:
        envs.collect(policy)
        envs.normalizer = normalizer = Normalizer()
        envs.collect(policy)
    assert {entry["count"] for entry in normalizer.state_dict()["observations"]} == {4 * (6 + 1)}


def test_a_reward_that_overflows_the_statistics_names_its_env():
    env_fns = [partial(Scripted, reward=reward) for reward in (0.0, 1e200, 0.0)]
    with (
        RolloutCollector(env_fns, 4, normalizer=Normalizer(observations=False), num_workers=0) as c,
        pytest.raises(ValueError, match=r"^env 1: the discounted return: "),
    ):
        c.collect(lambda obs: [0, 0, 0])


@pytest.mark.parametrize("in_workers", [False, True])
def test_it_can_be_replaced_after_a_rollout_that_failed_before_its_first_step(in_workers):
    with collector(first := Normalizer()) as c:
        with pytest.raises(ZeroDivisionError):
            c.collect(lambda obs: 1 / 0, in_workers=in_workers)
        c.normalizer = None
        rollout = c.collect(policy, in_workers=in_workers)
    assert_same(rollout.obs, Serial([Walk] * 4, 6, seed=0).collect()["obs"])
    assert first.state_dict() == Normalizer().state_dict()


@pytest.mark.parametrize("key", [("red", 0), np.int64(3)])
def test_a_file_keeps_keys_that_are_tuples_or_numpy_scalars(key, tmp_path):
    def make():
        env = gym.make("CartPole-v1")
        space = gym.spaces.Dict({key: env.observation_space})
        return gym.wrappers.TransformObservation(env, lambda obs: {key: obs}, space)

    with RolloutCollector([make], 3, normalizer=Normalizer(keys=[(key,)]), num_workers=0) as c:
        c.collect(lambda obs: [0])
    c.normalizer.frozen = np.True_
    c.normalizer.save(path := tmp_path / "n.json")
    loaded, obs = Normalizer.load(path), {key: np.zeros(4)}
    assert loaded.state_dict() == c.normalizer.state_dict()
    assert_same(loaded.normalize(obs), c.normalizer.normalize(obs))
