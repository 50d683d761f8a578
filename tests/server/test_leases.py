"""Several trainers on one server. Its four workers hold the envs 0-2, 3-5, 6-7 and 8-9."""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shmvec
from shmvec.cli.main import main
from shmvec.cli.status import with_leases
from shmvec.ipc import segment
from shmvec.server.leases import choose
from shmvec.server.remote import RemoteSupervisor, ask_status
from tests.server.envs import Walk, Weather
from tests.server.support import assert_equals_a_serial_run, restarts_of, serving, stand_still
from tests.support import assert_same, eventually, is_running

NUMBERED = "tests.server.leased_envs:Numbered"
FORKS = multiprocessing.get_context("fork")


@pytest.fixture(scope="module", autouse=True)
def shared(sockets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    with serving(folder, "shared", env=NUMBERED, num_envs=10, workers=4) as server:
        shmvec.connect("shared").close()
        yield server


def lease(num_envs, front=shmvec.ShmVectorEnv, *args, **kwargs):
    return shmvec.connect("shared", front, *args, num_envs=num_envs, **kwargs)


def numbers(envs):
    return list(envs.get_attr("number"))


@contextlib.contextmanager
def touched(path):
    path.touch()
    try:
        yield
    finally:
        path.unlink()


def train(num_envs, runs):
    """It ends by itself only if a result is wrong."""
    segment._in_shm = lambda size: None  # A kill while a POSIX segment has its name leaves an empty file.
    runs.value = 0
    with lease(num_envs, wait=None) as envs:
        for seed in itertools.count():
            assert_equals_a_serial_run(envs, seed, steps=5)
            runs.value += 1


@contextlib.contextmanager
def training(num_envs):
    runs = FORKS.RawValue("q", -1)
    trainer = FORKS.Process(target=train, args=(num_envs, runs))
    trainer.start()
    trainer.runs = runs
    try:
        yield trainer
    finally:
        trainer.kill()
        trainer.join()
    assert trainer.exitcode == -signal.SIGKILL
    trainer.close()


def goes_on(trainer):
    before = max(trainer.runs.value, 0)
    return eventually(lambda: trainer.runs.value > before or not trainer.is_alive()) and trainer.is_alive()


def test_two_trainers_equal_serial_runs_while_one_is_killed_twenty_times(shared):
    chance, before, checked = random.Random(0), ask_status("shared")["workers"], 0
    with training(6) as steady:
        assert goes_on(steady)
        for kill in range(20):
            with training(4) as victim:
                assert eventually(lambda victim=victim: victim.runs.value >= 0)
                if kill % 2:  # The others are killed around their attach.
                    checked += goes_on(victim)
                time.sleep(chance.uniform(0, 0.03))
            assert goes_on(steady)
            with lease(4) as envs:
                assert numbers(envs) == [6, 7, 8, 9]
                assert_equals_a_serial_run(envs, seed=kill, steps=5)
    assert checked == 10
    assert [each["pid"] for each in ask_status("shared")["workers"]] == [each["pid"] for each in before]
    assert "dropping" not in shared.log.read_text()


def shared_files(pids):
    lines = [line.split() for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return {tuple(line[3:5]) for line in lines if "s" in line[1] and "shmvec" in "".join(line[5:])}


def test_neither_reaches_the_others_envs_or_rings():
    with training(6) as other:
        assert goes_on(other)
        theirs = [other.pid, *(worker["pid"] for worker in ask_status("shared")["workers"][:2])]
        with lease(4, shmvec.Pool) as pool:
            pool.reset(seed=0)
            pool.set_attr("mine", True)
            mine = shared_files([os.getpid(), *pool.worker_pids])
            assert mine and shared_files(theirs) and mine.isdisjoint(shared_files(theirs))
            with pytest.raises(shmvec.UsageError, match="there is no env 4; the ids run from 0 to 3"):
                pool.get_attr("number", env_ids=4)
        supervisor = RemoteSupervisor("shared", {}, 4)
        with contextlib.closing(supervisor), pytest.raises(shmvec.ShmvecError, match="hung up"):
            supervisor.autopsy(2, hung=True)
        assert goes_on(other)
    with shmvec.connect("shared", shmvec.Pool) as pool:
        assert pool.get_attr("mine", env_ids=[6, 7, 8, 9]) == [True] * 4
        for env in range(6):
            with pytest.raises(AttributeError):
                pool.get_attr("mine", env_ids=env)


def test_scattered_workers_restart_as_those_of_an_owned_pool_and_on_a_budget_of_their_own():
    def run(pool):
        pool.set_attr("weather", Weather.WET)
        results = [pool.reset(seed=2)]
        pool.call("__setattr__", "trouble", "crash", env_ids=4)
        results += [stand_still(pool) for _ in range(3)]
        results += [pool.get_attr("weather"), pool.stats()["restarts"]]
        pool.call("__setattr__", "trouble", "crash", env_ids=3)
        with pytest.raises(shmvec.WorkerDiedError, match="worker 1, which held envs 3, 4") as caught:
            stand_still(pool)
        return results, caught.value.env_ids

    with lease(3), lease(3, max_restarts=1) as other:
        assert numbers(other) == [3, 4, 5]
        with lease(2) as third:
            os.kill(other.worker_pids[0], signal.SIGKILL)
            other.reset(seed=0)
            assert (other.stats()["restarts"], numbers(third)) == (1, [6, 7])
    with contextlib.ExitStack() as stack:
        first, _ = lease(3), stack.enter_context(lease(5))
        first.close()
        pool = stack.enter_context(lease(5, shmvec.Pool, max_restarts=1))
        assert numbers(pool) == [0, 1, 2, 8, 9]
        got = run(pool)
    with shmvec.Pool([Walk] * 5, num_workers=2, max_restarts=1, start_method="fork") as owned:
        assert_same(got, run(owned))


@pytest.mark.parametrize("restart", ["worker", "env"])
def test_errors_are_in_the_trainers_numbering(shared, restart):
    with lease(8), lease(2, shmvec.Pool, max_restarts=1, restart=restart) as pool:
        pool.reset(seed=0)
        with pytest.raises(FileNotFoundError) as caught:
            pool.call("fail", "open", env_ids=1)
        assert caught.value.__notes__ == ["Raised by env 1, during a call."]
        pool.call("__setattr__", "trouble", "raise", env_ids=0)
        with touched(shared.log.parent / "unbuildable"), pytest.raises(ConnectionRefusedError) as caught:
            stand_still(pool)
        assert caught.value.__notes__[0].startswith("Raised by env 0, ")
    with shmvec.connect("shared") as envs:
        assert numbers(envs) == [*range(10)]


def test_a_stopped_trainer_and_a_slow_restart_hold_up_nobody(shared):
    with training(3) as stopped, contextlib.ExitStack() as stack:
        assert goes_on(stopped)
        slow = stack.enter_context(lease(3, max_restarts=1))
        psutil.Process(stopped.pid).suspend()
        with ThreadPoolExecutor() as threads, touched(shared.log.parent / "hold"):
            os.kill(slow.worker_pids[0], signal.SIGKILL)
            restart = threads.submit(slow.reset, seed=0)
            assert eventually(lambda: ask_status("shared")["loading"])
            with lease(2) as envs:
                assert_equals_a_serial_run(envs, seed=0, steps=3)
                envs.set_attr("trouble", "crash")
                with pytest.raises(shmvec.WorkerDiedError, match="exited with code 7"):
                    stand_still(envs)
            with lease(2) as envs:  # The worker that died is still being built.
                assert numbers(envs) == [8, 9]
            assert not restart.done()
        restart.result()
        assert numbers(slow) == [3, 4, 5]
        psutil.Process(stopped.pid).resume()
        assert goes_on(stopped)


def test_a_lease_avoids_a_worker_that_is_stuck_in_a_departed_trainers_step(shared):
    shmvec.connect("shared").close()
    with lease(3, shmvec.Pool) as pool:
        pool.reset(seed=0)
        pool.set_attr("trouble", "hang", env_ids=0)
        pool.send(np.zeros(3, int))
        assert eventually((shared.log.parent / "hanging").exists)
    with lease(3) as envs:
        assert numbers(envs) == [3, 4, 5] and is_running(pool.worker_pids[0])
    os.kill(pool.worker_pids[0], signal.SIGKILL)


def test_fresh_envs_have_nothing_of_the_last_trainer_and_cost_no_restart(shared):
    with shmvec.connect("shared") as last:
        last.set_attr("weather", Weather.WET)
    closed = shared.log.parent / "closed"
    closed.write_text("")
    restarts = restarts_of("shared")
    with lease(6) as kept, lease(4, fresh=True) as envs:
        assert (kept.get_attr("weather"), envs.get_attr("weather")) == (
            (Weather.WET,) * 6,
            (Weather.DRY,) * 4,
        )
        assert kept.worker_pids == last.worker_pids[:2] and not any(map(is_running, last.worker_pids[2:]))
        assert (numbers(envs), closed.read_text()) == ([6, 7, 8, 9], "xxxx")
        assert (envs.stats()["restarts"], restarts_of("shared")) == (0, restarts)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_envs": 1}, shmvec.UsageError, "can be 2, 3, 4, 5, 6, 7, 8 or 10, not 1; .* --workers$"),
        ({"num_envs": 9}, shmvec.UsageError, "8 or 10, not 9"),
        ({"num_envs": 11}, shmvec.UsageError, "not 11; .* --num-envs$"),
        *[({"num_envs": bad}, ValueError, "num_envs must be an integer") for bad in (0, -2, 2.0, "2", True)],
        ({"fresh": "no"}, TypeError, "fresh must be True or False"),
    ],
)
def test_a_bad_lease_is_one_line_and_is_not_waited_for(arguments, error, message):
    with shmvec.connect("shared"), pytest.raises(error, match=message) as caught:
        shmvec.connect("shared", wait=None, **arguments)
    assert "\n" not in str(caught.value)


