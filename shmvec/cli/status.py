"""`shmvec status`: what this user's servers are doing."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from shmvec.cli.arguments import BadUsage, duration
from shmvec.cli.report import Report
from shmvec.cli.serve import server_name
from shmvec.errors import ShmvecError
from shmvec.server import folder
from shmvec.server.remote import ask_status

Status = dict[str, Any]

_EPILOG = """\
With --json, each entry of "servers" has these keys:
  name, env, num_envs, pid, uptime_seconds
  state             loading, waiting or attached; or unreachable, and then the
                    only other keys are name and error
  steps_per_second  env steps; null until the envs have loaded
  load              the mean share of the interval that workers spent in jobs;
                    null until the envs have loaded
  steps, restarts   since the server started
  trainers          for each, in the order in which they came: program, pid,
                    seconds, num_envs, and the indices of its workers
  trainer           the first of those, or null
  free_envs         how many envs no trainer holds
  workers           for each: pid, envs (a count), first_env, steps,
                    busy_seconds, restarts, steps_per_second and load
  release           the version of shmvec
  protocol          the version of its protocol
  versions          those of Python, Gymnasium and numpy
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add("name", nargs="?", type=server_name, metavar="NAME", help="show this server, and each of its workers")
    add(
        "--watch",
        action="store_true",
        help="keep it live until Ctrl-C, or off a terminal print a table for each interval; not with --json",
    )
    add(
        "--interval",
        type=duration,
        default=0.5,
        metavar="S",
        help="the time over which rates are taken; a job counts when it ends, so cover several steps "
        "(default: 0.5)",
    )


def run(args: argparse.Namespace) -> Report | None:
    if args.watch and args.json:
        raise BadUsage("--json prints one object, so it cannot go with --watch; run it in a loop")
    readings = _readings(args.name, args.interval, lasting=args.watch)
    if not args.watch:
        servers = next(readings)
        data = {"format": "shmvec-status", "version": 1, "servers": servers}
        return Report(data, _view(servers, args.name))
    console = Console(highlight=False)
    with contextlib.suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        for servers in readings:
            if console.is_terminal:
                live.update(_view(servers, args.name), refresh=True)
            else:
                console.print(_view(servers, args.name))
    return None


def _readings(name: str | None, interval: float, *, lasting: bool) -> Iterator[list[Status]]:
    """Servers give counters, so a rate takes two looks. If `lasting`, a named server may come and go."""
    before = _look(name, lasting)
    while True:
        time.sleep(interval if before or lasting else 0)
        now = _look(name, lasting)
        yield [with_leases(with_rates(status, before.get(key))) for key, status in now.items()]
        before = now


def _look(name: str | None, lasting: bool) -> dict[str, Status]:
    found = {}
    for each in [name] if name else folder.names():
        try:
            found[each] = ask_status(each)
        except ShmvecError as error:
            if name and not lasting:
                raise
            if name or not isinstance(error, folder.NoServer):
                found[each] = {"name": each, "error": str(error)}
    return found


def with_rates(now: Status, before: Status | None) -> Status:
    """Add the totals, and the rates since `before`. Those are None if there is nothing to compare with."""
    if "error" in now:
        return now | {"state": "unreachable"}
    workers = [worker | {"steps_per_second": None, "load": None} for worker in now["workers"]]
    totals: Status = {"steps_per_second": None, "load": None}
    if before and before.get("pid") == now["pid"] and before["workers"] and workers:
        seconds = now["uptime_seconds"] - before["uptime_seconds"]
        if seconds > 0:  # In a container, a server that has been started again has the same pid.
            for worker, earlier in zip(workers, before["workers"], strict=False):
                worker["steps_per_second"] = (worker["steps"] - earlier["steps"]) / seconds
                # An order's time is counted as it ends, so one that began earlier can overfill the interval.
                worker["load"] = min((worker["busy_seconds"] - earlier["busy_seconds"]) / seconds, 1.0)
            totals["steps_per_second"] = sum(worker["steps_per_second"] for worker in workers)
            totals["load"] = statistics.fmean(worker["load"] for worker in workers)
    totals |= {key: sum(worker[key] for worker in workers) for key in ("steps", "restarts")}
    state = "loading" if now["loading"] else "attached" if now["trainer"] else "waiting"
    kept = {key: value for key, value in now.items() if key != "loading"}
    return kept | totals | {"state": state, "workers": workers}


def with_leases(status: Status) -> Status:
    """Add how many envs are free, and where each worker's begin."""
    if "error" in status:
        return status
    workers = status["workers"]
    whole = {"num_envs": status["num_envs"], "workers": [*range(len(workers))]}
    # Release 0.1.0 names only its one trainer.
    trainers = status.get("trainers", [status["trainer"] | whole] if status["trainer"] else [])
    starts = itertools.accumulate((worker["envs"] for worker in workers), initial=0)
    return status | {
        "trainers": trainers,
        "free_envs": status["num_envs"] - sum(trainer["num_envs"] for trainer in trainers),
        "workers": [worker | {"first_env": start} for worker, start in zip(workers, starts, strict=False)],
    }


def _view(servers: list[Status], name: str | None) -> RenderableType:
    if not servers:
        return Text(f"no servers are running in {folder.location()}")
    table = _table("name", "env", "envs", "workers", "steps/s", "load", "restarts", "trainer")
    for server in servers:
        if "error" not in server:
            counts = server["num_envs"], len(server["workers"])
            _add_row(table, server["name"], server["env"], *counts, *_work(server), _trainer(server))
    parts: list[RenderableType] = [table] if table.rows else []
    parts += [Text(server["error"]) for server in servers if "error" in server]
    if name and table.rows:
        (server,) = servers
        workers = _table("worker", "pid", "envs", "ids", "steps/s", "load", "restarts", "trainer")
        holders = {index: _name(trainer) for trainer in server["trainers"] for index in trainer["workers"]}
        for index, worker in enumerate(server["workers"]):
            first, count = worker["first_env"], worker["envs"]
            ids = first if count == 1 else f"{first}-{first + count - 1}"
            _add_row(workers, index, worker["pid"], count, ids, *_work(worker), holders.get(index, "none"))
        versions = ", ".join(f"{package} {version}" for package, version in server["versions"].items())
        about = (
            "pid {pid}, up {uptime_seconds:,.0f} s, {steps:,} steps\nshmvec {release} (protocol {protocol})"
        )
        parts += [Text(), workers, Text(), Text(f"{about.format(**server)}, {versions}")]
    return Group(*parts)


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        words = heading in ("name", "env", "trainer")
        table.add_column(heading, justify="left" if words else "right", overflow="fold", no_wrap=not words)
    return table


def _add_row(table: Table, *cells: object) -> None:
    table.add_row(*(Text(str(cell)) for cell in cells))


def _work(status: Status) -> tuple[str, str, int]:
    if status["load"] is None:
        return "-", "-", status["restarts"]
    return f"{status['steps_per_second']:,.0f}", f"{status['load']:.0%}", status["restarts"]


def _trainer(server: Status) -> str:
    lines = [
        _name(trainer) + ("" if count == server["num_envs"] else f": {count} env{'s' * (count > 1)}")
        for trainer in server["trainers"]
        for count in [trainer["num_envs"]]
    ]
    who = "\n".join(lines) or "none"
    return f"{who}; loading envs" if server["state"] == "loading" else who


def _name(trainer: Status) -> str:
    return f"{trainer['program']} (pid {trainer['pid'] or 'hidden'})"
