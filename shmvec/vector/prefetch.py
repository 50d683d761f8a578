"""Answers to a method that trainers call on every env after every step, such as `action_masks`.

A request and a reply for each step would cost more than the step. So at the end of a step that follows
such a call, each worker calls the method itself and leaves the answers in shared memory.
Whatever is unusual, from an exception to a new shape, falls back on an ordinary call.

Workers import this module, so it must not import SB3.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.arena import Arena
from shmvec.envs import access
from shmvec.ipc.descriptors import Descriptor
from shmvec.stepping.stepper import Stepper
from shmvec.workers import protocol
from shmvec.workers.session import Session


class _Layout(NamedTuple):
    """The type, dtype and shape of the method's results, as the first result had them."""

    kind: type
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, answer: Any) -> "_Layout | None":
        """None unless `answer` is an array of numbers or a flat list of them."""
        flat = type(answer) is list and all(isinstance(item, int | float | np.generic) for item in answer)
        if not (flat or (type(answer) is np.ndarray and answer.ndim)):
            return None
        array = np.asarray(answer)
        return cls(type(answer), array.dtype, array.shape) if array.dtype.kind in "biuf" else None

    def arena(self, num_envs: int, descriptor: Descriptor | None = None) -> Arena:
        fields: dict[str, Any] = {
            "wanted": ((1,), bool),  # Set by the parent before each step.
            "fits": ((num_envs,), bool),
            "answers": ((num_envs, *self.shape), self.dtype),
        }
        return Arena(fields, f"the prefetched answers of {num_envs} envs", descriptor)


class Prefetcher:
    """Its owner calls `before_step` and `after_step` around each step, and `forget` before it does
    anything else to an env."""

    def __init__(self, stepper: Stepper, method: str) -> None:
        self.method = method
        self._stepper = stepper
        self._table: tuple[_Layout, Arena] | None = None
        self._asked = self._coming = self._ready = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Prefetcher":
        return Prefetcher(copy.deepcopy(self._stepper, memo), self.method)

    def before_step(self) -> None:
        self._ready = False
        if self._table is not None:
            self._coming = self._table[1]["wanted"][0] = self._asked
            self._asked = False

    def after_step(self) -> None:
        self._ready = self._coming

    def forget(self) -> None:
        self._ready = self._coming = False

    def call(self) -> list[Any]:
        """What the method of each env returns now, given no arguments."""
        ready, self._asked = self._ready, True
        self.forget()
        stepper = self._stepper
        if ready and self._table is not None and stepper.group.refusal is None:
            layout, arena = self._table
            if arena["fits"].all():
                return list(arena["answers"].tolist() if layout.kind is list else arena["answers"].copy())
        answers = stepper.calls.apply(access.call, [(self.method, (), {})] * stepper.num_envs)
        if self._table is None and (found := _Layout.of(answers[0])):
            arena = found.arena(stepper.num_envs)
            setup = self.method, found, stepper.num_envs
            stepper.broadcast(_start, *setup, descriptors=[arena.descriptor], key=(_start, self.method))
            self._table = found, arena
        return answers

    def close(self) -> None:
        self._table = None


def _start(session: Session, method: str, layout: _Layout, num_envs: int) -> None:
    """Have the worker fill its rows of the table that came with the request, before a step counts as done."""
    arena = layout.arena(num_envs, session.descriptors[0])
    mine = slice(session.envs.start, session.envs.stop)
    wanted, fits, answers = arena["wanted"], arena["fits"][mine], arena["answers"][mine]
    rows, no_arguments = range(len(answers)), [()] * len(answers)
    # An interrupted parent may start over, and its new table then replaces the old one.
    earlier: Callable[[int, int, int], None] | None = session.state.setdefault(_start, session.observer)

    def ask(env: Any) -> Any:
        try:
            function = env.get_wrapper_attr(method)  # Several times as fast as `access.get`.
        except AttributeError:
            function = access.get(env, method)
        answer = function()
        return np.array(answer) if type(answer) is layout.kind else None  # Envs may share one buffer.

    def fill(order: int, start: int, end: int) -> None:
        if order & protocol.STEP and wanted[0]:
            fits.fill(False)
            try:
                arrays = session.apply(rows, ask, no_arguments)
            except Exception:
                arrays = []  # The ordinary call will raise it, if the caller does ask.
            for row, array in enumerate(arrays):
                if array is not None and array.dtype == layout.dtype and array.shape == layout.shape:
                    answers[row], fits[row] = array, True
        if earlier is not None:
            earlier(order, start, end)

    session.observer = fill
