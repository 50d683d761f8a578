"""Every way of collecting gives each env's serial trajectory."""

import copy
import itertools
import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation, TransformObservation

from shmvec import Normalizer, RolloutCollector
from tests.episodes.episode_envs import FORK
from tests.interrupts import Interrupter
from tests.rollouts.rollout_reference import MODES, Seeded, Serial, Walk, as_numpy, fields, mapped
from tests.support import assert_same

INFO_KEYS = {"action_mask": None, "cost": 0.0}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def stacking(fns, frames):
    def stacked(fn):  # The wrapper keeps the arrays that it is given, which these envs reuse.
        return FrameStackObservation(TransformObservation(fn(), copy.deepcopy, None), frames)

    return [partial(stacked, fn) for fn in fns] if frames else fns


def policy(obs, ctx=None):
    """Each row depends on all that its env's observation holds, stacked or not, and on nothing else."""
    image, (position, _) = obs["image"], obs["state"]
    actions = (np.asarray(image).reshape(len(image), -1).sum(1) % 5).astype(np.int32)
    extras = {"seen": obs, "state": (position * 2, {"h": position + 1})}
    if ctx is not None:
        extras["ctx"] = ctx.env_ids, ctx.is_first, ctx.infos["action_mask"]
    return actions, extras


def serial_policy(serial):
    def act(obs):
        actions, extras = policy(obs)
        is_first, infos = zip(*serial.contexts[-1], strict=True)
        context = np.arange(len(infos)), np.array(is_first), np.array([info["action_mask"] for info in infos])
        return actions, extras | {"ctx": context}

    return act


def comparable(rollout, frames):
    """Its fields as a serial run of stacking envs has them."""
    got = fields(rollout)
    if frames:
        got["obs"] = rollout.stacked(*np.indices(rollout.restarted.shape, sparse=True))
        assert_same(as_numpy(rollout.obs), mapped(lambda leaf: leaf[:, :, -1], as_numpy(got["obs"])))
    return as_numpy(got)


def assert_serial(rollout, serial, frames, restarts=None):
    got, want = comparable(rollout, frames), serial.collect(serial_policy(serial), restarts)
    assert_same(got, want)
    padded = mapped(np.zeros_like, want["obs"])
    mapped(lambda leaf, finals: leaf.__setitem__(want["final_index"], finals), padded, want["final_obs"])
    assert_same(as_numpy(rollout.padded_final_obs()), padded)


def make(mode, fns, horizon, frames, **options):
    options = {"seed": 3, "context": True, "info_keys": INFO_KEYS, "num_workers": 2} | options
    return RolloutCollector(fns, horizon, frame_stack=frames, **mode.options, **options, **FORK)


@each_mode
@pytest.mark.parametrize(
    ("horizon", "frames", "num_workers"), [(9, None, 2), (6, 3, 0), (2, 4, 1), (5, 1, 0)]
)
def test_equals_a_serial_reference(mode, horizon, frames, num_workers):
    fns = [Walk] * 5
    serial = Serial(stacking(fns, frames), horizon, 3, INFO_KEYS)
    with make(mode, fns, horizon, frames, num_workers=num_workers or mode.fewest_workers) as collector:
        rollouts = [mode.collect(collector, policy) for _ in range(5)]
        assert collector.stats()["steps"] == 5 * horizon * 5
    for rollout in rollouts:
        assert_serial(pickle.loads(pickle.dumps(rollout)), serial, frames)


@each_mode
def test_a_horizon_that_is_set_counts_from_the_next_rollout(mode):
    fns, horizons, rollouts = [Walk] * 5, [4, 7, 2], []
    with make(mode, fns, 3, 3, num_workers=mode.fewest_workers) as collector:
        for collector.horizon in horizons:
            rollouts.append(mode.collect(collector, policy))
    serial = Serial(stacking(fns, 3), 3, 3, INFO_KEYS)
    for serial.horizon, rollout in zip(horizons, rollouts, strict=True):
        assert_serial(rollout, serial, 3)


def test_groups_that_are_set_count_from_the_next_rollout_and_bad_ones_lose_no_step():
    sizes = set()

    def counting(obs, ctx):
        sizes.add(len(ctx.env_ids))
        return policy(obs, ctx)

    fns = [Walk] * 4
    serial = Serial(fns, 3, 3, INFO_KEYS)
    with RolloutCollector(fns, 3, seed=3, context=True, info_keys=INFO_KEYS, num_workers=0) as collector:
        assert_serial(collector.collect(policy), serial, None)
        collector.groups = 5
        with pytest.raises(ValueError, match="groups"):
            collector.collect(policy)
        collector.groups = 2
        assert_serial(collector.collect(counting), serial, None)
    assert sizes == {2}


