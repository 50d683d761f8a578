"""What a learner takes from a rollout, and what a policy may return."""

import gc
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from shmvec import Normalizer, RolloutCollector, UsageError, batched
from tests.conftest import descriptors
from tests.episodes.episode_envs import FORK
from tests.rollouts.rollout_reference import Echo, Walk, policy
from tests.support import Scripted, assert_same, counters, run_script


def zeros(obs):
    return np.zeros(len(obs), int)


def test_infos_of_every_kind_and_of_the_step_that_ends_an_episode():
    def report(env):
        last = {"success": np.bool_(env.index), "episode": {"r": 1.5}} if env.t == env.length else {}
        return {"cost": env.t if env.t < 3 else 0.5, "name": f"t{env.t}"} | last

    keys = ["cost", "name", "success", "episode", "absent"]
    with RolloutCollector(
        counters(2, length=3, on_step=report), 2, info_keys=keys, num_workers=0
    ) as collector:
        _, second, _, fourth = (collector.collect(zeros) for _ in range(4))
    always, never = np.ones((2, 2), bool), np.zeros((2, 2), bool)
    ends = np.array([[True, True], [False, False]])
    want = {
        "cost": np.array([[0.5, 0.5], [1, 1]]),
        "name": np.array([["t3", "t3"], ["t1", "t1"]], object),
        "success": np.array([[False, True], [False, False]]),
        "episode": {"r": 1.5 * ends, "_r": ends},
        "absent": np.zeros((2, 2)),
    }
    masks = {"_cost": always, "_name": always, "_success": ends, "_episode": ends, "_absent": never}
    assert_same(second.infos, want | masks)
    assert second.episode_infos == [
        {"cost": 0.5, "name": "t3", "success": success, "episode": {"r": 1.5}} for success in (False, True)
    ]
    assert_same([fourth.infos["episode"], fourth.infos["success"]], [{"r": 0.0 * ends, "_r": never}, never])


def test_numeric_infos_are_not_pickled():
    fns = counters(4, on_step=lambda env: {"cost": 0.5, "mask": np.ones(3, bool)})
    with RolloutCollector(fns, 20, info_keys=["cost", "mask"], num_workers=2, **FORK) as collector:
        collector.collect(zeros)
        before = collector.stats()["control_bytes"]
        assert collector.collect(zeros).infos["mask"].shape == (20, 4, 3)
        assert collector.stats()["control_bytes"] == before


@pytest.mark.parametrize("changed", [np.zeros(3), {"x": 1.0}])
def test_an_info_that_changes_its_shape_is_refused(changed):
    fns = counters(2, on_step=lambda env: {"x": changed if env.t == 2 else np.zeros(2)})
    with (
        RolloutCollector(fns, 3, info_keys=["x"], num_workers=0) as collector,
        pytest.raises(ValueError, match=r"the info 'x'.* has changed its shape"),
    ):
        collector.collect(zeros)


def test_episodes_without_infos_each_have_a_dict_of_their_own():
    with RolloutCollector(counters(2, length=2), 4, num_workers=0) as collector:
        rollout = collector.collect(zeros)
    rollout.episode_infos[0]["mine"] = 1
    assert rollout.episode_infos == [{"mine": 1}, {}, {}, {}]
    with pytest.raises(UsageError, match="needs a collector with frame_stack"):
        rollout.stacked([0], [0])


def test_a_tuple_is_a_nest_unless_it_is_a_row_for_each_env():
    h, c = np.arange(12.0).reshape(2, 2, 3)
    with RolloutCollector(counters(2), 1, num_workers=0) as collector:
        extras = collector.collect(lambda obs: (zeros(obs), {"lstm": (h, c), "rows": (h[0], h[1])})).extras
        assert_same(extras, {"lstm": (h[None], c[None]), "rows": h[None]})
        with pytest.raises(ValueError, match=r"extra 'lstm'\[0\] has shape \(1, 2, 3\)"):
            collector.collect(lambda obs: (zeros(obs), {"lstm": (h[None], c[None])}))


