"""`restart="env"`: a worker rebuilds an env that raised, and finishes its order.

It tells the client first, and does not wait for an answer. If no restart is left, the client raises the
env's error in place of reading the order's results.
"""

import functools
import hashlib
import logging
import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from shmvec.envs.block import EnvsFailed
from shmvec.envs.python import PythonBlock
from shmvec.errors import UsageError
from shmvec.pickling.sharing import copy_unless_shared
from shmvec.workers import faults
from shmvec.workers.protocol import RUNNING
from shmvec.workers.session import Session

log = logging.getLogger("shmvec")


def restart_seed(last_seed: int, env: int, generation: int) -> int:
    """A seed that no env has had, and that a run with the same seeds and faults gets again."""
    return (
        int.from_bytes(hashlib.blake2b(f"{last_seed} {env} {generation}".encode(), digest_size=4).digest())
        >> 1
    )


def enable(session: Session, most: int) -> None:
    if not isinstance(session.block, PythonBlock):
        raise UsageError(
            'batched and compiled envs step together, so none can be rebuilt alone; use restart="worker"'
        )
    session.buffers.on_errors = session.state[_Rebuilder] = _Rebuilder(session, most)


def apply_and_keep(
    session: Session, rows: Sequence[int], key: Hashable, function: Callable[..., Any], args: Sequence[Any]
) -> list[Any]:
    """`Session.apply`, which is repeated on a rebuilt env until a later call on it has the same key."""
    results = session.apply(rows, function, copy_unless_shared(args))
    for row, arguments in zip(rows, args, strict=True):
        keep(session, row, key, functools.partial(_apply_again, session, row, function, arguments))
    return results


def keep(session: Session, row: int, key: Hashable, repeat: Callable[[], None]) -> None:
    """If envs are rebuilt, call `repeat` after this one is, until something else is kept under the key."""
    if _Rebuilder in session.state:
        calls = session.state[_Rebuilder].kept[row]
        calls.pop(key, None)  # The dict's order is the order of replay.
        calls[key] = repeat


def _apply_again(session: Session, row: int, function: Callable[..., Any], arguments: Any) -> None:
    session.block.apply(row, function, copy_unless_shared(arguments))


class _Rebuilder:
    def __init__(self, session: Session, most: int) -> None:
        self.kept: list[dict[Hashable, Callable[[], None]]] = [{} for _ in session.envs]
        self._session, self._most, self._count = session, most, 0

    def __call__(self, errors: Mapping[int, BaseException], during: str) -> None:
        session = self._session
        due = [(row, error, during) for row, error in errors.items()]
        while due:
            if self._count + len(due) > self._most:
                raise EnvsFailed({row: error for row, error, _ in due})
            row, error, during = due.pop(0)
            self._count += 1
            reports = faults.report(EnvsFailed({row: error}), session.envs, during, session.codec)
            session.notify("rebuild", self._count, reports)
            session.words[RUNNING] = row
            try:
                with session.starting():
                    self._rebuild(row)
            except Exception as next_error:
                due.append((row, next_error, "construction"))

    def _rebuild(self, row: int) -> None:
        block, env = self._session.block, self._session.envs[row]
        assert isinstance(block, PythonBlock)
        try:
            block.envs[row].close()
        except Exception as error:
            log.warning("env %d could not close after its error: %s", env, faults.headline(error))
        # The new seed becomes the last one, so the next rebuild gets another. Workers count from 1.
        seed = restart_seed(block.last_seeds.get(row, secrets.randbits(64)), env, 0)
        block.rebuild(row)
        for repeat in self.kept[row].values():
            repeat()
        block.restore_one(row, seed)
