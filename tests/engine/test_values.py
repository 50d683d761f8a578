"""Inputs that make vector envs return wrong data."""

import gc
import os
import random
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import shmvec
from tests.support import Counter, Scripted, assert_same, counters

IMAGE = spaces.Box(0, 255, (64, 64, 3), np.uint8)
SEEN = spaces.Dict(image=IMAGE, t=spaces.Discrete(10_000))


def camera(index):
    return Scripted(SEEN, lambda t: {"image": np.full(IMAGE.shape, (t + index) % 256, np.uint8), "t": t})


CAMERAS = [partial(camera, index) for index in range(4)]
ZEROS = np.zeros(4, int)


def test_every_result_can_be_kept():
    serial = SyncVectorEnv(CAMERAS)
    serial.reset()
    with shmvec.ShmVectorEnv(CAMERAS, copy=False) as envs:
        envs.reset()
        kept = [envs.step(ZEROS) for _ in range(500)]
    gc.collect()
    assert_same(kept, [serial.step(ZEROS) for _ in range(500)])


@pytest.mark.parametrize(
    "derive",
    [lambda row: row, np.from_dlpack, memoryview, lambda row: row.reshape(-1)[5:]],
    ids=["slice", "dlpack", "memoryview", "reshaped"],
)
def test_anything_derived_from_a_result_can_be_kept(derive):
    with shmvec.Pool(CAMERAS, start_method="fork") as pool:
        pool.reset()
        kept = [derive(pool.step(ZEROS).obs["image"][3]) for _ in range(500)]
    assert [set(np.unique(np.asarray(row))) for row in kept] == [{(t + 3) % 256} for t in range(1, 501)]


def test_large_results_are_not_copied_and_their_slots_come_round_again():
    with shmvec.Pool(CAMERAS, start_method="fork") as pool:
        image, addresses = pool.reset().obs["image"], set()
        for _ in range(50):
            image = pool.step(ZEROS).obs["image"]
            assert not image.flags.owndata
            addresses.add(image.ctypes.data)
    assert len(addresses) == 2


def test_a_result_held_by_a_forked_child_stays_as_it_is():
    read, write = os.pipe()
    with shmvec.Pool(CAMERAS, start_method="fork") as pool:
        image = pool.reset().obs["image"]
        if not (child := os.fork()):
            os.read(read, 1)
            os._exit(int(image[0].any()))
        del image
        for _ in range(10):
            pool.step(ZEROS)
        os.write(write, b"!")
        assert os.waitpid(child, 0)[1] == 0
    os.close(read), os.close(write)


def test_masked_reset_keeps_the_other_rows_even_if_the_caller_wrote_over_them():
    with shmvec.ShmVectorEnv(CAMERAS, context="fork") as envs:
        envs.reset()
        envs.step(ZEROS)[0]["image"][:] = 99
        obs, _ = envs.reset(options={"reset_mask": np.array([False, True, False, False])})
    assert obs["t"].tolist() == [1, 0, 1, 1]
    assert obs["image"][:, 0, 0, 0].tolist() == [1, 1, 3, 4]


class Reuser(gym.Env):
    observation_space = action_space = spaces.Box(-9, 9, (2,))

    def __init__(self):
        self.obs, self.reward = np.zeros(2, np.float32), np.zeros(1)
        self.info, self.actions = {"array": np.zeros(2), "list": []}, []

    def reset(self, *, seed=None, options=None):
        self.obs[:] = self.info["array"][:] = self.reward[:] = 0
        self.info["list"].clear()
        return self.obs, self.info

    def step(self, action):
        self.actions.append(action)
        action *= 2
        self.obs[:] = self.info["array"][:] = self.reward[:] = 5
        self.info["list"].append(5)
        return self.obs, self.reward, True, False, self.info


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_may_reuse_its_buffers_and_keep_its_actions(workers):
    actions = np.ones((2, 2), np.float32)
    with shmvec.Pool([Reuser] * 2, num_workers=workers, start_method="fork") as pool:
        pool.reset()
        batch = pool.step(actions)
        pool.step(actions + 1)
        assert_same(pool.get_attr("actions")[1], [np.full(2, 2, np.float32), np.full(2, 4, np.float32)])
    assert (actions == 1).all()
    assert batch.obs.tolist() == batch.infos["array"].tolist() == [[0, 0]] * 2
    assert batch.rewards.tolist() == [5, 5]
    final = batch.infos["final_info"]
    assert batch.infos["final_obs"][1].tolist() == final["array"][1].tolist() == [5, 5]
    assert final["list"].tolist() == [[5], [5]]


