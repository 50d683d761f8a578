"""Who may attach, under which names, and with what. Every socket here is in the test's own folder."""

import contextlib
import json
import os
import stat

import psutil
import pytest

import shmvec
from shmvec.cli.main import main
from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed, Message
from shmvec.server import folder, handshake, messages, remote
from shmvec.server.handshake import Greeting, Version
from shmvec.server.leases import Leases
from shmvec.server.listener import Listener
from shmvec.server.portable import TrainerCodec
from tests.server.support import assert_equals_a_serial_run, restarts_of

BAD_NAMES = ["", "..", "../walk", "/walk", "a/b", ".walk", "-walk", "a b", "walk\n", "a\0", "é", "a" * 65]


def answer_to(packet, name="walk"):
    with folder.dial(name, 20) as connection:
        connection.send(packet)
        return handshake.parse_answer(connection.recv(handshake.MOST_ANSWER_BYTES))


def assert_still_serves():
    with shmvec.connect("walk") as envs:
        assert_equals_a_serial_run(envs, seed=0, steps=2)


@pytest.mark.parametrize("name", [*BAD_NAMES, None, b"walk"])
def test_connect_refuses_bad_names(name):
    with pytest.raises(shmvec.UsageError, match="a server's name is 1 to 64"):
        shmvec.connect(name)


@pytest.mark.parametrize("name", BAD_NAMES)
def test_the_commands_refuse_bad_names(name, capsys):
    assert main(["serve", "CartPole-v1", "--num-envs", "1", f"--name={name}"]) == 2
    assert main(["status", "--", name]) == 2
    assert capsys.readouterr().err.count("a server's name is 1 to 64") == 2


def test_an_unknown_name_lists_the_known_ones(walk):
    with pytest.raises(shmvec.ShmvecError, match=r"no server is named 'wlak' in .*\(there are: walk\)"):
        shmvec.connect("wlak")


def test_connecting_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(folder.VARIABLE, str(tmp_path / "absent"))
    with pytest.raises(shmvec.ShmvecError, match="no server is named 'walk'"):
        shmvec.connect("walk", wait=0.1)
    assert os.listdir(tmp_path) == []


def test_a_name_in_use_is_refused(walk):
    with pytest.raises(shmvec.ShmvecError, match="'walk' is running already"), folder.listening("walk"):
        pass
    assert_still_serves()


def test_the_socket_is_private_and_the_only_listener(walk, sockets):
    assert stat.S_IMODE(sockets.stat().st_mode) == 0o700
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in sockets.iterdir()} == {
        "walk.sock": 0o600,
        "walk.lock": 0o600,
    }
    assert psutil.Process(walk.pid).net_connections("inet") == []


@pytest.mark.parametrize("flaw", ["mode 750", "symbolic link", "Not a directory", "belongs to user"])
def test_a_folder_that_is_not_private_is_refused_by_both_sides(flaw, tmp_path, monkeypatch):
    path = tmp_path / "sockets"
    if flaw == "symbolic link":
        path.symlink_to(tmp_path)
    elif flaw == "Not a directory":
        path.touch()
    else:
        path.mkdir()
        path.chmod(0o750 if flaw == "mode 750" else 0o700)
    if flaw == "belongs to user":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    monkeypatch.setenv(folder.VARIABLE, str(path))
    with pytest.raises(shmvec.ShmvecError, match=flaw), folder.listening("sim"):
        pass
    with pytest.raises(shmvec.ShmvecError, match=flaw):
        shmvec.connect("sim")


