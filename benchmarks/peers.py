"""The other libraries as contenders. Each function is a setup, run in a host that has its library.

Gymnasium's and Stable-Baselines3's are in `shmvec.bench.contenders`, since `shmvec bench` uses them too.
"""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
from functools import partial

import numpy as np

from shmvec.bench.contenders import action_batches, calls_ahead, stepping


@contextlib.contextmanager
def tianshou(fns, *, share_memory, wait_num=None):
    """With `share_memory` this is ShmemVectorEnv; with `wait_num`, first-ready."""
    from tianshou.env import SubprocVectorEnv

    envs = SubprocVectorEnv(fns, wait_num=wait_num, share_memory=share_memory, context="fork")
    with contextlib.closing(envs):
        envs.reset()
        ready, delivered = np.arange(len(fns)), 0

        def step(actions):
            nonlocal ready, delivered
            obs, _, terminated, truncated, infos = envs.step(actions[: len(ready)], ready)
            if wait_num:
                ready = np.array([info["env_id"] for info in infos])
            delivered += len(ready)
            if len(ended := ready[terminated | truncated]):  # It has no automatic reset.
                envs.reset(ended)
            return obs

        batches = action_batches(envs.get_env_attr("action_space", 0)[0], len(fns))
        if not wait_num:
            yield stepping(step, batches, len(fns))
            return

        def step_all(actions):
            """Its batches vary in size, so a call goes on until as many steps as envs have come back."""
            nonlocal delivered
            while delivered < len(fns):
                step(actions)
            delivered -= len(fns)

        yield stepping(step_all, batches, len(fns))


@contextlib.contextmanager
def torchrl(fns):
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv

    def make():
        return GymWrapper(fns[0](), categorical_action_encoding=True)

    envs = ParallelEnv(len(fns), make, mp_start_method="fork", num_threads=1, shutdown_timeout=0.1)
    with contextlib.closing(envs), torch.no_grad():
        state = envs.reset()

        def step(actions):
            nonlocal state
            result, state = envs.step_and_maybe_reset(state.set("action", actions))
            return result

        yield stepping(step, [envs.action_spec.rand() for _ in range(61)], len(fns))


@contextlib.contextmanager
def pufferlib(fns, *, num_workers, batch_size):
    # Importing it leaves a link in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        from pufferlib import emulation, vector

    count = len(fns)
    envs = vector.Multiprocessing(
        [partial(emulation.GymnasiumPufferEnv, env_creator=fn) for fn in fns],
        [[]] * count,
        [{}] * count,
        count,
        num_workers=num_workers,
        batch_size=batch_size,
        sync_traj=batch_size == count,
        overwork=True,
    )

    def signal_workers(number):
        for process in envs.processes:
            os.kill(process.pid, number)

    def turn(seconds):
        """Its workers spin for half a second when idle, so they are stopped while others are timed."""
        signal_workers(signal.SIGCONT)
        try:
            return timed(seconds)
        finally:
            signal_workers(signal.SIGSTOP)

    with contextlib.closing(envs):
        envs.reset(seed=0)
        batches = action_batches(envs.single_action_space, batch_size)
        timed = stepping(envs.step, batches, batch_size, warmup=calls_ahead(count, batch_size))
        turn(0)
        try:
            yield turn
        finally:
            signal_workers(signal.SIGCONT)


@contextlib.contextmanager
def envpool(task, *, num_envs, batch_size, num_threads, **options):
    import envpool

    envs = envpool.make_gymnasium(
        task, num_envs=num_envs, batch_size=batch_size, num_threads=num_threads, **options
    )
    envs.async_reset()

    def step(actions):
        result = envs.recv()
        envs.send(actions, result[4]["env_id"])
        return result

    space = getattr(envs, "single_action_space", envs.action_space)
    dtype = np.int32 if space.dtype.kind == "i" else space.dtype  # What it would convert them to.
    batches = [batch.astype(dtype) for batch in action_batches(space, batch_size)]
    with contextlib.closing(envs):
        if batch_size == num_envs:
            envs.recv()
            yield stepping(envs.step, batches, num_envs)
        else:
            yield stepping(step, batches, batch_size, warmup=calls_ahead(num_envs, batch_size))


@contextlib.contextmanager
def ale(game, *, num_envs, batch_size, num_threads, **options):
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv(game, num_envs, batch_size=batch_size, num_threads=num_threads, **options)
    with contextlib.closing(envs):
        envs.reset()
        batches = action_batches(envs.single_action_space, batch_size)
        yield stepping(envs.step, batches, batch_size, warmup=calls_ahead(num_envs, batch_size))
