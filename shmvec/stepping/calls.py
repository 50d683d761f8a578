"""Runs a function on each of some envs, in their workers."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from shmvec.stepping.selection import Selection, Selector, pick, spread_options
from shmvec.workers import rebuilds
from shmvec.workers.gate import exclusive
from shmvec.workers.group import WorkerGroup
from shmvec.workers.session import Session
from shmvec.workers.ticket import Ticket


class EnvCalls:
    def __init__(self, gate: tuple[Any, WorkerGroup], selector: Selector, rebuilds_envs: bool) -> None:
        self._gate, self._group, self._selector = gate, gate[1], selector
        self._rebuilds_envs = rebuilds_envs

    @exclusive
    def apply(
        self,
        function: Callable[..., Any],
        args: Sequence[Sequence[Any]],
        selection: Selection | None = None,
        *,
        key: Hashable = None,
    ) -> list[Any]:
        """`function(env, *args[i])` for the i-th selected env. With a `key`, it is repeated on the
        replacement of an env, until a later call on that env has the same key."""
        return self.finish_apply(self.start_apply(function, args, selection, key=key), selection)

    @exclusive
    def start_apply(
        self,
        function: Callable[..., Any],
        args: Sequence[Sequence[Any]],
        selection: Selection | None = None,
        *,
        key: Hashable = None,
    ) -> Ticket:
        if key is not None and self._rebuilds_envs:
            return self._submit(rebuilds.apply_and_keep, (key, function), args, selection, key)
        return self._submit(Session.apply, (function,), args, selection, key)

    @exclusive
    def finish_apply(
        self, ticket: Ticket, selection: Selection | None = None, timeout: float = math.inf
    ) -> list[Any]:
        self._group.wait(ticket, timeout)
        env_ids, shares, _ = selection or self._selector.everything
        results: list[Any] = [None] * len(env_ids)
        for share, values in zip(shares, self._group.results([ticket]), strict=True):
            for position, value in zip(share.positions.tolist(), values, strict=True):
                results[position] = value
        return results

    @exclusive
    def keep_options(self, options: Any, selection: Selection | None = None) -> None:
        """Pass `options` to the automatic resets of these envs from now on."""
        each = spread_options(options, len((selection or self._selector.everything).env_ids))
        self._group.wait(
            ticket := self._submit(Session.keep_options, (), each, selection, Session.keep_options)
        )
        self._group.results([ticket])

    def _submit(
        self,
        method: Callable[..., Any],
        common: tuple[Any, ...],
        each: Sequence[Any],
        selection: Selection | None,
        key: Hashable,
    ) -> Ticket:
        requests = {}
        for share in (selection or self._selector.everything).shares:
            rows = self._selector.rows(share)
            keys = () if key is None else [(key, row) for row in rows]
            requests[share.worker] = self._group.request(
                share.worker, method, rows, *common, pick(each, share.positions), keys=keys
            )
        return self._group.submit(requests)
