"""Measurements that work on any release. `benchmarks.release` runs this file with one on its path.

Each line of input is a JSON list: the name of a function here and its arguments. Each line of output is the
result.
"""

import importlib.util
import json
import logging
import os
import signal
import sys
import time

import gymnasium as gym
import numpy as np
import psutil

import shmvec
from benchmarks.workloads import WORKLOADS, Synthetic

if importlib.util.find_spec("shmvec.bench"):
    from shmvec.bench.contenders import VectorContender

    TRANSPORT_ONLY = {"accelerate": False}
else:  # Release 0.1.0.
    from shmvec.cli.contenders import VectorContender

    TRANSPORT_ONLY = {}

CARTPOLE = WORKLOADS["cartpole"]
contenders = {}


def turn(workload, seconds):
    """The steps taken and the seconds that they took."""
    if workload not in contenders:
        contenders[workload] = VectorContender(shmvec.ShmVectorEnv(WORKLOADS[workload].fns, **TRANSPORT_ONLY))
    result = contenders[workload](seconds)
    return result.steps, result.seconds


def start_seconds(workers):
    start = time.perf_counter()
    with shmvec.ShmVectorEnv(CARTPOLE.fns, num_workers=workers) as envs:
        envs.reset(seed=0)
        return time.perf_counter() - start


def restart_seconds():
    """From the kill until the step that reports it has returned."""
    with shmvec.Pool(CARTPOLE.fns, max_restarts=1) as pool:
        actions = np.zeros(pool.num_envs, int)
        pool.reset(seed=0)
        pool.step(actions)
        start = time.perf_counter()
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        assert pool.step(actions).infos["restarted"].any()
        return time.perf_counter() - start


def megabytes_of_workers():
    """Proportional set sizes, which count a shared page once, of all processes below this one."""
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True)) / 1e6


def sb3_megabytes(workers):
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(
        "CartPole-v1", 16, vec_env_cls=shmvec.ShmVecEnv, vec_env_kwargs={"num_workers": workers}
    )
    with envs:
        envs.reset()
        for _ in range(200):
            envs.step(np.zeros(16, int))
        return megabytes_of_workers()


def dataset_megabytes(size):
    """With 64 envs that each read all of one array of `size` bytes. What this process gains counts too."""
    data = np.ones(size // 8)

    def make():
        env = gym.Wrapper(Synthetic())
        env.data, env.total = data, data.sum()
        return env

    before = psutil.Process().memory_full_info().pss / 1e6
    with shmvec.Pool([make] * 64) as pool:
        pool.reset()
        return megabytes_of_workers() + psutil.Process().memory_full_info().pss / 1e6 - before


if __name__ == "__main__":
    logging.getLogger("shmvec").setLevel(logging.ERROR)
    answers = open(os.dup(1), "w", buffering=1)  # noqa: SIM115
    os.dup2(2, 1)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=answers)
