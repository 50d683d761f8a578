import gc
import mmap
import os
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from shmvec import CompiledEnv, RolloutCollector, ShmvecError, UsageError
from shmvec.rollouts.rings import MOST_LENT
from tests.conftest import descriptors
from tests.episodes.episode_envs import FORK
from tests.rollouts.rollout_reference import Echo, Serial, Walk, arrays, assert_rollout, mapped, policy
from tests.support import Counter, assert_same, counters

FNS = [Walk] * 5


def zeros(obs):
    return np.zeros(len(obs), int)


@pytest.mark.parametrize(
    ("horizon", "groups", "num_workers"), [(9, 1, 2), (9, 2, 2), (3, 3, 1), (1, 2, 0), (6, 5, 0), (1, 1, 0)]
)
def test_equals_a_serial_reference_and_so_does_the_context(horizon, groups, num_workers):
    serial, seen = Serial(FNS, horizon, seed=3), []

    def watch(obs, ctx):
        seen.append(ctx)
        return policy(obs)

    options = {"num_workers": num_workers} | (FORK if groups > 1 else {})
    with RolloutCollector(FNS, horizon, seed=3, groups=groups, context=True, **options) as c:
        rollouts = [c.collect(watch) for _ in range(8)]
        assert c.stats()["steps"] == 8 * horizon * 5
    gc.collect()
    for rollout in rollouts:
        assert_rollout(rollout, serial.collect())
        assert mapped(
            lambda leaf: leaf.flags.c_contiguous and leaf.flags.writeable, arrays(rollout)
        ) == mapped(lambda _: True, arrays(rollout))
    assert len(seen) == 8 * horizon * groups
    for turn, ctx in enumerate(seen):
        t, group = divmod(turn, groups)
        assert ctx.env_ids.tolist() == list(range(group, 5, groups))
        is_first, infos = zip(*serial.contexts[t][group::groups], strict=True)
        assert ctx.is_first.tolist() == list(is_first)
        for key in "action_mask", "note":
            np.testing.assert_array_equal(ctx.infos[key], [info[key] for info in infos])


def test_a_real_env_with_tensors_as_actions():
    fns = [partial(gym.make, "Pendulum-v1", max_episode_steps=7)] * 3
    weight = torch.tensor(1.5, requires_grad=True)

    def on_tensors(obs):
        obs = torch.from_numpy(obs)
        return obs[:, :1] * weight, {"value": obs[:, 2] * weight}

    serial = Serial(fns, 10, seed=0)
    with RolloutCollector(fns, 10, seed=0, num_workers=0) as collector:
        for _ in range(2):
            want = serial.collect(lambda obs: (obs[:, :1] * 1.5, {"value": obs[:, 2] * 1.5}))
            assert_rollout(collector.collect(on_tensors), want)


def test_bfloat16_answers_arrive_as_float32():
    half = torch.full((2, 1), 0.5, dtype=torch.bfloat16)
    with RolloutCollector([partial(gym.make, "Pendulum-v1")] * 2, 1, num_workers=0) as collector:
        rollout = collector.collect(lambda obs: (half, {"value": half}))
    assert_same([rollout.actions, rollout.extras["value"]], [np.full((1, 2, 1), 0.5, np.float32)] * 2)


@pytest.mark.parametrize("groups", [1, 3])
def test_compiled_envs(groups):
    def lean(obs):
        return (obs[:, 2] > 0.02).astype(np.int64) | (obs[:, 0] > 0.03), {}

    fns = [CompiledEnv.builtin("shmvec/CartPole-v1", max_episode_steps=15)] * 7
    serial = Serial(fns, 20, seed=0)
    with RolloutCollector(fns, 20, seed=0, groups=groups, num_workers=0) as collector:
        for _ in range(2):
            assert_rollout(rollout := collector.collect(lean), serial.collect(lean))
    assert rollout.terminated.any() and len(rollout.final_obs)


def test_a_final_observation_that_does_not_fit_names_its_env():
    class Short(Counter):
        def step(self, action):
            return np.zeros(4 - self.index), 0, False, True, {}

    with (
        RolloutCollector([partial(Short, 0), partial(Short, 1)], 2, num_workers=0) as collector,
        pytest.raises(ValueError, match=r"env 1: the final observation has shape \(3,\)"),
    ):
        collector.collect(zeros)


def test_one_group_steps_while_the_policy_acts_for_the_other(tmp_path):
    def report(env):
        if env.index == 0:
            (tmp_path / "fifo").write_text(str(env.t))

    def wait_for_group_0(obs, ctx):
        if ctx.env_ids[0] == 1:
            heard.append((tmp_path / "fifo").read_text())
        return zeros(obs)

    os.mkfifo(tmp_path / "fifo")  # Each end blocks until the other is there.
    heard = []
    with RolloutCollector(counters(2, on_step=report), 3, groups=2, num_workers=1, **FORK) as collector:
        collector.collect(wait_for_group_0, context=True)
    assert heard == ["1", "2", "3"]


def test_any_number_of_rollouts_or_scraps_of_them_can_be_kept():
    serial, rings = Serial(FNS, 2, seed=0), lambda: sum("shmvec" in to for to in descriptors().values())
    with RolloutCollector(FNS, 2, seed=0, num_workers=1, **FORK) as collector:
        collector.collect(policy)
        serial.collect()
        idle = rings()
        kept = [torch.from_numpy(collector.collect(policy).obs["image"][1, 2:]) for _ in range(3 * MOST_LENT)]
        assert rings() == idle + MOST_LENT
        for scrap in kept:
            assert_same(scrap.numpy(), serial.collect()["obs"]["image"][1, 2:])
        del kept, scrap
        assert_rollout(collector.collect(policy), serial.collect())
        assert rings() == idle + 1


