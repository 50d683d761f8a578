"""The classes that step a batch of envs with the caller's actions.

After Ctrl-C a step has happened for all of its envs or for none, and its result may be dropped.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import numpy as np
from gymnasium.error import NoAsyncCallError

import shmvec
from benchmarks.chaos.envs import ACTIONS, AGENTS, FAIL, Witness, Witnesses
from benchmarks.chaos.faults import WEIGHTS, Subject
from benchmarks.chaos.model import Row, SerialModel, require

ENVS, WORKERS = 6, 3


class VectorSubject(Subject):
    """A subclass says how to build and step its class, and how to read its results as rows."""

    envs, workers, next_step = ENVS, WORKERS, False

    def build(self, **options: Any) -> Any:
        raise NotImplementedError

    def reset(self) -> Any:
        """Returns the first observation of each row."""
        return self.owner.reset(seed=0)[0]

    def step(self, actions: np.ndarray) -> Any:
        return self.owner.step(actions)

    def read(self, result: Any) -> Iterator[Row]:
        return gymnasium_rows(range(self.envs), *result[:5], same_step=not self.next_step)

    def start(self) -> None:
        self.owner = self.stack.enter_context(self.build(num_workers=self.workers, **self.options))
        self.model = SerialModel(self.reset(), next_step=self.next_step)
        self.sent = np.zeros(len(self.model.seen), np.int64)  #: The last action of each row.
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []

    def advance(self) -> None:
        env_ids = np.arange(len(self.sent))
        if (advances := self.step_and_check(env_ids, self.step, self.choose(env_ids))) and not self.next_step:
            require(len(advances - {None}) <= 1, "a step happened for only some envs", advances)

    def choose(self, env_ids: np.ndarray) -> np.ndarray:
        actions = np.array([self.rng.randrange(ACTIONS) for _ in env_ids])
        if not self.failures_due.empty():
            self.failures_due.get()
            actions[self.rng.randrange(len(actions))] = FAIL
        self.sent[env_ids] = actions
        return actions

    def step_and_check(self, env_ids: np.ndarray, *call: Any) -> set[int | None]:
        finished, result = self.attempt(*call)
        if not finished:
            for env in env_ids.tolist():
                self.model.drop(env, int(self.sent[env]))
            return set()
        rows = list(self.read(result))
        require([row.env for row in rows] == env_ids.tolist(), "the rows of other envs", rows, env_ids)
        return self.check(rows)

    def check(self, rows: list[Row]) -> set[int | None]:
        """Returns by how many steps the envs have advanced."""
        advances = {self.model.check(row, int(self.sent[row.env])) for row in rows}
        require(all(np.array_equal(*pair) for pair in self._kept), "a result changed after it was returned")
        self._kept = [*self._kept[-1:], (rows[-1].obs, rows[-1].obs.copy())]
        self.rows += len(rows)
        return advances


def gymnasium_rows(env_ids, obs, rewards, terminated, truncated, infos, *, same_step=True) -> Iterator[Row]:
    for at, env in enumerate(env_ids):
        info = _info_at(infos, at)
        final_obs, restarted = info.pop("final_obs", None), bool(info.pop("restarted", False))
        ended = same_step and bool(terminated[at] or truncated[at])
        require(
            (final_obs is not None) == ended == ("final_info" in info), "misplaced final values", env, info
        )
        if ended:
            require(info.pop("final_info")["steps"] == info["steps"] or restarted, "a wrong final info")
        yield Row(int(env), obs[at], rewards[at], terminated[at], truncated[at], final_obs, restarted, info)


def _info_at(infos: dict, at: int) -> dict:
    """One env's dict, from Gymnasium's layout."""
    return {
        key: _info_at(column, at) if isinstance(column, dict) else column[at]
        for key, column in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][at]
    }


class Lockstep(VectorSubject):
    arguments: ClassVar[dict[str, Any]] = {}

    def build(self, **options):
        return shmvec.Pool([Witness] * self.envs, **self.arguments, **options)

    def read(self, result):
        return gymnasium_rows(result.env_ids, *result[:5])


class ManyWorkers(Lockstep):
    envs, workers = 26, 13


class RebuiltEnvs(Lockstep):
    arguments: ClassVar = {"restart": "env"}
    weights = WEIGHTS | {"raise": 40}


class FailingEnvs(Lockstep):
    """An env that raises costs its whole worker."""

    weights = WEIGHTS | {"raise": 10}


class Subsets(Lockstep):
    def advance(self):
        env_ids = np.array(self.rng.sample(range(self.envs), self.rng.randint(1, self.envs)))
        self.step_and_check(env_ids, self.owner.step, self.choose(env_ids), env_ids)


class FirstReady(Lockstep):
    """After an interrupted `send` or `recv`, `pending` tells which envs are in flight."""

    arguments: ClassVar = {"batch_size": 2}

    def start(self):
        super().start()
        self.in_flight: set[int] = set()

    def advance(self):
        pool = self.owner
        if idle := sorted(set(range(self.envs)) - self.in_flight):
            finished, _ = self.attempt(pool.send, self.choose(np.array(idle)), idle)
            pending = set(pool.pending().tolist())
            allowed = [self.in_flight | set(idle)] + [self.in_flight] * (not finished)
            require(pending in allowed, "a send happened for only some envs", pending, idle)
            self.in_flight = pending
            return
        finished, batch = self.attempt(pool.recv)
        pending = set(pool.pending().tolist())
        received, self.in_flight = sorted(self.in_flight - pending), pending
        if finished:
            require(sorted(batch.env_ids) == received and len(received) == 2, "a wrong batch", batch, pending)
            self.check(list(self.read(batch)))
        else:
            require(len(received) in (0, 2), "part of a batch was received", received)
            for env in received:
                self.model.drop(env, int(self.sent[env]), certain=True)


def served_witness() -> Witness:
    """It knows itself by its place in a lease."""
    return Witness(index=shmvec.env_index() % ENVS)


class Served(Lockstep):
    leases = 1  #: The server has this many times the envs. Another trainer holds all but the last part.

    def build(self, num_workers, max_restarts, step_timeout, start_timeout, start_method):
        """The server starts its workers in its own way, whatever `start_method` says."""
        folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.stack.enter_context(mock.patch.dict(os.environ, SHMVEC_SOCKET_DIR=f"{folder}/sockets"))
        log = Path(folder, "log")
        command = [sys.executable, "-m", "shmvec", "serve", f"{__name__}:served_witness", "--name=chaos"]
        command += [f"--num-envs={self.leases * self.envs}", f"--workers={self.leases * num_workers}"]
        command += [f"--start-timeout={start_timeout}"]
        with log.open("w") as file:
            server = subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=file)
        self.stack.callback(self._stop, server, log)
        self.parent = server.pid
        if others := (self.leases - 1) * self.envs:
            self.stack.enter_context(shmvec.connect("chaos", wait=30, num_envs=others))
        limits = {"max_restarts": max_restarts, "step_timeout": step_timeout}
        return shmvec.connect("chaos", shmvec.Pool, wait=30, num_envs=self.envs, **limits)

    @staticmethod
    def _stop(server: subprocess.Popen, log: Path) -> None:
        server.terminate()
        require(server.wait() == 0, "the server failed", log.read_text()[-2000:])


class Leased(Served):
    leases = 2


class Gymnasium(VectorSubject):
    next_step = True

    def build(self, **options):
        return shmvec.ShmVectorEnv([Witness] * self.envs, **options)

    def step(self, actions):
        if actions[0] % 2:
            return self.owner.step(actions)
        try:
            self.owner.step_async(actions)
            return self.owner.step_wait()
        except KeyboardInterrupt:
            self.armed = False
            # If it came between the two halves, the step is still to be waited for.
            with contextlib.suppress(NoAsyncCallError):
                return self.owner.step_wait()
            raise


class StableBaselines(VectorSubject):
    def build(self, **options):
        return shmvec.ShmVecEnv([Witness] * self.envs, **options)

    def reset(self):
        return self.owner.reset()

    def read(self, result):
        for env, (obs, reward, done, info) in enumerate(zip(*result, strict=True)):
            final_obs, restarted = info.pop("terminal_observation", None), info.pop("restarted", False)
            require((final_obs is not None) == done, "a misplaced final observation", env, info)
            truncated = info.pop("TimeLimit.truncated")
            terminated = done and not truncated
            yield Row(
                env, obs, reward, terminated, truncated, final_obs, restarted, None if restarted else info
            )


class Plain(VectorSubject):
    def build(self, **options):
        return shmvec.PlainVecEnv([Witness] * self.envs, **options)

    def reset(self):
        return self.owner.reset(seed=0)

    def read(self, result):
        *columns, final = result
        require(
            list(final) == np.flatnonzero(columns[3]).tolist(), "misplaced final observations", list(final)
        )
        for env, values in enumerate(zip(*columns, strict=True)):
            yield Row(env, *values, final.get(env))


class MultiAgent(VectorSubject):
    def build(self, **options):
        return shmvec.MultiAgentVecEnv([Witnesses] * self.envs, **options)

    def reset(self):
        obs, _ = self.owner.reset(seed=0)
        return [obs[agent][env] for env in range(self.envs) for agent in AGENTS]

    def step(self, actions):
        return self.owner.step({agent: actions[at :: len(AGENTS)] for at, agent in enumerate(AGENTS)})

    def read(self, result):
        rows = []
        for at, agent in enumerate(AGENTS):
            indices = range(at, len(self.sent), len(AGENTS))
            rows += gymnasium_rows(indices, *(part[agent] for part in result))
        return iter(sorted(rows, key=lambda row: row.env))
