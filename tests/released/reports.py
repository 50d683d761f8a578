"""The JSON of the commands and benchmarks. Run under release 0.1.0, this wrote files_0_1_0/*.json."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import shmvec

STEP_SECONDS = 0.002
ENV = "reports:Slow"
BRIEF = "--rounds", "1", "--slice", "0.01"


class Slow(gym.Env):
    """Its steps take a known least time, and its observations leave their space."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        time.sleep(STEP_SECONDS)
        return np.float32([2]), 1.0, False, False, {}


def start(*words):
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(shmvec.__file__).parents[1])])
    environ = os.environ | {"PYTHONPATH": path}
    return subprocess.Popen([sys.executable, "-m", *words], env=environ, stdout=subprocess.PIPE)


def printed(*words):
    return json.loads(start(*words, "--json").communicate()[0])


def status(folder):
    name = f"released-{os.getpid()}"
    with start("shmvec", "serve", ENV, "--num-envs", "2", "--workers", "1", "--name", name) as server:
        try:
            with shmvec.connect(name, wait=60) as envs:
                envs.reset()
                envs.step(np.zeros(2, int))
                report = printed("shmvec", "status", name, "--interval", "0.05")
        finally:
            server.terminate()
    return report


def trace(folder):
    with shmvec.ShmVectorEnv([Slow] * 2, num_workers=1) as envs, envs.trace(folder / "trace.json"):
        envs.reset()
        envs.step(np.zeros(2, int))
    return json.loads((folder / "trace.json").read_text())


def comparison(folder):
    start("benchmarks.compare", "count-4", "--out", folder, "--peers", "gymnasium", *BRIEF).communicate()
    return json.loads((folder / "results.json").read_text())


REPORTS = {
    "bench": lambda _: printed(
        "shmvec", "bench", ENV, "--num-envs", "2", "--workers", "1", "--seconds", "0.3", "--no-sb3"
    ),
    "tune": lambda _: printed("shmvec", "tune", ENV, "--num-envs", "2", "--seconds", "1"),
    "check": lambda _: printed("shmvec", "check", ENV, "--steps", "10"),
    "error": lambda _: printed("shmvec", "check", "--steps"),
    "status": status,
    "trace": trace,
    "targets": lambda _: printed("benchmarks.targets", "null", "--against", "sync", "--runs", "1", *BRIEF),
    "comparison": comparison,
}

if __name__ == "__main__":
    for name, make in REPORTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            Path(sys.argv[1], f"{name}.json").write_text(json.dumps(make(Path(scratch))) + "\n")
