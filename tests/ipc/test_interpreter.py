import os
import signal

import pytest

import shmvec
from shmvec.ipc.interpreter import Interpreter
from tests.support import counters, eventually


@pytest.mark.parametrize(("code", "exitcode"), [("exit(3)", 3), ("import os; os.abort()", -signal.SIGABRT)])
def test_the_exit_code_can_be_read_again(code, exitcode):
    process = Interpreter(["-c", code], os.environ, 2)
    assert eventually(lambda: process.exitcode is not None)
    assert process.exitcode == process.exitcode == exitcode
    process.close()
    with pytest.raises(ChildProcessError):
        os.waitpid(process.pid, os.WNOHANG)


def test_one_that_is_dropped_leaves_no_zombie():
    pid = Interpreter(["-c", "import time; time.sleep(600)"], os.environ, 2).pid
    with pytest.raises(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)


def test_a_worker_keeps_none_of_the_parents_descriptors():
    read, write = os.pipe2(os.O_NONBLOCK)
    with shmvec.Pool(counters(1)):
        os.close(write)
        assert os.read(read, 1) == b""
    os.close(read)
