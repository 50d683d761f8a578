"""Starts real servers, with their sockets in the folder that SHMVEC_SOCKET_DIR names."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

from shmvec.server.folder import VARIABLE, NoServer
from shmvec.server.remote import ask_status
from tests.server.envs import Walk
from tests.support import ROOT, assert_same, eventually

WALK = "tests.server.envs:Walk"


def status_or_none(name):
    with contextlib.suppress(NoServer):
        return ask_status(name)


@contextlib.contextmanager
def serving(folder, name, *flags, env=WALK, num_envs=4, workers=1, python=sys.executable):
    """`folder` gets the log, and is the envs' WALK_FOLDER. The server may still be loading."""
    assert Path(os.environ[VARIABLE]).is_absolute()
    command = [python, "-m", "shmvec", "serve", env, "--num-envs", str(num_envs), "--name", name]
    command += [*(["--workers", str(workers)] if workers else []), *flags]
    log = folder / f"{name}.log"
    with log.open("w") as file:
        environ = os.environ | {"WALK_FOLDER": str(folder)}
        server = subprocess.Popen(command, cwd=ROOT, env=environ, stderr=file)
    server.log = log
    try:
        assert eventually(lambda: server.poll() is not None or status_or_none(name)), log.read_text()
        yield server
    finally:
        server.terminate()
        try:
            server.wait(20)
        finally:
            server.kill()


def assert_equals_a_serial_run(envs, seed, steps=30, make=Walk):
    mode = envs.metadata["autoreset_mode"]
    serial = gym.vector.SyncVectorEnv([make] * envs.num_envs, autoreset_mode=mode)
    assert_same(envs.reset(seed=seed), serial.reset(seed=seed))
    serial.action_space.seed(seed)
    for _ in range(steps):
        actions = serial.action_space.sample()
        assert_same(envs.step(actions), want := serial.step(actions))
        if mode.value == "Disabled" and (ended := want[2] | want[3]).any():
            got = envs.reset(options={"reset_mask": ended.copy()})
            assert_same(got, serial.reset(options={"reset_mask": ended}))


def restarts_of(name):
    return sum(worker["restarts"] for worker in ask_status(name)["workers"])


def stand_still(envs):
    return envs.step(np.zeros(envs.num_envs, np.int64))
