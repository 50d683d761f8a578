"""Finds out what is wrong with a worker that is late, and words the error."""

import math
import warnings
from collections.abc import Iterable, Sequence

from shmvec.errors import EnvTimeoutError
from shmvec.ipc import linux
from shmvec.workers import faults
from shmvec.workers.link import Link
from shmvec.workers.protocol import DONE, STARTING
from shmvec.workers.supervisor import Supervision
from shmvec.workers.ticket import Ticket


def has_failed(link: Link, supervisor: Supervision, dead: bool) -> bool:
    """Whether a busy worker has raised, died or hung, and its link has no `fault` that says so yet."""
    link.flush()
    link.wake_again()
    link.read_mail()
    if link.fault is not None:
        return False
    return link.failure is not None or dead or link.hung_up or link.silence() > _limit(link, supervisor)[1]


def explain(link: Link, supervisor: Supervision, dead: bool) -> Exception:
    """The error for a worker that `has_failed`. One that has hung is killed."""
    if link.failure is not None:
        return faults.raised(link.failure, link.codec)
    envs, row = supervisor.splits[link.worker], link.running_row()
    who = supervisor.name(link.worker), envs, envs[row] if envs and row is not None else None
    if dead or link.hung_up:
        return faults.died(*who, *supervisor.autopsy(link.worker, hung=False))
    link.freeze()
    return faults.hung(*who, *_limit(link, supervisor), supervisor.autopsy(link.worker, hung=True)[1])


def _limit(link: Link, supervisor: Supervision) -> tuple[str, float]:
    option = "start_timeout" if link.words[STARTING] else "step_timeout"
    return option, getattr(supervisor, option)


def timed_out(
    links: Sequence[Link], supervisor: Supervision, tickets: Iterable[Ticket], timeout: float
) -> Exception | None:
    """The error for those of `tickets` that are not done."""
    late = {w for ticket in tickets for w in ticket.workers if links[w].words[DONE] < ticket.number}
    ids: list[int] = []
    for worker in sorted(late):
        envs, row = supervisor.splits[worker], links[worker].running_row()
        ids += envs if row is None else [envs[row]]
    if not ids:
        return None
    return EnvTimeoutError(f"{faults.name_envs(ids)} did not finish within {timeout:g} s", ids)


def advise_more_workers(supervisor: Supervision, asleep: int) -> None:
    """`asleep` is the percentage of a step in which a worker's envs wait."""
    envs = supervisor.splits[-1].stop
    enough = min(envs, math.ceil(linux.usable_cores() * 100 / max(100 - asleep, 1)))
    if enough >= 2 * len(supervisor.splits):
        warnings.warn(
            f"the workers sit idle for {asleep}% of each step, because their envs wait rather than "
            f"compute. num_workers={enough} would let those waits overlap.",
            stacklevel=10,
        )
