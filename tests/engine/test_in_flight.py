"""What happens to steps in flight while the caller does something else."""

import logging
import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest

import shmvec
from shmvec.workers.supervisor import Supervisor


class Clock(gym.Env):
    """Observes its step count as a text. The action 1 runs `event`."""

    observation_space, action_space = gym.spaces.Text(9, charset="0123456789"), gym.spaces.Discrete(2)

    def __init__(self, event=None):
        self.event = event

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return "0", {}

    def step(self, action):
        self.steps += 1
        if action:
            self.event()
        return str(self.steps), 0.0, False, False, {}


def test_a_refused_reset_leaves_the_unfinished_rollout_whole():
    answers = iter([[0], [0], [0], None] + [[0]] * 7)
    with shmvec.RolloutCollector([Clock] * 2, 5, groups=2, num_workers=1) as collector:
        with pytest.raises(TypeError):
            collector.collect(lambda obs: next(answers))
        with pytest.raises(ValueError, match="negative"):
            collector.reset(seed=-1)
        assert collector.collect(lambda obs: next(answers)).obs.T.tolist() == [list("01234")] * 2


def test_recv_never_hands_out_a_step_that_was_cut_short():
    with shmvec.Pool([lambda: Clock(lambda: signal.raise_signal(signal.SIGINT))] * 2, num_workers=0) as pool:
        pool.reset()
        pool.send([0, 1])
        with pytest.raises(KeyboardInterrupt):
            pool.recv()
        for _ in range(2):
            with pytest.raises(shmvec.ShmvecError, match="reset the envs"):
                pool.recv()
        pool.async_reset()
        assert pool.recv().obs == ("0", "0")


def log_a_lot():
    time.sleep(0.3)
    for line in range(400):
        logging.getLogger("simulator").warning("line %d", line)
    time.sleep(0.2)


def test_a_worker_that_waits_for_its_log_records_to_be_read_has_not_hung():
    fns = [lambda: Clock(lambda: time.sleep(0.15)), lambda: Clock(log_a_lot)]
    with shmvec.Pool(fns, num_workers=2, batch_size=1, step_timeout=2) as pool:
        pool.reset()
        pool.send([1, 1])
        first = pool.recv().env_ids
        end = time.process_time() + 2.3
        while time.process_time() < end:  # A learner. Time asleep would count as a suspension.
            pass
        assert sorted([*first, *pool.recv().env_ids]) == [0, 1]


def test_a_restart_that_is_interrupted_counts_as_one_try_of_a_call(monkeypatch):
    replace, interrupts = Supervisor.replace, [signal.SIGINT] * 3

    def interrupted_replace(self, workers):
        if interrupts:
            signal.raise_signal(interrupts.pop())
        replace(self, workers)

    monkeypatch.setattr(Supervisor, "replace", interrupted_replace)
    arguments = lambda _: gym.make("CartPole-v1"), lambda obs: np.zeros(len(obs), int)
    with shmvec.WorkerSet(*arguments, num_workers=1, fragment_length=5, max_restarts=10) as workers:
        (worker,) = workers.remote_workers()
        os.kill(worker.pid, signal.SIGKILL)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                worker.sample()
        assert sum(map(len, worker.sample())) == 5
