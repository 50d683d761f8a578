"""Terminals, schedulers, clocks, closed streams and forks of the trainer."""

import os
import pty
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec.ipc import linux, process
from tests.support import ROOT, Scripted, counters, eventually, is_running, run_script, start_script


def test_an_env_may_use_the_terminal_and_ctrl_c_reaches_only_the_trainer():
    source = """if True:
        import os, termios, time, shmvec
        from tests.support import counters

        def touch(env):
            termios.tcsetattr(1, termios.TCSANOW, termios.tcgetattr(1))
            print("printed", flush=True)
            try:
                os.read(os.open("/dev/tty", os.O_RDONLY), 1)
            except OSError:
                return {}

        modes = termios.tcgetattr(1)
        modes[3] |= termios.TOSTOP
        termios.tcsetattr(1, termios.TCSANOW, modes)
        with shmvec.Pool(counters(2, on_step=touch), num_workers=2) as pool:
            pool.reset()
            pool.step([0, 0])
            try:
                print("press", flush=True)
                time.sleep(60)
            except KeyboardInterrupt:
                print("rewards", pool.step([0, 0]).rewards)
    """
    near, far = pty.openpty()
    command = [sys.executable, "-c", f"import os; os.login_tty({far})\n{source}"]
    with subprocess.Popen(command, cwd=ROOT, pass_fds=[far]) as trainer, open(near, "r+b", 0) as terminal:
        os.close(far)
        try:
            printed = b""
            for word, key in (b"press", b"\x03"), (b"]", b""):
                while word not in printed:
                    printed += terminal.read(999)
                terminal.write(key)
            assert trainer.wait(20) == 0
        finally:
            trainer.kill()
    assert printed.count(b"printed") == 4
    assert b"rewards [2. 2.]" in printed


def test_a_worker_that_stays_stopped_is_reported(monkeypatch):
    monkeypatch.setattr(process, "STOPPED_SECONDS", 0.5)
    with shmvec.Pool(counters(4), num_workers=2, start_method="fork") as pool:
        pool.reset()
        os.kill(pid := pool.worker_pids[1], signal.SIGSTOP)
        with pytest.raises(shmvec.WorkerDiedError, match="envs 2, 3, was stopped by a signal"):
            pool.step([0] * 4)
    assert not is_running(pid)


def test_time_in_which_the_job_is_suspended_is_no_hang(tmp_path):
    source = """
        import os, time, shmvec
        from tests.support import counters
        def wait_for_test(env):
            print(os.getpid(), flush=True)
            while not os.path.exists("resumed"):
                time.sleep(0.01)
        with shmvec.ShmVectorEnv(counters(1, on_step=wait_for_test), step_timeout=2) as envs:
            envs.reset()
            envs.step_async([0])
            print(envs.step_wait(timeout=2)[1])
    """
    with start_script(source, tmp_path) as trainer:
        pids = trainer.pid, int(trainer.stdout.readline())
        time.sleep(0.2)
        for number, seconds in (signal.SIGSTOP, 2.5), (signal.SIGCONT, 0.2):
            for pid in pids:
                os.kill(pid, number)
            time.sleep(seconds)
        (tmp_path / "resumed").touch()
        assert trainer.communicate(timeout=60) == ("[1.]\n", "")


CLOCK = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/time.h>
#include <time.h>
int clock_gettime(clockid_t id, struct timespec *now) {
    int status = ((int (*)(clockid_t, struct timespec *))dlsym(RTLD_NEXT, "clock_gettime"))(id, now);
    if (id == CLOCK_REALTIME) now->tv_sec += 3600;
    return status;
}
int gettimeofday(struct timeval *now, void *zone) {
    int status = ((int (*)(struct timeval *, void *))dlsym(RTLD_NEXT, "gettimeofday"))(now, zone);
    now->tv_sec += 3600;
    return status;
}
"""


def test_a_wall_clock_that_is_set_back_delays_no_timeout(tmp_path):
    """The process reads a time an hour ahead of the kernel's, as if that were then set back."""
    (tmp_path / "clock.c").write_text(CLOCK)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "clock.so", "clock.c"], cwd=tmp_path, check=True)
    source = """
        import time, shmvec
        from tests.support import counters
        with shmvec.Pool(counters(1, on_step=lambda _: time.sleep(600)), step_timeout=0.3) as pool:
            pool.reset()
            try:
                pool.step([0])
            except shmvec.EnvTimeoutError:
                print(time.time())
    """
    environ = os.environ | {"LD_PRELOAD": str(tmp_path / "clock.so")}
    assert float(run_script(source, tmp_path, env=environ)) > time.time() + 3000


