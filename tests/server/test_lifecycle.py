"""Servers that load, fail, stop and die."""

import os
import resource
import signal
import threading

import psutil
import pytest

import shmvec
from shmvec.server import handshake
from shmvec.server.folder import VARIABLE
from shmvec.server.remote import ask_status
from tests.server.support import assert_equals_a_serial_run, serving, stand_still
from tests.support import eventually, is_running


@pytest.fixture(autouse=True)
def sockets(tmp_path, monkeypatch):
    """A folder that holds no other test's server."""
    monkeypatch.setenv(VARIABLE, str(tmp_path / "sockets"))
    return tmp_path / "sockets"


def step_for_ever(envs):
    while True:
        stand_still(envs)


def test_sigterm_closes_every_env_even_under_a_trainer_that_keeps_stepping(tmp_path, sockets):
    with serving(tmp_path, "sim", workers=2) as server, shmvec.connect("sim", max_restarts=5) as envs:
        obs = envs.reset(seed=0)[0]["image"]
        before = obs.copy()
        server.terminate()
        with pytest.raises(shmvec.ShmvecError, match="the server 'sim' has shut down"):
            step_for_ever(envs)
        assert server.wait(20) == 0
    assert (tmp_path / "closed").read_text() == "xxxx"
    assert not any(map(is_running, envs.worker_pids))
    assert os.listdir(sockets) == []
    assert (obs == before).all()
    assert "Traceback" not in server.log.read_text()


def test_a_killed_server_is_an_error_and_does_not_block_the_next(tmp_path):
    with serving(tmp_path, "sim") as server, shmvec.connect("sim") as envs:
        envs.reset(seed=0)
        server.kill()
        server.wait()
        assert eventually(lambda: not any(map(is_running, envs.worker_pids)))
        for _ in range(2):
            with pytest.raises(shmvec.ShmvecError, match="the server 'sim' has shut down, died"):
                stand_still(envs)
    with pytest.raises(shmvec.ShmvecError, match="the server 'sim' has died"):
        shmvec.connect("sim")

    attached = []
    early = threading.Thread(target=lambda: attached.append(shmvec.connect("sim", wait=20)))
    early.start()
    with serving(tmp_path, "sim", "--max-restarts", "1"):
        early.join()
        with attached.pop() as envs:
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            assert_equals_a_serial_run(envs, seed=0, steps=3)
            assert envs.stats()["restarts"] == 1


def test_a_loading_server_says_so_and_stops_on_ctrl_c(tmp_path, sockets):
    (tmp_path / "hold").touch()
    with serving(tmp_path, "slow", workers=2) as server:
        assert ask_status("slow")["loading"]
        assert eventually(lambda: len(psutil.Process(server.pid).children()) == 3)  # With their template.
        workers = psutil.Process(server.pid).children()

        def interrupt():
            eventually(lambda: ask_status("slow")["trainer"])
            server.send_signal(signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(shmvec.ShmvecError, match="the server 'slow' has shut down"):
            shmvec.connect("slow")
        assert server.wait(20) == 0
    assert not any(is_running(worker.pid) for worker in workers)
    assert os.listdir(sockets) == []


def test_envs_that_cannot_be_built_again_fail_one_trainer_and_not_the_server(tmp_path):
    with serving(tmp_path, "sim", workers=2) as server:
        assert eventually(lambda: not ask_status("sim")["loading"])
        (tmp_path / "unbuildable").touch()
        os.kill(ask_status("sim")["workers"][1]["pid"], signal.SIGKILL)
        assert eventually(lambda: "could not be built again" in server.log.read_text())
        with pytest.raises(ConnectionRefusedError, match="no licence is free") as caught:
            shmvec.connect("sim")
        assert "env 2, during construction" in str(caught.value.__cause__)
        (tmp_path / "unbuildable").unlink()
        with shmvec.connect("sim") as envs:
            assert_equals_a_serial_run(envs, seed=0, steps=3)


def test_a_server_outlasts_running_out_of_descriptors_as_it_replaces_a_worker(tmp_path):
    with serving(tmp_path, "sim") as server:
        assert eventually(lambda: not ask_status("sim")["loading"])
        worker = ask_status("sim")["workers"][0]["pid"]
        limits = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        os.kill(worker, signal.SIGKILL)
        assert eventually(lambda: "again: ShmvecError: out of file descriptors" in server.log.read_text())
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, limits)
        with shmvec.connect("sim") as envs:
            assert_equals_a_serial_run(envs, seed=0, steps=3)


def test_envs_that_cannot_be_built_end_the_server(tmp_path, sockets):
    (tmp_path / "unbuildable").touch()
    with serving(tmp_path, "sim") as server:
        assert server.wait(20) == 1
    assert "no licence is free" in server.log.read_text()
    assert os.listdir(sockets) == []


def test_a_suspended_server_is_an_error_rather_than_a_hang(tmp_path, monkeypatch):
    with serving(tmp_path, "sim") as server, shmvec.connect("sim") as envs:
        envs.reset(seed=0)
        envs.set_attr("trouble", "crash")
        monkeypatch.setattr(handshake, "GREETING_SECONDS", 0.1)
        server.send_signal(signal.SIGSTOP)
        try:
            assert eventually(lambda: psutil.Process(server.pid).status() == psutil.STATUS_STOPPED)
            with pytest.raises(shmvec.ShmvecError, match="gave no answer"):
                stand_still(envs)
        finally:
            server.send_signal(signal.SIGCONT)
