"""First-ready stepping: envs are sent off in any groups, and come back as they finish."""

from typing import Any

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.errors import UsageError
from shmvec.stepping.results import SCRATCH, Batch
from shmvec.stepping.selection import Selection
from shmvec.stepping.stepper import Stepper
from shmvec.workers import protocol as p
from shmvec.workers.faults import name_envs
from shmvec.workers.link import Job


class FirstReady:
    """`_entries` is the truth, and changes by single stores, so an interrupt cannot tear it."""

    def __init__(self, stepper: Stepper, batch_size: int) -> None:
        self._stepper, self._batch_size = stepper, batch_size
        # With two jobs in its queue, a worker has one to run while the caller answers the other.
        self._pieces = 1 if batch_size == stepper.num_envs else 2
        self._entries: list[tuple[Job, Array]] = []  # Oldest first, with the envs not yet handed out.
        self._busy = np.zeros(stepper.num_envs, bool)
        self._unsure = False  # `_busy` may be out of date, and the last entries never committed.

    def busy(self) -> Array:
        """bool [N]: the envs in flight or ready."""
        if self._unsure:
            self._stepper.group.resume()
            self._entries = [entry for entry in self._entries if entry[0].seq]
            self._busy[:] = False
            for _, env_ids in self._entries:
                self._busy[env_ids] = True
            self._unsure = False
        return self._busy

    def require_idle(self, selection: Selection | None) -> None:
        if self._entries:
            env_ids = (selection or self._stepper.selector.everything).env_ids
            if np.count_nonzero(busy := self.busy()[env_ids]):
                raise UsageError(
                    f"{name_envs(env_ids[busy].tolist())}: already stepping; recv the result first"
                )

    def discard(self, seed: Any, options: Any, selection: Selection | None) -> None:
        """Ahead of a reset, wait for these envs if they are in flight, and drop their results."""
        if self._entries:
            self._stepper.check_reset(seed, options, selection)
            self.busy()
            keep = np.ones(self._stepper.num_envs, bool)
            keep[(selection or self._stepper.selector.everything).env_ids] = False
            affected = [job for job, env_ids in self._entries if not keep[env_ids].all()]
            self._stepper.group.wait(affected)
            self._absorb([job for job, env_ids in self._entries if job in affected and keep[env_ids].any()])
            self._unsure = True
            self._entries = [(job, ids[keep[ids]]) for job, ids in self._entries if keep[ids].any()]
            self.busy()

    def reset(self, seed: Any, options: Any, env_ids: Any) -> None:
        selection = self._select(env_ids)
        self.discard(seed, options, selection)
        self._start(self._stepper.reset_jobs(seed, options, selection, self._stepper.scratch), selection)

    def send(self, actions: Any, env_ids: Any) -> None:
        selection = self._select(env_ids)
        self.require_idle(selection)
        self._start(self._stepper.step_jobs(actions, selection, self._stepper.scratch), selection)

    def recv(self, timeout: float) -> Batch:
        size = self._batch_size
        if (pending := np.count_nonzero(self.busy())) < size:
            raise UsageError(
                f"recv needs {size} envs in flight or ready, but there are {pending}; "
                "call async_reset, or send actions to the envs that you have received"
            )
        entries = self._entries
        self._stepper.group.wait_any(
            lambda: sum([len(ids) for job, ids in entries if job.done]) >= size, timeout
        )
        # Oldest first, so a ready env can be passed over only by those sent before it.
        jobs, taken, rest = [], [], []
        for job, env_ids in entries:
            if size and job.done:
                jobs.append(job)
                taken.append(env_ids[:size])
                env_ids, size = env_ids[size:], size - len(taken[-1])
            if len(env_ids):
                rest.append((job, env_ids))
        self._absorb(jobs)
        env_ids = np.concatenate(taken)
        batch = Batch(*self._stepper.reader.read(SCRATCH, env_ids), env_ids)
        self._unsure = True
        self._entries = rest
        self._busy[env_ids] = False
        self._unsure = False
        return batch

    def _select(self, env_ids: Any) -> Selection:
        selector = self._stepper.selector
        return selector.select(selector.everything.env_ids if env_ids is None else env_ids, self._pieces)

    def _absorb(self, jobs: list[Job]) -> None:
        self._stepper.absorb(jobs)
        for job in jobs:
            job.reply = None  # Some of its envs may be in a newer job by the time the rest are read.

    def _start(self, jobs: list[Job], selection: Selection) -> None:
        for job in jobs:
            job.order |= p.BELL
        busy = self.busy()
        self._unsure = True
        self._entries = self._entries + [(j, s.env_ids) for j, s in zip(jobs, selection.shares, strict=True)]
        self._stepper.group.submit(jobs)
        busy[selection.env_ids] = True
        self._unsure = False