def test_both_sides_check_the_peers_user(monkeypatch):
    admitted = []
    door = Listener(Leases([1], bool), dict, admitted.append)
    with folder.listening("door") as listener, door.open(listener):
        assert remote.ask_status("door")["trainer"] is None
        real = linux.peer_of

        def stranger(on_server):
            def peer_of(connection):
                pid, uid = real(connection)
                return pid, uid + (bool(connection.getsockname()) == on_server)

            return peer_of

        monkeypatch.setattr(linux, "peer_of", stranger(on_server=False))
        with pytest.raises(shmvec.ShmvecError, match=f"belongs to user {os.geteuid() + 1}"):
            shmvec.connect("door")
        monkeypatch.setattr(linux, "peer_of", stranger(on_server=True))
        with folder.dial("door", 20) as connection:
            answer = handshake.parse_answer(connection.recv(4096))
        assert f"you are {os.geteuid() + 1}" in answer.refusal
    assert admitted == []


def test_bad_greetings_are_refused_and_the_server_carries_on(walk):
    good = handshake.pack(Greeting(Version.own(), "attach", "train.py"))
    refusals = {
        b"\xff\x00": "not JSON",
        b"[" * 4000: "not JSON",
        good[:-1]: "not JSON",
        good + b" " * 100_000: "longer than 4096 bytes",
        b"{}": '"format"',
        good.replace(b"train.py", b"\\u001b[2J"): "cannot be printed",
        good.replace(b"attach", b"dance"): "not 'dance'",
    }
    with folder.dial("walk", 20):  # Says nothing, and holds nobody up.
        folder.dial("walk", 20).close()
        for packet, why in refusals.items():
            assert why in answer_to(packet).refusal
        assert_still_serves()


@pytest.mark.parametrize("payload", [b"", b"\0" * 9, ("dance", {}), ("attach", {"worker": 9})])
def test_a_trainer_that_talks_nonsense_is_dropped(walk, payload):
    with contextlib.closing(Channel(remote.greet("walk", "attach")[0])) as channel:
        channel.send(Message(1, payload if isinstance(payload, bytes) else TrainerCodec().dumps(payload)))
        with pytest.raises(ChannelClosed):
            channel.receive()
    assert_still_serves()


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (
            {"protocol": 3, "release": "9.0"},
            r"protocol 2 and the trainer protocol 3; upgrade shmvec on the server",
        ),
        ({"protocol": 0, "release": "0.0.1"}, "upgrade shmvec for the trainer from 0.0.1"),
        ({"layout": "other", "release": "0.10.0"}, "memory differently; upgrade shmvec on the server"),
        ({"layout": "other"}, "install the same one"),
    ],
)
def test_a_mismatch_says_which_side_to_upgrade(walk, monkeypatch, change, advice):
    other = Version.own()._replace(**change)
    monkeypatch.setattr(Version, "own", lambda: other)
    with pytest.raises(shmvec.ShmvecError, match=advice):
        shmvec.connect("walk")
    assert remote.ask_status("walk")["protocol"] == 2


def test_a_later_release_can_attach_and_is_told_of_messages_that_the_server_lacks(walk, monkeypatch):
    monkeypatch.setattr(handshake, "__version__", "9.0")
    monkeypatch.setitem(messages._MESSAGES, "shmvec.envs.access:get", "peek")
    with shmvec.connect("walk", shmvec.Pool) as pool:
        with pytest.raises(shmvec.ShmvecError, match=r"the message 'peek'; upgrade shmvec on the server"):
            pool.get_attr("pause")
        assert pool.call("echo", 1) == [1] * 4
    later = json.loads(handshake.pack(Greeting(Version.own(), "status", "x"))) | {"colour": "red"}
    assert answer_to(json.dumps(later).encode()).status["num_envs"] == 4


def test_another_dev_shm_is_explained_before_any_worker_is_touched(walk, monkeypatch, tmp_path):
    with shmvec.connect("walk"):  # By now it has replaced whatever an earlier test broke.
        restarts = restarts_of("walk")
    monkeypatch.setattr(linux, "SHM_DIR", str(tmp_path))
    with pytest.raises(shmvec.ShmvecError, match="give both containers the same one with --ipc"):
        shmvec.connect("walk")
    assert restarts_of("walk") == restarts
