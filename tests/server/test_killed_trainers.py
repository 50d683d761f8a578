"""A trainer may be killed anywhere: in the handshake, while it links up, mid-step or while it closes."""

import multiprocessing
import os
import random
import time

import posix_ipc
import psutil
import pytest

import shmvec
from shmvec.ipc import segment
from shmvec.ipc.descriptors import Descriptor
from shmvec.server.remote import RemoteSupervisor, ask_status
from shmvec.workers import link
from tests.server.support import assert_equals_a_serial_run, stand_still
from tests.support import eventually


def train(started, pause):
    # A POSIX segment has a name for some microseconds, and a kill just then leaves an empty file.
    segment._in_shm = lambda size: None
    started.set()
    while True:
        with shmvec.connect("walk", wait=None) as envs:
            envs.set_attr("pause", pause)
            envs.reset()
            for _ in range(10):
                stand_still(envs)
                envs.call("oddities")


def test_the_next_trainer_is_right_after_each_of_twenty_kills(walk):
    with shmvec.connect("walk") as envs:
        pids = envs.worker_pids
    chance, forks = random.Random(0), multiprocessing.get_context("fork")
    cut_short, logged = 0, len(walk.log.read_text())
    for kill in range(20):
        assert eventually(lambda: ask_status("walk")["trainer"] is None)
        started = forks.Event()
        trainer = forks.Process(target=train, args=(started, chance.choice([0, 0.002])))
        trainer.start()
        try:
            assert started.wait(20)
            time.sleep(chance.uniform(0, chance.choice([0.01, 0.1])))
            cut_short += ask_status("walk")["trainer"] is not None
        finally:
            trainer.kill()
            trainer.join()
        assert trainer.exitcode == -9
        with shmvec.connect("walk") as envs:
            assert envs.worker_pids == pids
            envs.set_attr("pause", 0)
            assert_equals_a_serial_run(envs, seed=kill, steps=8)
    assert cut_short
    assert "dropping" not in walk.log.read_text()[logged:]


def test_semaphores_of_a_trainer_killed_as_it_links_up_are_removed(walk):
    supervisor = RemoteSupervisor("walk", {})
    wiring = supervisor.attach(0)
    posix_ipc.Semaphore(wiring.semaphores[0], posix_ipc.O_CREX).close()
    wiring.channel.close()
    supervisor.close()
    with shmvec.connect("walk"), pytest.raises(posix_ipc.ExistentialError):
        posix_ipc.Semaphore(wiring.semaphores[0])


@pytest.mark.parametrize("where", ["Segment", "Semaphore", "wait_readable"])
def test_ctrl_c_while_linking_up_costs_no_env(walk, monkeypatch, where):
    with shmvec.connect("walk") as envs:
        pids = envs.worker_pids
    worker, attach, copies = psutil.Process(pids[0]), RemoteSupervisor.attach, []

    def attach_to_a_slow_worker(*args):
        wiring = attach(*args)
        worker.suspend()
        copies.append(Descriptor.open(os.dup, wiring.channel.fileno()))  # As a slow server still has one.
        return wiring

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(RemoteSupervisor, "attach", attach_to_a_slow_worker)
        patch.setattr(link, where, interrupt)
        shmvec.connect("walk")
    worker.resume()
    with shmvec.connect("walk") as envs:
        assert envs.worker_pids == pids, caught  # As in a notebook, the traceback is still there.
    copies.pop().close()