@pytest.mark.parametrize("workers", [0, 2])
def test_closed_standard_streams_never_become_shared_memory(workers, tmp_path):
    source = f"""
        import contextlib, os, numpy as np, shmvec
        from gymnasium import spaces
        from tests.support import Scripted
        out = open(os.dup(1), "w")
        def scribble():
            for fd in 1, 2:
                with contextlib.suppress(OSError):
                    os.write(fd, b"x" * 200_000)
            return np.zeros(40_000, np.uint8)
        fns = [lambda: Scripted(spaces.Box(0, 255, (40_000,), np.uint8), lambda _: scribble())] * 2
        os.closerange(0, 3)
        with shmvec.Pool(fns, num_workers={workers}) as pool:
            obs = pool.reset().obs
            scribble()
            print(obs.any(), pool.step([0, 0]).obs.any(), file=out, flush=True)
    """
    assert run_script(source, tmp_path) == "False False\n"


def images(count=2):
    return [
        lambda: Scripted(spaces.Box(0, 255, (40_000,), np.uint8), lambda t: np.full(40_000, t, np.uint8))
    ] * count


def in_a_fork(function, meanwhile=lambda: None):
    """Whether `function()` is true in a forked child, which runs it once the parent has run `meanwhile`."""
    read, write = os.pipe()
    if not (pid := os.fork()):
        status = 1
        try:
            os.read(read, 1)
            status = int(not function())
        finally:
            os._exit(status)
    meanwhile()
    os.write(write, b"x")
    os.close(read), os.close(write)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("source", ["pool", "closed pool", "rollout"])
def test_after_a_fork_each_side_keeps_its_own_writes(source):
    if source == "rollout":
        owner = shmvec.RolloutCollector(images(), 2)
        step = lambda: owner.collect(lambda obs: [0, 0]).obs[1]  # noqa: E731
    else:
        owner = shmvec.Pool(images())
        owner.reset()
        step = lambda: owner.step([0, 0]).obs  # noqa: E731
    with owner:
        held = [step()]
        assert not held[0].flags.owndata
        if source == "closed pool":
            owner.close()

        def child():
            unchanged = (held[0] == 1).all()
            held[0] += 50
            return unchanged

        assert in_a_fork(child, lambda: held[0][0].fill(7))
        assert held[0][:, 9].tolist() == [7, 1]
        assert in_a_fork(lambda: held[0][:, 9].tolist() == [7, 1], lambda: held.pop().fill(3))
        if source != "closed pool":
            held.append(step())
            want = held[0].copy()
            assert in_a_fork(
                lambda: (held[0] == want).all(), lambda: (held.clear(), [step() for _ in range(9)])
            )


def test_forks_do_not_end_zero_copy():
    with shmvec.Pool(images(), batch_size=2, max_restarts=1) as pool:
        kept = [pool.reset().obs]
        for _ in range(13):
            assert in_a_fork(lambda: True)
            kept.append(pool.step([0, 0]).obs)
            assert not kept[-1].flags.owndata
        assert [np.unique(obs).item() for obs in kept] == list(range(14))
        pool.send([0, 0])
        assert (pool.recv().obs == 14).all()
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        assert pool.step([0, 0]).obs[0, 0] == 0


def test_workers_outlive_their_template_and_are_children_of_the_trainer():
    from tests.support import Probe, template_of

    with shmvec.Pool([Probe] * 2, num_workers=2, max_restarts=1) as pool:
        (template := template_of(pool)).kill()
        assert eventually(lambda: not is_running(template.pid))
        assert pool.call("run", lambda _: os.getppid()) == [os.getpid()] * 2
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        pool.reset()
        assert pool.step([0, 0]).rewards.tolist() == [1, 1]


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": "1000",
            "memory.current": "900",
            "memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
        },
        {
            "memory.limit_in_bytes": "1000",
            "memory.usage_in_bytes": "900",
            "memory.stat": "inactive_file 5\ntotal_active_file 100\ntotal_inactive_file 200",
        },
    ],
    ids=["v2", "v1"],
)
def test_the_memory_check_counts_what_the_cgroup_uses(files, tmp_path):
    controller = "" if "memory.max" in files else "memory"
    files = {f"sys/fs/cgroup/{controller}/job/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": f"0:{controller}:/job", "proc/meminfo": "MemAvailable: 9999 kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert linux.available_memory(tmp_path) == 400