def test_jax_arrays_and_their_bfloat16(tmp_path):
    source = """
        import gymnasium as gym, jax.numpy as jnp, numpy as np, shmvec

        half = jnp.full((2, 1), 0.5, jnp.bfloat16)
        with shmvec.RolloutCollector([lambda: gym.make("Pendulum-v1")] * 2, 2, num_workers=0) as collector:
            for actions in half, np.asarray(half), jnp.full((2, 1), 0.5):
                rollout = collector.collect(lambda obs: (actions, {"carry": (half, half > 0)}))
                (value, flag), taken = rollout.extras["carry"], rollout.actions
                print(taken.dtype, taken.sum(), value.dtype, value.sum(), flag.dtype)
    """
    assert run_script(source, tmp_path) == "float32 2.0 float32 2.0 bool\n" * 3


def test_on_a_device_the_policy_gets_tensors_and_its_extras_keep_their_dtype():
    weight = torch.tensor(0.5, requires_grad=True)

    def act(obs):
        return torch.zeros(len(obs), dtype=torch.int64), {
            "value": (obs[:, 2] * weight).bfloat16(),
            "n": [1, 2],
        }

    with RolloutCollector(counters(2), 3, device="cpu", num_workers=0) as collector:
        with torch.inference_mode():
            rollout = collector.collect(act)
        collector.collect(act)
    assert rollout.extras["value"].dtype == torch.bfloat16
    assert rollout.extras["value"].tolist() == [[0, 0], [0.5, 0.5], [1, 1]]
    assert rollout.extras["n"].tolist() == [[1, 2]] * 3
    assert all(map(torch.is_tensor, (rollout.actions, rollout.next_obs, rollout.padded_final_obs())))
    (rollout.obs[..., 2] * weight).sum().backward()
    assert weight.grad == 6


def test_stacked_takes_indices_as_numpy_does():
    with RolloutCollector(counters(2, length=9), 3, frame_stack=3, num_workers=0) as collector:
        collector.collect(zeros)
        rollout = collector.collect(zeros)
    assert rollout.stacked(torch.tensor([0, -1]), [1, 0])[..., 2].tolist() == [[1, 2, 3], [3, 4, 5]]
    assert rollout.stacked(0, 1).shape == (3, 4) and rollout.stacked([], []).shape == (0, 3, 4)
    with pytest.raises(IndexError):
        rollout.stacked([3], [0])
    with pytest.raises(TypeError, match="must be integers"):
        rollout.stacked(rollout.is_first, 0)


def test_the_memory_of_a_rollout_that_is_no_longer_needed_is_given_back():
    def rings():
        gc.collect()
        return sum("shmvec" in to for to in descriptors().values())

    frame = np.zeros(1 << 20, np.uint8)
    fns = [partial(Scripted, spaces.Box(0, 1, frame.shape, np.uint8), lambda t: frame)] * 2
    with RolloutCollector(fns, 9, num_workers=1, **FORK) as collector:
        rollout = collector.collect(zeros)
        one = rings()
        rollout = collector.collect(zeros)
        assert rings() == one + 1
        del rollout
        collector.collect(zeros)
        assert rings() == one


def test_with_batch_size_the_other_envs_go_on_while_one_is_stuck(tmp_path):
    def stick(env):
        while env.index == 0 and not (tmp_path / "go").exists():
            pass

    def act(obs, ctx):
        calls.append(ctx.env_ids.tolist())
        if sum(env in (2, 3) for call in calls for env in call) == 2 * 6:
            (tmp_path / "go").touch()
        return zeros(obs)

    calls = []
    with RolloutCollector(counters(4, on_step=stick), 6, batch_size=2, num_workers=2, **FORK) as collector:
        rollout = collector.collect(act, context=True)
    assert [*map(sorted, calls[:7])] == [[0, 1], *[[2, 3]] * 6]
    assert rollout.obs[:, :, 2].T.tolist() == [[0, 1, 2, 3, 4, 0]] * 4


