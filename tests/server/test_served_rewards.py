import os
import signal

import numpy as np

import shmvec
from tests.envs.reward_envs import Objectives, Serial, assert_rollouts_are_serial
from tests.server.support import serving
from tests.support import assert_same


def test_a_server_gives_vector_rewards_to_one_class_after_another(tmp_path):
    with serving(tmp_path, "goals", env="tests.envs.reward_envs:Objectives", num_envs=2):
        for cls in shmvec.ShmVectorEnv, shmvec.PlainVecEnv:
            with shmvec.connect("goals", cls) as envs:
                envs.reset(seed=4)
                want = np.array([Serial(Objectives, seed).step(1)[1] for seed in (4, 5)])
                assert_same(envs.step([1, 1])[1], want)

        with shmvec.connect("goals", shmvec.RolloutCollector, 9, seed=1) as collector:
            assert_rollouts_are_serial([collector.collect(lambda obs: [0, 2])], Objectives, 1)

        with shmvec.connect("goals", shmvec.Pool, max_restarts=1) as pool:
            pool.reset()
            pool.step([0, 0])
            os.kill(pool.worker_pids[0], signal.SIGKILL)
            assert_same(pool.step([0, 0]).rewards, np.zeros((2, 3)))
            want = np.array([Serial(Objectives, seed).step(1)[1] for seed in pool.get_attr("last_seed")])
            assert_same(pool.step([1, 1]).rewards, want)