def test_actions_arrive_in_the_callers_dtype():
    with shmvec.Pool([Reuser], start_method="fork") as pool:
        pool.reset()
        dtypes = [np.float64, np.float32, np.int8, np.complex64, np.float64]
        for dtype in dtypes:
            pool.step(np.ones((1, 2), dtype))
        assert [action.dtype for action in pool.get_attr("actions")[0]] == dtypes


def test_a_reset_by_hand_cancels_the_automatic_one():
    with shmvec.Pool(counters(2, length=1), autoreset_mode="NextStep", start_method="fork") as pool:
        pool.reset()
        assert pool.step([0, 0]).terminated.all()
        pool.reset(env_ids=[0])
        assert pool.step([7, 7]).obs.tolist() == [[0, 1, 1, 7], [1, 1, 0, -1]]


def one_step(fns, **options):
    with shmvec.Pool(fns, start_method="fork", **options) as pool:
        pool.reset()
        return pool.step(np.zeros(len(fns), int))


def test_any_single_number_is_a_reward():
    rewards = [3, np.float32(0.1), np.int8(-2), np.array([1.5]), np.array([[2]]), True]
    batch = one_step([partial(Scripted, reward=reward) for reward in rewards], num_workers=2)
    assert_same(batch.rewards, np.array([3, np.float32(0.1), -2, 1.5, 2, 1], np.float64))


@pytest.mark.parametrize("reward", [np.ones(2), None, "1", 1j], ids=repr)
def test_anything_else_is_no_reward(reward):
    with pytest.raises(ValueError, match="env 1: the reward must be one number"):
        one_step([Scripted, partial(Scripted, reward=reward)], num_workers=1)


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Box(0, 1, (2,), np.float16), np.array([0.1, 0.7], np.float16)),
        (spaces.Box(0, 1, (2,), bool), np.array([True, False])),
        (spaces.Box(0, 2**64 - 1, (1,), np.uint64), np.array([2**64 - 1], np.uint64)),
        (spaces.Box(0, 2**64 - 1, (2,), np.uint64), [2**63 + 1, 1]),
        (spaces.Box(0, 1, ()), np.float32(0.3)),
        (spaces.Box(0, 1, (), np.float64), 0.3),
        (spaces.Box(0, 1, (2,)), np.array([0.1, 0.2])),
        (spaces.Box(0, 9, (3, 2), np.int64), np.arange(6).reshape(2, 3).T),
        (spaces.Box(0, 9, (3,), np.int64), np.arange(6)[::-2]),
        (spaces.Box(0, 9999, (60, 50), np.int64), np.arange(3000).reshape(50, 60).T),
        (spaces.Box(0, 9, (2,), np.int32), np.array([1, 2], ">i4")),
        (spaces.Box(0, 1, (0,)), np.zeros(0, np.float32)),
    ],
    ids=lambda x: repr(x)[:40],
)
def test_observations_are_exact(space, value):
    batch = one_step([partial(Scripted, space, lambda _: value, length=1)] * 3, num_workers=2)
    assert_same(batch.obs, np.array([value] * 3, space.dtype))
    assert_same(batch.infos["final_obs"][2], value)


@pytest.mark.parametrize("shape", [(4, 1), (2, 2), (1, 4), (3,)])
def test_a_later_env_of_a_worker_cannot_slip_in_another_shape(shape):
    space = spaces.Box(0, 1, (4,))
    fns = [partial(Scripted, space, lambda _, each=each: np.ones(each, np.float32)) for each in [(4,), shape]]
    with pytest.raises(ValueError, match="env 1: observation has shape"):
        one_step(fns, num_workers=0)


def test_a_later_env_of_a_worker_may_have_another_dtype_of_the_same_size():
    space = spaces.Box(0, 1, (4,))
    fns = [partial(Scripted, space, lambda _, each=each: np.ones(4, each)) for each in ["f4", "i4", ">f4"]]
    assert_same(one_step(fns, num_workers=0).obs, np.ones((3, 4), np.float32))


