"""Nothing is left behind, however the pool or its parent ends."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import threading
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest

import shmvec
from tests.conftest import descriptors
from tests.support import Counter, counters, eventually, is_running, run_script, start_script

FAMILY = """
    import ctypes, os, subprocess, time, shmvec
    from tests.support import Counter

    class Env(Counter):
        def __init__(self):
            super().__init__()
            self.child = subprocess.Popen(["sleep", "600"]).pid

        def step(self, action):
            os.write(1, b"stuck\\n")
            ctypes.PyDLL(None).sleep(600)  # Holds the GIL.

    if __name__ == "__main__":
        pool = shmvec.Pool([Env] * 2, num_workers=2, start_method={method!r})
        pool.reset()
        print(*pool.worker_pids, *pool.get_attr("child"))
        {ending}
"""


def all_gone(pids):
    return eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("ending", ["pass", "1 / 0", "os._exit(0)", "pool.send([0, 0]); raise SystemExit"])
def test_a_script_that_never_closes(ending, tmp_path):
    with start_script(FAMILY.format(method=None, ending=ending), tmp_path) as process:
        pids = list(map(int, process.stdout.readline().split()))
        process.wait(60)
    assert len(pids) == 4
    assert all_gone(pids)


@pytest.mark.parametrize(
    ("number", "method"),
    [(signal.SIGTERM, None), *[(signal.SIGKILL, method) for method in (None, "fork", "forkserver")]],
)
def test_a_parent_killed_while_envs_hold_the_gil(number, method, tmp_path):
    with start_script(FAMILY.format(method=method, ending="pool.step([0, 0])"), tmp_path) as process:
        pids = list(map(int, process.stdout.readline().split()))
        assert process.stdout.readline() == "stuck\n"
        process.send_signal(number)
    assert len(pids) == 4
    assert all_gone(pids)


def test_a_later_fork_does_not_keep_the_pool_alive(tmp_path):
    ending = "print(os.fork() or time.sleep(600)); time.sleep(600)"
    with start_script(FAMILY.format(method=None, ending=ending), tmp_path) as process:
        pids = list(map(int, process.stdout.readline().split()))
        fork = int(process.stdout.readline())
        process.kill()
    try:
        assert all_gone(pids)
        assert is_running(fork)
    finally:
        os.kill(fork, signal.SIGKILL)


def test_a_later_fork_neither_uses_nor_closes_the_pool(tmp_path):
    source = """
        import os, shmvec
        from tests.support import counters
        pool = shmvec.Pool(counters(2))
        pool.reset()
        if not os.fork():
            try:
                pool.step([0, 0])
            except shmvec.UsageError as error:
                print(error)
            pool.close()
            raise SystemExit
        os.wait()
        print(pool.step([0, 0]).rewards)
    """
    refusal, rewards = run_script(source, tmp_path).splitlines()
    assert "fork" in refusal
    assert rewards == "[1. 1.]"


class Closing(Counter):
    def __init__(self, on_close):
        super().__init__()
        self.close = on_close


@pytest.mark.parametrize("how", ["close", "collect"])
def test_each_env_is_closed_once(how, tmp_path):
    fns = [lambda i=i: Closing(lambda: (tmp_path / str(i)).touch(exist_ok=False)) for i in range(3)]
    pool = shmvec.Pool(fns, num_workers=2)
    pids, obs = pool.worker_pids, pool.reset().obs
    if how == "close":
        pool.close()
        pool.close()
        with pytest.raises(shmvec.UsageError, match="closed"):
            pool.step([0] * 3)
    del pool
    gc.collect()
    assert not any(map(is_running, pids))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]
    assert obs.tolist() == [[0, 0, 0, -1]] * 3


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"caller_steps": True}, {}], ids=str)
def test_close_releases_every_descriptor_without_the_garbage_collector(options):
    before = descriptors()
    gc.disable()
    try:
        with shmvec.Pool(counters(2, length=1), start_method="fork", **options) as pool:
            pool.reset()
            for _ in range(3):
                pool.step([0, 0])
        assert descriptors().items() <= before.items()
    finally:
        gc.enable()


def test_a_close_that_raises_is_a_warning_and_one_that_hangs_is_killed():
    fns = [lambda: Closing(lambda: 1 / 0), lambda: Closing(lambda: time.sleep(600))]
    pool = shmvec.Pool(fns, num_workers=2, start_method="fork", close_timeout=1)
    pids = pool.worker_pids
    killed = pytest.warns(
        UserWarning, match=r"worker 1 was killed .* env 1 took longer than close_timeout=1 s"
    )
    with pytest.warns(UserWarning, match="ZeroDivisionError.*env 0"), killed:
        pool.close()
    assert not any(map(is_running, pids))


@pytest.mark.filterwarnings("error:worker")
@pytest.mark.parametrize("make", [shmvec.Pool, shmvec.ShmVectorEnv])
def test_close_timeout_is_for_each_env(make, tmp_path):
    fns = [lambda i=i: Closing(lambda: time.sleep(0.45) or (tmp_path / str(i)).touch()) for i in range(8)]
    make(fns, num_workers=1, start_method="fork", close_timeout=2).close()
    assert len(list(tmp_path.iterdir())) == 8


def test_a_worker_that_is_stuck_in_a_step_is_killed_whatever_close_timeout_says():
    pool = shmvec.Pool(counters(2, on_step=lambda _: time.sleep(600)), num_workers=1, close_timeout=None)
    pool.reset()
    pool.send([0, 0])
    with pytest.warns(UserWarning, match="killed because it was still busy in env 0; envs 0, 1 did not"):
        pool.close()


def test_files_that_an_env_left_open_are_flushed_and_its_exit_handlers_run(tmp_path):
    def make():
        import atexit

        env, path = Counter(), tmp_path / str(shmvec.env_index())
        env.file = open(path, "w")  # noqa: SIM115
        env.file.write("written")
        atexit.register(path.with_suffix(".exit").touch)
        return env

    shmvec.Pool([make] * 2, num_workers=2).close()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "0": "written", "1": "written", "0.exit": "", "1.exit": "",
    }  # fmt: skip


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"start_method": "fork"}], ids=str)
def test_a_refused_copy_leaves_the_pool_working(options):
    with shmvec.ShmVectorEnv(counters(2), **options) as envs:
        envs.reset()
        for attempt in pickle.dumps, cloudpickle.dumps:
            with pytest.raises((TypeError, AttributeError, pickle.PicklingError)):
                attempt(envs)
        envs.step_async([0, 0])
        with pytest.raises(TypeError, match="while a step is pending"):
            copy.deepcopy(envs)
        envs.step_wait()
        gc.collect()
        assert envs.step([0, 0])[1].tolist() == [2, 2]
        assert envs.get_attr("index") == (0, 1)


def test_a_worker_with_unread_mail_still_closes_its_envs(tmp_path):
    def make():
        env = Closing((tmp_path / "closed").touch)
        env.text = "x" * 30_000
        return env

    with shmvec.ShmVectorEnv([make], context="fork") as envs, pytest.warns(UserWarning, match="pending"):
        envs.call_async("text")
        envs.close()
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("method", [None, "fork"])
def test_an_envs_own_processes_are_cleaned_up(method):
    def make():
        import multiprocessing

        env = Counter()
        (helper := multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))).start()
        env.pids = helper.pid, subprocess.Popen(["sleep", "600"], start_new_session=True).pid
        return env

    killed = pytest.warns(UserWarning, match="kept it from exiting")
    with killed, shmvec.Pool([make], start_method=method, close_timeout=0.5) as pool:
        (pids,) = pool.get_attr("pids")
        assert all(map(is_running, pids))
    assert all_gone(pids)


def test_a_pool_outlives_the_thread_that_made_it():
    made = []
    thread = threading.Thread(target=lambda: made.append(shmvec.Pool(counters(2))))
    thread.start()
    thread.join()
    with made.pop() as pool:
        pool.reset()
        assert pool.step([0, 0]).rewards.tolist() == [1, 1]


def test_nothing_has_a_name_that_another_user_could_open():
    with shmvec.Pool(counters(2), start_method="fork") as pool:
        pool.reset()
        for pid in os.getpid(), *pool.worker_pids:
            lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
            shared = [line for line in lines if "shmvec" in line.split()[-2] or "/dev/shm/sem." in line]
            assert shared
            assert all(line.endswith("(deleted)") for line in shared)
        links = [link for link in Path("/proc/self/fd").iterdir() if "/dev/shm/shmvec" in str(link.resolve())]
        assert {link.stat().st_mode & 0o077 for link in links} == {0}


def test_idle_workers_sleep():
    with shmvec.Pool(counters(2), start_method="fork") as pool:
        pool.reset()
        pool.step([0, 0])
        workers = [psutil.Process(pid) for pid in pool.worker_pids]
        assert eventually(lambda: all(worker.status() == psutil.STATUS_SLEEPING for worker in workers))


def test_exit_while_a_daemon_thread_is_stepping(tmp_path):
    source = """
        import threading, time, shmvec
        from tests.support import counters
        pool = shmvec.Pool(counters(2, on_step=lambda _: time.sleep(600)))
        pool.reset()
        threading.Thread(target=pool.step, args=([0, 0],), daemon=True).start()
        while not any(link.is_busy() for link in pool._stepper.group.links):
            time.sleep(0.01)
        print(*pool.worker_pids)
    """
    assert all_gone(list(map(int, run_script(source, tmp_path).split())))


def test_envs_are_closed_without_running_a_backlog(tmp_path):
    def make():
        env = Closing((tmp_path / "closed").touch)
        env.on_step = lambda _: time.sleep(0.1)
        return env

    with shmvec.Pool([make] * 100, num_workers=1, start_method="fork") as pool:
        pool.reset()
        for env in range(100):
            pool.send([0], [env])
    assert (tmp_path / "closed").exists()


def test_a_simulator_in_its_own_session_does_not_survive_a_crash():
    def make():
        env = Counter(on_step=lambda _: os.abort())
        env.pid = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
        return env

    with shmvec.Pool([make], start_method="fork") as pool, pytest.raises(shmvec.WorkerDiedError):
        pids = pool.get_attr("pid")
        pool.reset()
        pool.step([0])
    assert all_gone(pids)


def test_a_closed_pool_holds_no_descriptor():
    before = descriptors()
    with shmvec.Pool(counters(2)) as pool:
        pool.reset()
        pool.step([0, 0])
        pool.step([0, 0])
    assert descriptors().items() <= before.items()
