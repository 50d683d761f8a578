"""Kills, stops and interrupts a pool at random moments, while its envs emit self-checking observations.

The seed fixes which faults come and after what pauses; where each lands is up to the scheduler. The exit
status is 1 after a hang, a torn or stale row, or a leak.
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

import shmvec
from shmvec.cli.arguments import whole_number
from shmvec.cli.report import progress

ENVS, WORKERS, WORDS, EPISODE = 6, 3, 2048, 7
HANG_SECONDS = 60


class Witness(gym.Env):
    """Observes [index, life, steps taken, action], and then their checksum over and over."""

    observation_space = gym.spaces.Box(-1, 2**62, (WORDS,), np.int64)
    action_space = gym.spaces.Discrete(2**31)

    def __init__(self, index):
        self.index, self.life, self.steps = index, time.monotonic_ns() >> 10, 0

    def reset(self, *, seed=None, options=None):
        return self._observe(-1)

    def step(self, action):
        self.steps += 1
        obs, info = self._observe(action)
        return obs, float(action), self.steps % EPISODE == 0, False, info

    def _observe(self, action):
        obs = np.full(WORDS, self.index + self.life + self.steps + action)
        obs[:4] = self.index, self.life, self.steps, action
        # Text takes the control channel, so steps with and without mail both occur.
        return obs, {"steps": self.steps} | ({"text": str(self.steps)} if self.steps % 5 == 0 else {})


def require(condition, problem):
    if not condition:
        raise AssertionError(problem)


class Auditor:
    """Steps the pool with actions that never repeat, and checks every row against what came before."""

    def __init__(self, pool):
        self.pool, self.rows, self.action = pool, 0, 0
        self.sent = np.zeros(ENVS, int)
        self.seen = [(0, 0)] * ENVS  # Life and steps.
        self.unseen = np.zeros(ENVS, int)  # How many results an interrupt may have dropped.
        self.kept = None

    def advance(self):
        self.action += 1
        if self.pool.batch_size == ENVS:
            self.sent[:] = self.action
            return self.pool.step(self.sent)
        if len(idle := np.setdiff1d(range(ENVS), self.pool.pending())):
            self.sent[idle] = self.action
            self.pool.send(self.sent[idle], idle)
        return self.pool.recv()

    def check(self, batch):
        infos, advances = batch.infos, set()
        for row, env in enumerate(batch.env_ids):
            ended = batch.terminated[row] or batch.truncated[row]
            obs = infos["final_obs"][row] if ended else batch.obs[row]
            _, life, steps, action = obs[:4]
            for each in obs, batch.obs[row]:
                require((each[4:] == each[:4].sum()).all(), f"torn row: {each}")
                require(each[:3].tolist() == [env, life, steps], f"another step's row: {each}")
            require(infos["steps"][row] == steps, f"stale info: {infos}")
            require(steps % 5 or infos["text"][row] == str(steps), f"stale text: {infos}")
            last_life, last_steps = self.seen[env]
            if batch.truncated[row]:
                require(infos["restarted"][row] and life > last_life, f"a restart that was none: {obs}")
                require((steps, batch.rewards[row]) == (0, 0), f"a restart that stepped: {obs}")
            else:
                require(action == self.sent[env] == batch.rewards[row], f"stale row: {obs}")
                require(batch.terminated[row] == (steps % EPISODE == 0), f"stale flag: {obs}")
                if life == last_life:
                    require(0 < steps - last_steps <= 1 + self.unseen[env], f"a step lost or repeated: {obs}")
                    advances.add(steps - last_steps)
                else:
                    require(self.unseen[env], f"a restart that was not reported: {obs}")
            self.seen[env], self.unseen[env] = (life, steps), 0
        if self.pool.batch_size == ENVS:
            require(len(advances) <= 1, f"a step happened for only some envs: {advances}")
        if self.kept:
            require(np.array_equal(*self.kept), "a result changed after it was handed out")
        self.kept = batch.obs, batch.obs.copy()
        self.rows += len(batch.env_ids)


def inflict(auditor, faults, rng, counts, advance):
    """Runs in a thread. Workers are signalled through psutil, which never hits a reused process id."""
    pool = auditor.pool
    while counts.total() < faults:
        time.sleep(rng.random() * 0.03)
        (kind,) = rng.choices(["kill", "stop", "pause", "interrupt", "interrupt worker"], [3, 1, 1, 4, 1])
        choice, pause, patient = rng.randrange(WORKERS), rng.random() * 0.1, rng.random() < 0.7
        try:
            worker = psutil.Process(pool.worker_pids[choice])
            require(worker.ppid() == os.getpid(), "not a worker")
            if kind == "interrupt":
                os.kill(os.getpid(), signal.SIGINT)
            elif kind == "interrupt worker":
                worker.send_signal(signal.SIGINT)
            elif kind == "kill":
                worker.kill()
            else:
                worker.suspend()
                if kind == "pause":
                    time.sleep(pause)
                    worker.resume()
        except psutil.NoSuchProcess:
            continue
        counts[kind] += 1
        advance()
        rows = auditor.rows
        while patient and auditor.rows < rows + 100:  # Otherwise the next fault lands in the recovery.
            time.sleep(0.01)


def run_pool(batch_size, faults, rng, start_method, advance):
    fns = [partial(Witness, index) for index in range(ENVS)]
    counts, inside = Counter(), False

    def interrupt(*_):
        if inside:  # The auditor's own bookkeeping is not under test.
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    options = {"max_restarts": 10**6, "step_timeout": 0.4, "start_timeout": 5, "start_method": start_method}
    with shmvec.Pool(fns, batch_size=batch_size, num_workers=WORKERS, **options) as pool:
        auditor = Auditor(pool)
        auditor.seen = [tuple(row[1:3]) for row in pool.reset(seed=0).obs]
        thread = threading.Thread(target=inflict, args=(auditor, faults, rng, counts, advance), daemon=True)
        thread.start()
        calm = 0
        while calm < 50:
            batch = None
            with contextlib.suppress(KeyboardInterrupt):
                try:
                    inside = True
                    batch = auditor.advance()
                finally:
                    inside = False
            if batch is None:
                auditor.unseen += 1
            else:
                auditor.check(batch)
                calm += not thread.is_alive()
                if auditor.action % 100 == 0:
                    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
    require(counts.total() == faults, "the faults stopped early")
    return counts + Counter({"rows checked": auditor.rows, "restarts": pool.stats()["restarts"]})


def holdings():
    gc.collect()
    names = [name for name in os.listdir("/dev/shm") if "shmvec" in name]
    files = [os.readlink(link) for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return files, psutil.Process().children(recursive=True), names


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=whole_number(2), default=1000, help="default: %(default)s")
    parser.add_argument("--seed", type=whole_number(0), default=0)
    parser.add_argument("--start-method", help="default: clean interpreters")
    args = parser.parse_args(argv)
    logging.getLogger("shmvec").setLevel(logging.ERROR)
    rng, total, before, start = random.Random(args.seed), Counter(), holdings(), time.monotonic()
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    with progress("faults", args.faults) as advance:
        for batch_size, faults in (ENVS, args.faults - args.faults // 3), (2, args.faults // 3):
            total += run_pool(batch_size, faults, rng, args.start_method, advance)
    require(holdings() == before, f"left behind: {holdings()}, from {before}")
    print(json.dumps({"faults": args.faults, **total, "seconds": round(time.monotonic() - start)}))


if __name__ == "__main__":
    main()
