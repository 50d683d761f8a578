import json
import os
import signal
import subprocess
import sys
import threading

import pytest

import shmvec
from shmvec.cli.main import main
from shmvec.cli.status import with_rates
from shmvec.ipc import linux
from shmvec.server import folder, handshake
from tests.server.support import restarts_of, stand_still
from tests.support import eventually


def status(capfd, *words):
    assert main(["status", "--interval", "0.05", *words]) == 0
    out = capfd.readouterr().out
    return json.loads(out)["servers"] if "--json" in words else out


def test_no_servers(capfd, tmp_path, monkeypatch):
    monkeypatch.setenv(folder.VARIABLE, str(tmp_path / "absent"))
    assert status(capfd, "--json") == []
    assert "no servers are running" in status(capfd)
    assert main(["status", "sim"]) == 1
    assert "no server is named 'sim'" in capfd.readouterr().err


def test_it_counts_the_steps_of_all_trainers_and_names_the_current_one(walk, capfd, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/home/me/[b]ppo.py", "--token", "secret"])
    monkeypatch.setenv("COLUMNS", "120")
    with shmvec.connect("walk") as envs:
        envs.reset(seed=0)
        (before,) = status(capfd, "--json")
        stand_still(envs)
    with shmvec.connect("walk") as envs:
        stand_still(envs)
        (server,) = status(capfd, "--json")
        text = status(capfd, "walk")
    assert server["steps"] == before["steps"] + 8
    assert (server["name"], server["state"], server["pid"]) == ("walk", "attached", walk.pid)
    assert (server["steps_per_second"], server["load"], server["restarts"]) == (0, 0, restarts_of("walk"))
    assert (server["trainer"]["pid"], server["trainer"]["program"]) == (os.getpid(), "[b]ppo.py")
    assert [worker["pid"] for worker in server["workers"]] == envs.worker_pids
    assert f"[b]ppo.py (pid {os.getpid()})" in text
    assert all(str(pid) in text for pid in envs.worker_pids)
    assert status(capfd, "--json")[0]["state"] == "waiting"


def test_it_shows_speed_and_load_while_a_trainer_steps(walk, capfd):
    done = threading.Event()

    def train(envs):
        while not done.is_set():
            stand_still(envs)

    with shmvec.connect("walk") as envs:
        envs.reset(seed=0)
        trainer = threading.Thread(target=train, args=(envs,))
        trainer.start()
        try:
            assert eventually(lambda: status(capfd, "--json")[0]["load"] > 0)
            assert eventually(lambda: status(capfd, "--json")[0]["steps_per_second"] > 0)
        finally:
            done.set()
            trainer.join()


def test_rates_come_from_two_looks_at_one_server():
    def look(seconds, steps, busy, pid=1):
        workers = [{"steps": steps, "busy_seconds": each, "restarts": 1} for each in busy]
        return {"pid": pid, "uptime_seconds": seconds, "workers": workers, "loading": False, "trainer": None}

    now = look(12, 300, [1.5, 9])
    rated = with_rates(now, look(10, 100, [1, 0]))
    assert (rated["steps_per_second"], rated["load"], rated["restarts"]) == (200, 0.625, 2)
    for unrelated in None, look(10, 100, [1, 0], pid=2), look(50, 900, [1, 0]), {"error": "gone"}:
        assert with_rates(now, unrelated)["steps_per_second"] is None


def test_stale_sockets_are_left_out_and_silent_ones_are_shown(walk, capfd, sockets, monkeypatch):
    monkeypatch.chdir(sockets)
    monkeypatch.setattr(handshake, "GREETING_SECONDS", 0.5)
    with linux.packet_socket() as stale:
        stale.bind("stale.sock")
    with folder.listening("mute"):
        servers = status(capfd, "--json")
    assert [server["name"] for server in servers] == ["mute", "walk"]
    assert servers[0]["state"] == "unreachable" and "gave no answer" in servers[0]["error"]


def test_watch_goes_on_until_ctrl_c(walk):
    command = [sys.executable, "-m", "shmvec", "status", "--watch", "--interval", "0.02"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        lines = [watch.stdout.readline() for _ in range(6)]
        watch.send_signal(signal.SIGINT)
        watch.communicate(timeout=20)
    assert sum(line.startswith("walk ") for line in lines) >= 2
    assert watch.returncode == 0


@pytest.mark.parametrize("words", [["--watch", "--json"], ["--interval", "0", "--json"]])
def test_bad_usage_is_one_json_error(words, capfd):
    assert main(["status", *words]) == 2
    assert words[0] in json.loads(capfd.readouterr().out)["error"]
