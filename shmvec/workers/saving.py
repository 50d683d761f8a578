"""The worker's side of saving and loading envs. Each function runs as a call."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shmvec.context import generators
from shmvec.envs.block import EnvsFailed
from shmvec.envs.python import PythonBlock
from shmvec.workers import faults, rebuilds
from shmvec.workers.session import BlockBroken, Session

T = TypeVar("T")

log = logging.getLogger("shmvec")


def save(session: Session, rows: Sequence[int]) -> tuple[list[bytes], dict[str, str], bool]:
    """The envs' states, the versions of their libraries, and whether they draw from global generators."""
    with session.starting(), _first_error():
        return session.block.save(rows), session.block.libraries(rows), generators.are_in_use()


def check(session: Session, rows: Sequence[int], states: Sequence[bytes]) -> dict[str, str]:
    """Raise if these envs cannot take these states. Returns the versions of their libraries."""
    session.state.pop(check, None)
    with session.starting(), _first_error():
        session.state[check] = (rows, states), session.block.loader(rows, states)
    return session.block.libraries(rows)


def load(session: Session, rows: Sequence[int], states: Sequence[bytes]) -> None:
    """A replacement repeats this without `check`, so that its envs get the settings that the states hold."""
    checked, loader = session.state.pop(check, (None, None))
    with session.starting():
        (loader if checked == (rows, states) else session.block.loader(rows, states))()
    for row, state in zip(rows, states, strict=True):
        rebuilds.keep(session, row, load, functools.partial(_load_one, session, row, state))


def save_generators(session: Session) -> bytes:
    return generators.save()


def load_generators(session: Session, saved: Sequence[bytes], worker: int | None) -> None:
    """Those of `worker` in the pool that was saved. With None, the envs are split otherwise than there."""
    if worker is None:
        generators.branch(saved, session.envs.start)
    else:
        with session.starting():  # It may import torch.
            generators.load(saved[worker])


def hand_over(session: Session) -> tuple[dict[int, bytes], bytes]:
    """For `take_over` in a replacement: the state of each env that can be saved, and the generators."""
    with session.starting():
        rows, states = _where_possible(session, session.block.save, range(len(session.envs)))
    return dict(zip(rows, states, strict=True)), generators.save()


def take_over(session: Session, states: dict[int, bytes], saved: bytes, seeds: Sequence[int]) -> None:
    """Go on where another worker stood. An env that has no state, or cannot take it, reports a restart."""

    def load_only(rows: Sequence[int]) -> None:
        if len(rows) < len(seeds):
            session.restore(seeds)
        session.block.loader(rows, [states[row] for row in rows])()

    with session.starting():
        _where_possible(session, load_only, [*states])
        generators.load(saved)


def _load_one(session: Session, row: int, state: bytes) -> None:
    """For an env that is rebuilt. Its block lives on, and may have kept newer options since the load."""
    block = session.block
    assert isinstance(block, PythonBlock)
    options = block.kept_options.get(row)
    block.loader([row], [state])()
    block.keep_options([row], [options])


def _where_possible(
    session: Session, attempt: Callable[[Sequence[int]], T], rows: Sequence[int]
) -> tuple[Sequence[int], T]:
    """Those of the rows for which `attempt` works, and its result for them."""
    while True:
        try:
            return rows, attempt(rows)
        except BlockBroken:
            raise
        except EnvsFailed as failed:
            lost = failed.errors
        names = faults.name_envs(session.envs[row] for row in lost)
        log.warning("recycling ends the episode of %s: %s", names, faults.headline(lost[min(lost)]))
        rows = [row for row in rows if row not in lost]


@contextlib.contextmanager
def _first_error() -> Iterator[None]:
    """Envs of one kind all fail alike, and one report is enough."""
    try:
        yield
    except EnvsFailed as failed:
        row = min(failed.errors)
        raise EnvsFailed({row: failed.errors[row]}) from None