def test_keys_may_come_in_another_order():
    space = spaces.Dict(b=spaces.Tuple([spaces.Discrete(9), spaces.Dict(x=spaces.Discrete(9))]), a=IMAGE)
    fns = [partial(Scripted, space, lambda t: {"a": np.ones(IMAGE.shape, np.uint8), "b": [t, {"x": 5}]})] * 2
    serial = SyncVectorEnv(fns)
    serial.reset()
    want, got = serial.step([0, 0])[0], one_step(fns).obs
    assert_same(got, want)
    assert list(got) == list(want)


class Moods(spaces.Space):
    pass


def test_only_leaves_of_no_fixed_size_leave_shared_memory():
    space = spaces.Dict(image=IMAGE, mood=Moods(), text=spaces.Text(9))
    image = np.ones(IMAGE.shape, np.uint8)
    fns = [partial(Scripted, space, lambda t: {"image": image, "mood": {t}, "text": "a" * t})] * 4
    with shmvec.Pool(fns, start_method="fork") as pool:
        pool.reset()
        before = pool.stats()["control_bytes"]
        first, second = pool.step(ZEROS).obs, pool.step(ZEROS).obs
        assert pool.stats()["control_bytes"] - before < image.nbytes
    assert (first["mood"], first["text"], second["text"]) == (({1},) * 4, ("a",) * 4, ("aa",) * 4)
    assert first["image"].all()


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"pos": np.ones(1, np.int32)}, r'env 2: observation\["pos"\] has shape \(1,\), .* says \(4,\)'),
        ({"pos": 1}, r'env 2: observation\["pos"\] has shape \(\)'),
        ({"pos": np.ones((1, 4), np.int32)}, r'env 2: observation\["pos"\] has shape \(1, 4\)'),
        ({"position": 1}, r'env 2: observation\["pos"\] is missing'),
        ({"pos": None}, r'env 2: observation\["pos"\] is None'),
        (None, r'env 2: observation\["pos"\] is missing'),
        ({"pos": [1, 2, 3, 1.7]}, r"env 2: .* cannot represent"),
        ({"pos": [1, 2, 3, 1 << 40]}, r"env 2: .* cannot represent"),
    ],
)
def test_an_observation_that_does_not_fit_names_env_and_leaf(obs, message):
    space, good = spaces.Dict(pos=spaces.Box(0, 9, (4,), np.int32)), {"pos": np.ones(4, np.int32)}
    fns = [partial(Scripted, space, lambda t, bad=bad: obs if bad and t else good) for bad in (0, 0, 1)]
    with pytest.raises(ValueError, match=message):
        one_step(fns, num_workers=1)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_no_info_value_is_cut(workers):
    script = [(1, 0.33, 2), (1, 2, 3), (0.5, None, 1), (True, 5, 1), (1 << 70, 1, 2), ((1 << 60) + 1, 0.5, 1)]
    script += [(np.ones(2), np.ones(3), 1), (np.float32(0.1), 0.1, np.int8(1)), ("a", {"b": 1}, 2)]
    with shmvec.Pool(
        counters(3, length=99, on_step=lambda env: {"x": script[env.t - 1][env.index]}),
        num_workers=workers,
        start_method="fork",
    ) as pool:
        pool.reset()
        for values in script:
            got = pool.step([0, 0, 0]).infos["x"].tolist()
            assert all(map(np.array_equal, np.array(got, object), np.array(values, object))), (got, values)


def test_infos_stay_with_their_env():
    def info(env):
        return (
            {f"k{env.t}": {"s": "é" * env.t, "r": [[1], [env.t, 2]]}} if env.index == 2 and env.t % 2 else {}
        )

    fns = counters(4, on_step=info)
    serial = SyncVectorEnv(fns, autoreset_mode="SameStep")
    serial.reset()
    with shmvec.Pool(fns, start_method="fork") as pool:
        pool.reset()
        for _ in range(12):
            assert_same(pool.step(ZEROS).infos, serial.step(ZEROS)[4])