def test_a_busy_server_says_what_is_free_and_can_be_waited_for():
    with lease(np.int64(6)) as first:
        with pytest.raises(shmvec.ShmvecError, match=rf"pid {os.getpid()}.* num_envs can now be 2 or 4; to"):
            lease(3)
        with pytest.raises(shmvec.ShmvecError, match=r"one trainer at a time unless .* 2 or 4$"):
            shmvec.connect("shared")
        with lease(4), pytest.raises(shmvec.ShmvecError, match="and 1 more since, so no env is free"):
            lease(2)
        (leave := threading.Timer(0.7, first.close)).start()
        with lease(3, wait=20) as envs:
            assert numbers(envs) == [0, 1, 2]
        leave.join()


def test_status_shows_who_holds_what(capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr("sys.argv", ["ppo.py"])
    with lease(6):
        monkeypatch.setattr("sys.argv", ["eval.py"])
        with lease(2):
            assert main(["status", "shared", "--interval", "0.01", "--json"]) == 0
            (server,) = json.loads(capfd.readouterr().out)["servers"]
            assert main(["status", "shared", "--interval", "0.01"]) == 0
    held = [(each["program"], each["num_envs"], each["workers"]) for each in server["trainers"]]
    assert held == [("ppo.py", 6, [0, 1]), ("eval.py", 2, [2])]
    assert (server["trainer"], server["free_envs"]) == (server["trainers"][0], 2)
    assert [worker["first_env"] for worker in server["workers"]] == [0, 3, 6, 8]
    text = capfd.readouterr().out
    assert f"eval.py (pid {os.getpid()}): 2 envs" in text
    assert [line.split()[7] for line in text.splitlines() if "6-7" in line or "8-9" in line] == [
        "eval.py",
        "none",
    ]


def test_the_one_trainer_of_the_first_releases_server_holds_all():
    status = with_leases({"num_envs": 3, "workers": [{"envs": 2}, {"envs": 1}], "trainer": {"pid": 5}})
    assert (status["trainers"], status["free_envs"]) == ([{"pid": 5, "num_envs": 3, "workers": [0, 1]}], 0)


@given(st.dictionaries(st.integers(0, 7), st.integers(1, 4)), st.integers(1, 16))
def test_workers_are_chosen_whenever_some_fit_and_are_adjacent_whenever_some_are(sizes, count):
    def is_run(workers):
        return workers[-1] - workers[0] == len(workers) - 1

    sizes = dict(sorted(sizes.items()))
    subsets = [[*some] for n in range(len(sizes)) for some in itertools.combinations(sizes, n + 1)]
    fits = [some for some in subsets if sum(map(sizes.get, some)) == count]
    assert choose(sizes, count) in ([*filter(is_run, fits)] or fits or [[]])


def test_a_loading_server_answers_leases_and_stops_under_one_that_is_being_built(tmp_path):
    hold = tmp_path / "hold"
    hold.touch()
    with serving(tmp_path, "sim", num_envs=80, workers=2) as server, ThreadPoolExecutor() as threads:
        with pytest.raises(shmvec.UsageError, match="40 or 80, not 4"):
            shmvec.connect("sim", num_envs=4)
        assert eventually(lambda: len(psutil.Process(server.pid).children()) == 3)  # With their template.
        pids = {child.pid for child in psutil.Process(server.pid).children()}
        hold.unlink()
        with shmvec.connect("sim", fresh=True) as envs:
            assert pids >= set(envs.worker_pids)  # Nobody had used them.
        with shmvec.connect("sim", num_envs=40):
            hold.touch()
            building = threads.submit(shmvec.connect, "sim", num_envs=40, fresh=True)
            assert eventually(lambda: ask_status("sim")["workers"][1]["pid"] not in pids)
            server.terminate()
            with pytest.raises(shmvec.ShmvecError, match="the server 'sim' has shut down"):
                building.result()
            assert server.wait(20) == 0
    assert (tmp_path / "closed").read_text() == "x" * 80
    assert "Traceback" not in server.log.read_text()
