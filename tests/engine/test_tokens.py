"""Semaphore tokens, which x86 takes late and other CPUs take at once."""

import time

import gymnasium as gym
import numpy as np
import psutil
import pytest

import shmvec
from shmvec.workers import link, waiter
from shmvec.workers.protocol import DEPTH
from tests.support import counters, eventually


def tokens_left(pool):
    return [semaphore.held[0].value for each in pool._stepper.group.links for semaphore in each._semaphores]


def wait_until_the_caller_sleeps(env):
    assert eventually(lambda: psutil.Process().parent().status() == psutil.STATUS_SLEEPING)


@pytest.mark.parametrize("most", [0, 100])
def test_steps_are_right_and_tokens_do_not_pile_up(most, monkeypatch):
    monkeypatch.setattr(link, "MOST_UNTAKEN", most)
    options = {"num_workers": 2, "worker_init": lambda _: setattr(waiter, "MOST_UNTAKEN", most)}
    with shmvec.Pool(counters(2, length=1000), **options) as pool:
        pool.reset()
        for step in range(1, 351):
            assert pool.step(np.full(2, step % 7)).obs[:, 2:].tolist() == [[step, step % 7]] * 2
            assert max(tokens_left(pool)) <= (most + DEPTH if most else 2)

        for env in range(2):
            pool._stepper.calls.apply(wait_until_the_caller_sleeps, [()], pool._stepper.select([env]))
        assert eventually(lambda: max(tokens_left(pool)) <= 1)  # That of the call itself may be left.


def test_lost_tokens_cost_no_step():
    with shmvec.Pool(counters(2, length=1000), num_workers=2) as pool:
        pool.reset()
        for step in range(1, 251):
            assert pool.step(np.ones(2, int)).obs[:, 2].tolist() == [step] * 2
            for each in pool._stepper.group.links if step % 50 == 0 else ():
                for semaphore in each._semaphores:
                    semaphore.take_up_to(1000)


def test_tokens_do_not_pile_up_while_a_first_ready_worker_is_never_idle():
    def make():
        return gym.wrappers.TransformReward(
            gym.make("CartPole-v1"), lambda reward: time.sleep(5e-4) or reward
        )

    with shmvec.Pool([make] * 2, num_workers=1, batch_size=1) as pool:
        pool.async_reset()
        for _ in range(5 * DEPTH):
            pool.send([0], pool.recv().env_ids)
        assert max(tokens_left(pool)) <= link.MOST_UNTAKEN + 2 * DEPTH