def test_huge_infos_and_endless_new_keys():
    def info(env):
        return {f"key{env.t}": env.t} | ({"big": np.full(300_000, env.t)} if env.t % 500 == 0 else {})

    with shmvec.Pool(counters(1, length=9999, on_step=info), start_method="fork") as pool:
        pool.reset()
        for t in range(1, 1501):
            infos = pool.step([0]).infos
            assert infos[f"key{t}"] == t
        assert_same(infos["big"], np.full((1, 300_000), 1500))


@pytest.mark.parametrize("method", [None, "fork", "spawn", "forkserver"])
def test_unseeded_workers_draw_different_streams(method):
    fns = counters(3, on_step=lambda _: {"numpy": np.random.random(), "python": random.random()})
    with shmvec.Pool(fns, num_workers=3, start_method=method) as pool:
        pool.reset()
        infos = pool.step([0] * 3).infos
    assert len({*infos["numpy"], *infos["python"]}) == 6


def test_bounds_may_differ_but_shapes_may_not():
    def boxed(high, size=2):
        return partial(Scripted, spaces.Box(0, high, (size,)), lambda _: np.full(size, high, np.float32))

    with shmvec.ShmVectorEnv([boxed(1), boxed(2)], context="fork", observation_mode="different") as envs:
        assert envs.reset()[0].tolist() == envs.observation_space.high.tolist() == [[1, 1], [2, 2]]
    with pytest.raises(RuntimeError, match=r'env 1 has .* observation_mode="different"'):
        shmvec.ShmVectorEnv([boxed(1), boxed(2)], context="fork")
    with pytest.raises(RuntimeError, match=r"env 2 has .* shapes"):
        shmvec.ShmVectorEnv([boxed(1), boxed(2), boxed(1, 3)], context="fork", observation_mode="different")


def test_wrong_actions_step_no_env():
    with shmvec.ShmVectorEnv(counters(3, length=99), context="fork") as envs:
        envs.reset()
        for t, bad in enumerate([[1, 1], np.ones(4, int), np.ones((3, 1), int), [[1], 1, 1], []], 1):
            with pytest.raises(ValueError, match="action"):
                envs.step(bad)
            assert envs.step(np.full(3, t))[0][:, 2:].tolist() == [[t, t]] * 3
        with pytest.raises(TypeError, match="batch"):
            envs.step(1)


def test_no_stale_reply_after_a_timeout():
    fns = counters(2, on_step=lambda env: time.sleep(0.3 * (env.index == env.t == 1)) or {"t": env.t})
    with shmvec.ShmVectorEnv(fns, context="fork", num_workers=2) as envs:
        envs.reset()
        envs.step_async([1, 1])
        with pytest.raises(shmvec.EnvTimeoutError, match="1 did not finish"):
            envs.step_wait(0.05)
        obs, rewards, *_, infos = envs.step([2, 2])
        assert obs[:, 2:].tolist() == [[2, 2]] * 2
        assert rewards.tolist() == infos["t"].tolist() == [2, 2]
        assert envs.get_attr("t") == (2, 2)


@pytest.mark.parametrize(("keep", "later"), [(False, None), (True, {"level": 3})])
def test_options_persist_only_on_request(keep, later):
    with shmvec.Pool(counters(2, length=1), start_method="fork") as pool:
        pool.reset(options={"level": 3}, keep_options=keep)
        pool.step([0, 0])
        assert pool.get_attr("options") == [[{"level": 3}, later]] * 2


def test_set_attr_reaches_the_layer_that_owns_the_name():
    with shmvec.Pool([lambda: gym.Wrapper(gym.Wrapper(Counter()))], start_method="fork") as pool:
        pool.reset()
        pool.set_attr("length", 1)
        assert pool.step([0]).terminated.all()


@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "ale_py:ALE/Pong-v5"])
def test_steady_stepping_sends_no_byte_over_the_control_channel(env_id):
    fns = [partial(gym.make, env_id, max_episode_steps=10)] * 2
    for mode in "NextStep", "SameStep":
        with shmvec.ShmVectorEnv(fns, autoreset_mode=mode) as envs:

            def episode_ends(steps):
                return sum(envs.step(envs.action_space.sample())[3].sum() for _ in range(steps))

            envs.reset(seed=0)
            episode_ends(12)  # Each form of info is announced once.
            before = envs.stats()["control_bytes"]
            assert before > 0
            assert episode_ends(44) >= 8
            assert envs.stats()["control_bytes"] == before
