import os
import subprocess

from shmvec.rollouts.balance import _move
from tests.interrupts import Interrupter


def test_an_interrupt_leaves_no_worker_pinned():
    interrupter, allowed, place = Interrupter("rollouts/balance", "contextlib"), os.sched_getaffinity(0), True
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        while place:
            place = interrupter.run(lambda: _move({process.pid: max(allowed)}))
            assert os.sched_getaffinity(process.pid) == allowed, place
    assert interrupter.visited
