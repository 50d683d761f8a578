"""Each env gets its own copy of what its factory holds, without each paying for it."""

import ctypes
import dataclasses
import os
import threading

import numpy as np
import psutil
import pytest

import shmvec
from tests.support import Counter, Probe, assert_same

METHODS = pytest.mark.parametrize("method", [None, "fork"])


@METHODS
def test_large_arrays_arrive_as_they_are_and_writes_stay_the_envs_own(method, tmp_path):
    data = np.arange(600_000.0).reshape(-1, 3)
    fixed = data.copy()
    fixed.flags.writeable = False
    np.save(tmp_path / "data.npy", data)
    arrays = [data, data.T, data[1000:], data[:, 1], data[::-1], data.astype("M8[s]"), fixed]
    arrays += [
        np.zeros(50_000, "i1, f8"),
        np.load(tmp_path / "data.npy", mmap_mode="r"),
        np.full(50_000, None),
    ]

    def write(env):
        env.held[0][-1, 0] += 1 + env.index
        return env.held[0][-1, 0]

    with shmvec.Pool([lambda: Probe(arrays)] * 4, num_workers=2, start_method=method, max_restarts=1) as pool:
        want = [np.array(each) for each in arrays]
        data[0] = -1
        for got in pool.call("run", lambda env: [np.array(each) for each in env.held], env_ids=[0, 1]):
            assert_same(got, want)
        forms = pool.call("run", lambda env: [(type(each), each.flags.writeable) for each in env.held])
        assert forms == [[(type(each), each.flags.writeable) for each in arrays]] * 4
        assert pool.call("run", write) == [599_998] * 4
        os.kill(pool.worker_pids[0], 9)
        pool.reset()
        assert pool.call("run", write) == [599_998] * 2 + [599_999] * 2
    assert data[-1, 0] == 599_997


@METHODS
def test_envs_over_windows_of_one_array_do_not_copy_it(method):
    def private_bytes(data):
        fns = [lambda window=data[env:]: Probe(window) for env in range(8)]
        with shmvec.Pool(fns, num_workers=2, start_method=method) as pool:
            assert pool.call("run", lambda env: env.held.sum()) == [len(data) - env for env in range(8)]
            return sum(psutil.Process(pid).memory_full_info().uss for pid in pool.worker_pids)

    assert private_bytes(np.ones(10_000_000)) - private_bytes(np.ones(9)) < 40_000_000


class Unpicklable:
    def __reduce__(self):
        os.abort()


@dataclasses.dataclass
class Config:
    goals: list
    simulator: object


@pytest.mark.filterwarnings("error:an env factory")
def test_fork_inherits_objects_and_copies_plain_data():
    native = Unpicklable(), threading.Lock(), ctypes.CDLL(None), ctypes.c_int(1)
    config = Config([], native)

    def make():
        config.goals.append(shmvec.env_index())
        return Probe((config.goals, [*map(id, config.simulator)]))

    with shmvec.Pool([make] * 4, num_workers=2, start_method="fork") as pool:
        assert pool.get_attr("held") == [([env], [*map(id, native)]) for env in range(4)]


def test_fork_makes_separate_envs_of_one_that_is_captured():
    import gymnasium as gym

    for env in Counter(), gym.make("CartPole-v1"):
        with shmvec.Pool([lambda env=env: env] * 3, num_workers=1, start_method="fork") as pool:
            pool.reset(seed=[0, 0, 0])
            assert len({row.tobytes() for row in pool.step([0] * 3).obs}) == 1


def test_a_local_class_keeps_its_identity_under_fork():
    class Note:
        pass

    with shmvec.Pool([lambda: Probe(Note())], start_method="fork") as pool:
        assert type(pool.get_attr("held")[0]) is Note
        assert pool.call("run", lambda env: isinstance(env.held, Note)) == [True]