def test_observations_are_the_shared_memory_and_a_loop_uses_two_rings():
    with RolloutCollector(counters(2), 4, num_workers=0) as collector:
        addresses, rewards = set(), []
        for _ in range(6):
            rollout = collector.collect(zeros)
            assert isinstance(rollout.obs.base, mmap.mmap)
            addresses.add(rollout.obs.ctypes.data)
            rewards.append(rollout.rewards)
    assert len(addresses) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_rollout_held_by_a_forked_child_is_never_written_again():
    read, write = os.pipe()
    with RolloutCollector(counters(2), 4, num_workers=0) as collector:
        obs = collector.collect(zeros).obs
        before = obs.copy()
        if not (child := os.fork()):
            os.read(read, 1)
            os._exit(int((obs != before).any()))
        del obs
        for _ in range(3):
            collector.collect(zeros)
        os.write(write, b"!")
        assert os.waitpid(child, 0)[1] == 0
    os.close(read)
    os.close(write)


@pytest.mark.parametrize("groups", [1, 2])
def test_the_caller_may_write_into_all_that_it_gets(groups):
    def vandal(obs, ctx):
        answer = policy(obs)
        mapped(lambda leaf: leaf.fill(1), (obs, ctx.env_ids, ctx.is_first, ctx.infos))
        return answer

    serial = Serial(FNS, 5, seed=0)
    with RolloutCollector(FNS, 5, seed=0, groups=groups, context=True, num_workers=0) as collector:
        for _ in range(4):
            assert_rollout(rollout := collector.collect(vandal), serial.collect())
            mapped(lambda leaf: leaf.fill(1), arrays(rollout))


@pytest.mark.parametrize("extras", [False, True])
def test_nested_actions_and_leaves_of_no_fixed_size(extras):
    def grow(obs):
        assert type(obs[0]) is tuple
        actions = [text + "a" for text in obs[0]], {"n": obs[1]["n"] + 1}
        return (actions, {"x": obs[1]["n"]}) if extras else actions

    with RolloutCollector([Echo] * 3, 3, groups=2, num_workers=int(extras), **FORK) as collector:
        rollout, later = collector.collect(grow), collector.collect(grow)
    assert rollout.obs[0].T.tolist() == [["", "a", ""]] * 3
    assert rollout.actions[0].T.tolist() == [["a", "aa", "a"]] * 3
    assert rollout.actions[1]["n"].T.tolist() == [[1, 2, 1]] * 3
    assert rollout.final_obs[0].tolist() == ["aa"] * 3
    assert rollout.next_obs[0].tolist() == later.obs[0][0].tolist() == ["a"] * 3
    assert list(rollout.extras) == ["x"] * extras


def test_a_value_of_a_wider_dtype_is_not_cut():
    values = iter([1, 0.5, True])
    with RolloutCollector(counters(2), 3, num_workers=0) as collector:
        rollout = collector.collect(lambda obs: ((0, 1), {"v": [next(values)] * 2}))
    assert rollout.extras["v"][:, 0].tolist() == [1, 0.5, 1]
    assert rollout.actions.tolist() == [[0, 1]] * 3


def test_reset_and_reaching_into_the_envs():
    with RolloutCollector(counters(2, length=9), 3, seed=7, num_workers=0) as collector:
        collector.collect(zeros)
        collector.set_attr("length", 2, env_ids=[1])
        with pytest.raises(ValueError, match="seeds must not be negative"):
            collector.reset(seed=-5)
        assert collector.collect(zeros).episode_lengths.tolist() == [4, 2]
        collector.reset(seed=20, options={"level": 2})
        assert collector.get_attr("seeds") == [[7, 20], [8, None, None, 21]]
        assert collector.get_attr("options")[0] == [None, {"level": 2}]
        rollout = collector.collect(zeros)
        assert (rollout.episode_lengths.tolist(), rollout.episode_returns.tolist()) == ([2], [3])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"horizon": 0}, ValueError, "horizon must be an integer"),
        ({"horizon": 10**12}, ValueError, "horizon must be an integer from 1 to"),
        ({"groups": 3}, ValueError, "groups must be an integer from 1 to 2, not 3"),
        ({"groups": True}, ValueError, "groups must be an integer"),
        ({"seed": "1"}, TypeError, "seed must be"),
        ({"normalizer": True}, TypeError, "normalizer must be a shmvec.Normalizer"),
        ({"num_worker": 1}, TypeError, "did you mean 'num_workers'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        RolloutCollector(counters(2), **{"horizon": 4, "num_workers": 0} | arguments)


def test_a_rollout_too_large_for_memory_is_refused():
    class Huge(Counter):
        observation_space = spaces.Box(0, 1, (1 << 20,), np.uint8)

        def _observe(self, action):
            return np.zeros(1 << 20, np.uint8)

    with RolloutCollector([Huge], 1 << 25, num_workers=0) as c, pytest.raises(ShmvecError, match="horizon"):
        c.collect(zeros)


def test_misuse_is_refused():
    def from_a_thread(obs):
        def intrude():
            with pytest.raises(UsageError, match="another thread") as raised:
                collector.collect(zeros)
            refusals.append(raised.typename)

        (thread := threading.Thread(target=intrude)).start()
        thread.join()
        return zeros(obs)

    refusals = []
    with RolloutCollector(counters(2), 1, num_workers=0) as collector:
        collector.collect(from_a_thread)
        assert refusals == ["UsageError"]
        with pytest.raises(TypeError, match="policy must be a function"):
            collector.collect([0, 0])
        with pytest.raises(UsageError, match="must not call its collector"):
            collector.collect(lambda obs: collector.reset() or zeros(obs))
    with pytest.raises(UsageError, match="closed"):
        collector.collect(zeros)
