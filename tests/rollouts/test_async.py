import os
import signal
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch

from shmvec import EnvTimeoutError, RolloutCollector
from tests.episodes.episode_envs import FORK
from tests.support import counters, eventually, run_script


def zeros(obs):
    return np.zeros(len(obs), int)


def test_the_caller_goes_on_and_later_calls_wait():
    go = threading.Event()
    with RolloutCollector(counters(2, length=99), 3, num_workers=1, **FORK) as collector:
        first = collector.collect_async(lambda obs: go.wait() and zeros(obs))
        assert not first.done()
        threading.Timer(0.05, go.set).start()
        assert collector.get_attr("t") == [3, 3]
        second, third = collector.collect_async(zeros), collector.collect(zeros)
    assert [each.obs[0, 0, 2] for each in (first.result(), second.result(), third)] == [0, 3, 6]


def test_a_callback_can_start_the_next_rollout():
    go, futures = threading.Event(), []
    with RolloutCollector(counters(2, length=99), 3, num_workers=0) as collector:
        first = collector.collect_async(lambda obs: go.wait() and zeros(obs))
        first.add_done_callback(lambda _: futures.append(collector.collect_async(zeros)))
        go.set()
        assert eventually(lambda: futures)
        assert futures[0].result().obs[0, 0, 2] == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [np.zeros, lambda size: torch.nn.Parameter(torch.zeros(size))])
def test_weights_that_change_meanwhile_are_warned_of_and_recurrent_state_is_not(kind):
    def act(obs, ctx):
        go.wait()
        hidden[ctx.env_ids] += collector.num_envs
        return zeros(obs) + int(weights[0].item())

    go, weights, hidden = threading.Event(), kind(3), np.zeros((2, 5))
    with RolloutCollector(counters(2), 3, context=True, num_workers=0) as collector:
        go.set()
        collector.collect_async(act).result()
        go.clear()
        future = collector.collect_async(act)
        with torch.no_grad():
            weights += 1
        go.set()
        with pytest.raises(RuntimeWarning, match=r"'weights' changed while collect_async.*in_workers=True"):
            future.result()


def test_the_thread_has_the_callers_grad_mode():
    with RolloutCollector(counters(1), 1, num_workers=0) as collector, torch.no_grad():
        future = collector.collect_async(lambda obs: (zeros(obs), {"grad": [torch.is_grad_enabled()]}))
        assert not future.result().extras["grad"].any()


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}])
def test_close_cancels_a_rollout_whose_env_is_stuck(options, tmp_path):
    def stick(env):
        (tmp_path / "stuck").touch()
        time.sleep(600)

    collector = RolloutCollector(counters(1, on_step=stick), 3, close_timeout=0.1, **options, **FORK)
    future = collector.collect_async(zeros)
    assert eventually((tmp_path / "stuck").exists)
    with pytest.warns(Warning, match="kill"):
        collector.close()
    with pytest.raises(CancelledError, match="collector was closed"):
        future.result()


def test_step_timeout_ends_the_future():
    with RolloutCollector(counters(1), 3, step_timeout=0.3, **FORK) as collector:
        collector.collect(zeros)
        os.kill(collector.worker_pids[0], signal.SIGSTOP)
        with pytest.raises(EnvTimeoutError, match="step_timeout"):
            collector.collect_async(zeros).result()


def test_a_script_may_end_in_the_middle_of_a_rollout(tmp_path):
    source = """
        import time, shmvec
        from tests.support import Counter

        collector = shmvec.RolloutCollector([Counter], 10_000)
        future = collector.collect_async(lambda obs: time.sleep(0.1) or [0])
        print("the end")
    """
    assert run_script(source, tmp_path) == "the end\n"
