"""A pool that saves, loads, copies and recycles between its steps.

After Ctrl-C, or the error of a worker that died twice in it, such a call has happened for all envs or none.
"""

from __future__ import annotations

import contextlib

import numpy as np

import shmvec
from benchmarks.chaos.envs import ACTIONS, RESET, State, Witness
from benchmarks.chaos.faults import Subject
from benchmarks.chaos.model import Row, require, state_of
from benchmarks.chaos.vector import ENVS, WORKERS, gymnasium_rows


class Branching(Subject):
    """Its steps are not open to Ctrl-C, so each one shows where all envs stand."""

    def start(self) -> None:
        pool = shmvec.Pool([Witness] * ENVS, num_workers=WORKERS, **self.options)
        self.owner = self.stack.enter_context(pool)
        self.now = [state_of(obs) for obs in pool.reset(seed=0).obs]
        self.saved = pool.state_dict(), self.now

    def advance(self) -> None:
        pool, rng, restarts = self.owner, self.rng, self.owner.stats()["restarts"]
        source, targets = rng.randrange(ENVS), rng.sample(range(ENVS), rng.randint(1, ENVS))
        copied = [self.now[source if env in targets else env] for env in range(ENVS)]
        calls = [
            (self.now, pool.state_dict),
            (self.saved[1], pool.load_state_dict, self.saved[0]),
            (copied, pool.copy_env, source, targets),
            (self.now, pool.recycle_workers),
        ]
        ((after, *call),) = rng.choices(calls, [10, 10, 10, 1])  # Recycling takes far longer.
        finished, state = False, None
        with contextlib.suppress(shmvec.WorkerDiedError, shmvec.EnvTimeoutError):
            finished, state = self.attempt(*call)

        actions = np.array([rng.randrange(ACTIONS) for _ in range(ENVS)])
        rows = list(gymnasium_rows(range(ENVS), *pool.step(actions)[:5]))
        has_restarted = pool.stats()["restarts"] > restarts
        require(has_restarted or not any(row.restarted for row in rows), "a restart that was none", call[0])
        starts = [after] if finished else [after, self.now]
        fits = [all(map(_follows, rows, start, actions.tolist())) for start in starts]
        require(any(fits), "a lost, stale or partly loaded state", call[0], starts, rows)
        if state is not None and not has_restarted:  # Or it may hold the report of that.
            self.saved = state, self.now
        self.now = [state_of(row.obs) for row in rows]
        self.rows += len(rows)


def _follows(row: Row, start: State, action: int) -> bool:
    state, outcome = state_of(row.obs), (row.reward, row.terminated, row.truncated)
    if row.restarted:  # It has the last state that was loaded, if any, and was then reset.
        return state.action == RESET and outcome == (0, False, True)
    reached = start.after(action)
    ended = reached.terminated or reached.truncated
    return (
        state == (reached.after(RESET) if ended else reached)
        and outcome == (action, reached.terminated, reached.truncated)
        and row.info == state.info()
    )
