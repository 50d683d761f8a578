"""The engine beside torch. Its other tests run where torch is not installed."""

import os
from functools import partial

import numpy as np
import pytest
import torch

import shmvec
from tests.engine import test_values as values
from tests.support import Scripted, assert_same, run_script


@pytest.mark.parametrize("derive", [torch.from_numpy, torch.from_dlpack], ids=["tensor", "dlpack"])
def test_a_tensor_of_a_result_can_be_kept(derive):
    values.test_anything_derived_from_a_result_can_be_kept(derive)


def test_tensors_as_actions():
    with shmvec.Pool([values.Reuser], start_method="fork") as pool:
        pool.reset()
        pool.step(torch.ones(1, 2, requires_grad=True))
        pool.step(torch.ones(1, 2, dtype=torch.bfloat16))
        assert [action.dtype for action in pool.get_attr("actions")[0]] == [np.float32, np.float32]


def test_a_tensor_of_one_number_is_a_reward():
    assert_same(values.one_step([partial(Scripted, reward=torch.tensor(4.0))]).rewards, np.array([4.0]))
    values.test_anything_else_is_no_reward(torch.ones(2))


def test_workers_run_torch_after_the_parent_has(tmp_path):
    source = """
        import shmvec, torch
        from tests.support import counters
        torch.set_num_threads(4)
        work = lambda _: {"sum": (torch.ones(300, 300) @ torch.ones(300, 300)).exp2().numel(),
                          "threads": torch.get_num_threads()}
        work(None)
        with shmvec.Pool(counters(1, on_step=work), worker_threads=2, step_timeout=60) as pool:
            pool.reset()
            print(*pool.step([0]).infos["threads"], torch.get_num_threads())
    """
    assert run_script(source, tmp_path).split() == [str(min(2, os.cpu_count())), "4"]


def test_shared_tensors_are_shared_and_others_are_copied(tmp_path):
    source = """
        import shmvec, torch
        from tests.support import Probe
        opponent, own = torch.nn.Linear(1, 1).share_memory(), torch.zeros(100_000)

        def look(env):
            env.held[1][0] += 1
            return env.held[0].bias.item(), env.late.item(), env.held[1][0].item()

        with shmvec.Pool([lambda: Probe((opponent, own))] * 4, num_workers=2) as pool:
            late = torch.zeros(1).share_memory_()
            pool.set_attr("late", late)
            opponent.bias.data.fill_(3), late.fill_(4), own.fill_(9)
            print(set(pool.call("run", look)), own.is_shared())
            print(len(set(pool.call("run", lambda _: torch.rand(1).item()))))
    """
    assert run_script(source, tmp_path).splitlines() == ["{(3.0, 4.0, 1.0)} False", "4"]