def test_natively_batched_envs():
    fns = batched(partial(gym.make_vec, "CartPole-v1", max_episode_steps=3, vectorization_mode="sync"), 2)
    with RolloutCollector(fns, 7, frame_stack=2, num_workers=0) as collector:
        rollout = collector.collect(zeros)
    assert rollout.is_first[:, 0].tolist() == [True, False, False] * 2 + [True]
    assert_same(rollout.final_obs[:, 0], rollout.obs[rollout.final_index])


@pytest.mark.parametrize(
    ("fn", "arguments", "error", "message"),
    [
        (Walk, {"info_keys": "cost"}, TypeError, "info_keys must be a list"),
        (Walk, {"batch_size": 3}, ValueError, "batch_size must be an integer from 1 to 2"),
        (Walk, {"batch_size": 1, "groups": 2}, ValueError, "pass only one"),
        (Walk, {"frame_stack": 0}, ValueError, "frame_stack must be an integer"),
        (Echo, {"frame_stack": 2}, ValueError, r"fixed size, but observation\[0\] has none"),
        (Walk, {"device": "gpu"}, ValueError, "device must be a torch device"),
        (Walk, {"normalizer": Normalizer(keys=["image"])}, ValueError, "'image' leads to no floating-point"),
    ],
)
def test_what_cannot_work_is_refused(fn, arguments, error, message):
    with pytest.raises(error, match=message):
        RolloutCollector([fn] * 2, 2, num_workers=0, **arguments)


def masked(name, high):
    space = spaces.Dict({"x": spaces.Box(-9, 9, (1,)), name: spaces.Box(0, high, (2,))})
    return [partial(Scripted, space, lambda t: {"x": [float(t)], name: [1.0, 0.0]})] * 2


@pytest.mark.parametrize(("name", "high"), [("action_mask", 9), ("allowed", 1)])
def test_a_leaf_that_looks_like_a_mask_is_warned_of_once_and_keys_leave_it_alone(name, high, tmp_path):
    def act(obs):
        return zeros(obs["x"])

    with (
        RolloutCollector(masked(name, high), 3, normalizer=Normalizer(), num_workers=0) as collector,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        collector.collect(act)
        collector.collect(act)
        collector.normalizer = Normalizer(keys=["x"])
        rollout = collector.collect(act)
    assert [(f'"{name}"] looks like a mask' in str(each.message), each.filename) for each in caught] == [
        (True, __file__)
    ]
    assert rollout.obs[name].tolist() == [[[1, 0]] * 2] * 3 and abs(rollout.obs["x"]).max() < 2


def test_a_normalisers_keys_are_saved(tmp_path):
    normalizer = Normalizer(keys=[("state", 0)])
    with RolloutCollector([Walk] * 2, 3, normalizer=normalizer, num_workers=0) as collector:
        collector.collect(policy)
    normalizer.save(tmp_path / "saved.json")
    loaded = Normalizer.load(tmp_path / "saved.json")
    assert loaded.keys == [("state", 0)] and loaded.state_dict() == normalizer.state_dict()
    assert (loaded.state_dict()["version"], Normalizer().state_dict()["version"]) == (2, 1)
    for keys, error in ("x", TypeError), ([], ValueError):
        with pytest.raises(error, match="keys"):
            Normalizer(keys=keys)


def test_an_info_key_that_never_comes_is_named_once_episodes_have_ended():
    with RolloutCollector(counters(2, length=3), 2, info_keys=["sucess"], num_workers=0) as collector:
        with warnings.catch_warnings(action="error"):
            collector.collect(zeros)
        with pytest.warns(UserWarning, match="no env has given the info 'sucess'"):
            collector.collect(zeros)