@each_mode
@pytest.mark.parametrize(("frames", "restart"), [(3, "worker"), (None, "env")])
def test_equals_a_serial_reference_across_a_restart(mode, frames, restart, tmp_path):
    (fuse := tmp_path / "fuse").touch()
    fns = [Seeded] * 3 + [partial(Seeded, fuse, raises=restart == "env")]
    with make(mode, fns, 5, frames, max_restarts=1, restart=restart) as collector:
        rollouts = [mode.collect(collector, policy) for _ in range(4)]
        seeds = collector.get_attr("seed")
    restarted = np.concatenate([rollout.restarted for rollout in rollouts])
    assert restarted.sum(axis=0).tolist() == [0, 0, restart == "worker", 1]
    serial = Serial(stacking(fns[:1] * 4, frames), 5, 3, INFO_KEYS)
    for rollout in rollouts:
        assert_serial(
            rollout, serial, frames, {(t, env): seeds[env] for t, env in np.argwhere(rollout.restarted)}
        )


@each_mode
@pytest.mark.parametrize("frames", [None, 3])
def test_a_normaliser_counts_each_observation_once_and_the_rollout_holds_what_the_policy_saw(mode, frames):
    fns, normalizer = [Walk] * 4, Normalizer(clip=None)
    serial, positions = Serial(fns, 6, 3), []
    stacks = Serial(stacking(fns, frames), 6, 3)

    def steady(obs, ctx=None):
        return np.ones(len(obs["image"]), int), {"seen": obs}

    with make(
        mode, fns, 6, frames, normalizer=normalizer, num_workers=2 if frames else mode.fewest_workers
    ) as collector:
        for index in range(4):
            normalizer.frozen = index == 3
            got = comparable(mode.collect(collector, steady), frames)
            want, stacked = serial.collect(steady), stacks.collect(steady)
            assert_same(got["obs"], got["extras"]["seen"])
            assert_same(got["raw_rewards"], want["rewards"])
            for name in "next_obs", "final_obs", *["obs"] * normalizer.frozen:
                assert_same(got[name], normalizer.normalize(stacked[name]))
            positions.append(want["obs"]["state"][0])
    counted = np.concatenate(positions)[: 3 * 6 + 1].reshape(-1, 2)
    (saved,) = normalizer.state_dict()["observations"]
    assert saved["count"] == len(counted)
    np.testing.assert_allclose(saved["mean"], counted.mean(axis=0))


@each_mode
def test_a_policy_that_fails_loses_no_step(mode):
    def failing(obs, ctx):
        if ((obs["state"][1][:, -1] == 2).tolist() & (ctx.env_ids == 1)).any():
            raise ZeroDivisionError
        return policy(obs, ctx)

    fns, failures = [Walk] * 4, 0
    serial = Serial(stacking(fns, 2), 4, 3, INFO_KEYS)
    with make(mode, fns, 4, 2) as collector:
        for _ in range(6):
            try:
                rollout = mode.collect(collector, failing)
            except ZeroDivisionError:
                rollout, failures = mode.collect(collector, policy), failures + 1
            assert_serial(rollout, serial, 2)
        assert collector.stats()["steps"] == 6 * 4 * 4
    assert failures >= 3


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("groups", [""]),
        ("batch_size", ["schedules", "scaling"]),
        ("in_workers", ["collector", "in_workers", "balance", "builder"]),
        ("async", ["collector", "background"]),
    ],
)
def test_an_interrupt_anywhere_loses_no_step(name, files):
    mode, fns, interrupter = MODES[name], [Walk] * 4, Interrupter(*(f"shmvec/rollouts/{x}" for x in files))
    normalizer = Normalizer(keys=["state"])
    serial = Serial(stacking(fns, 2), 3, 3, INFO_KEYS)

    def act(obs, ctx=None):
        return policy(obs)[0], {}

    with make(mode, fns, 3, 2, normalizer=normalizer) as collector:
        for count in itertools.count(1):
            kept = []
            place = interrupter.run(lambda: kept.append(mode.start(collector, act)))  # noqa: B023
            got = comparable(mode.finish(kept[0]) if kept else mode.collect(collector, act), 2)
            want = serial.collect(act)
            for key in "raw_rewards", "infos", "is_first", "episode_infos", "episode_returns", "next_infos":
                assert_same(got[key], want[key], f"{key} after an interrupt at {place}")
            for key in "obs", "final_obs":
                assert_same(got[key]["image"], want[key]["image"], f"{key} after an interrupt at {place}")
            assert normalizer.state_dict()["observations"][0]["count"] == (count * 3 + 1) * 4, place
            if place is None:
                break
        assert collector.stats()["steps"] == count * 3 * 4
    assert count > 30


@each_mode
def test_the_caller_may_write_into_all_that_it_gets(mode):
    def spoil(leaf):
        if not isinstance(leaf, list):
            leaf[...] = 1

    def vandal(obs, ctx):
        answer = copy.deepcopy(policy(obs, ctx))
        mapped(spoil, (obs, ctx.env_ids, ctx.is_first, ctx.infos))
        return answer

    fns = [Walk] * 4
    serial = Serial(stacking(fns, 3), 2, 3, INFO_KEYS)
    with make(mode, fns, 2, 3, num_workers=mode.fewest_workers) as collector:
        for _ in range(4):
            assert_serial(rollout := mode.collect(collector, vandal), serial, 3)
            mapped(spoil, fields(rollout))
