"""Judges what an env returns, and words the findings of `shmvec check`."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from shmvec.buffers.schema import Form, Schema, dissect
from shmvec.buffers.step_buffers import info_capacity
from shmvec.buffers.tree import Array, Leaf, Tree, shape_of
from shmvec.envs.block import as_reward
from shmvec.envs.multi_agent import OBSERVED
from shmvec.errors import MismatchError
from shmvec.pickling.codec import WorkerCodec

ERROR, WARNING = "error", "warning"

_INFO_BYTES = info_capacity(1)  # The most room that any pool gives one env's info.
_MANY_FORMS = 32
_MOST_OF_A_KIND = 8


@dataclass(frozen=True)
class Finding:
    """An error gives wrong results or stops a pool. A warning costs speed, or bites only sometimes."""

    check: str
    severity: str
    problem: str
    fix: str


class Inspector:
    """Looks at each result of one env. A defect is reported once, where it first shows."""

    def __init__(
        self, observation_space: Any, action_space: Any, reward_space: Any = None, agents: Sequence[Any] = ()
    ) -> None:
        """`agents` are those of a `JointEnv`."""
        self._reward_space, self._agents = reward_space, agents
        self._found: dict[tuple[str, str, str], Finding] = {}
        self._forms: set[Form] = set()
        self._leaves = [
            (leaf, functools.reduce(operator.getitem, leaf.path, observation_space))
            for leaf in Tree(shape_of(observation_space), "observation").leaves
        ]
        for leaf in (*(leaf for leaf, _ in self._leaves), *Tree(shape_of(action_space), "action").leaves):
            if leaf.dtype is None:
                problem = f"{leaf.name} has no fixed size, so it is pickled at every step"
                self._note(
                    "fast path", WARNING, leaf.name, problem, "Encode it as a padded Box or a Discrete."
                )

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def reset(self, obs: Any, info: Any, when: str) -> None:
        self._observation(obs, when)
        self._info(info, when, every_step=False)

    def step(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any, when: str) -> None:
        self._observation(obs, when)
        self._info(info, when, every_step=True)
        self._reward(reward, when)
        for name, flag in ("terminated", terminated), ("truncated", truncated):
            if np.size(flag) != 1 or flag not in (False, True):
                self._note("results", ERROR, name, f"{name} is {flag!r} {when}", "Return one bool.")

    def _note(self, check: str, severity: str, subject: str, problem: str, fix: str) -> None:
        kind = check, severity
        if sum(key[:2] == kind for key in self._found) < _MOST_OF_A_KIND:
            self._found.setdefault((*kind, subject), Finding(*kind, problem, fix))

    def _reward(self, reward: Any, when: str) -> None:
        try:
            is_vector = self._reward_space is not None and np.shape(reward) == self._reward_space.shape
            if not np.isfinite(np.asarray(reward, float) if is_vector else as_reward(reward)).all():
                raise MismatchError(f"the reward is {reward}")
        except (ValueError, TypeError) as error:
            fix = "Return one finite number, or finite numbers in the shape of the env's reward_space."
            self._note("results", ERROR, "reward", f"{error} {when}", fix)

    def _observation(self, obs: Any, when: str) -> None:
        # An agent that the env did not observe has zeros, which are not the env's.
        absent = [("agents", a) for i, a in enumerate(self._agents) if not obs["flags"][OBSERVED, i]]
        for leaf, space in self._leaves:
            if leaf.path[:2] in absent:
                continue
            try:
                value = leaf.pick(obs)
                array = value if leaf.dtype is None else leaf.conform(value)
            except MismatchError as error:
                fix = "Make the observation and observation_space agree; a pool refuses this one."
                self._note("observations", ERROR, leaf.name, f"{error} ({when})", fix)
                continue
            if stray := _outside(leaf, space, array):
                fix = "Correct or clip the value, or widen observation_space; a pool passes it on as it is."
                self._note("observations", ERROR, leaf.name, f"{stray} {when}", fix)
            if leaf.shape and not (isinstance(value, np.ndarray) and value.dtype == leaf.dtype):
                kind = value.dtype if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
                problem = f"{leaf.name} is {kind}, so it is converted to {leaf.dtype} at every step"
                self._note("fast path", WARNING, leaf.name, problem, f"Return an array of {leaf.dtype}.")

    def _info(self, info: Any, when: str, every_step: bool) -> None:
        if info is not None and not isinstance(info, Mapping):
            problem = f"the info is a {type(info).__name__} {when}"
            return self._note("results", ERROR, "info", problem, "Return a dict, even an empty one.")
        info = dict(info or {})
        for name, value in _pickled_parts(info, "info"):
            try:
                WorkerCodec().dumps(value)
            except Exception as error:
                problem = f"{name} cannot be pickled {when} ({error}), so it cannot leave a worker"
                self._note("results", ERROR, name, problem, "Leave it out of the info.")
                continue
            if every_step:
                size = f" of {value.nbytes:,} bytes of {value.dtype}" if isinstance(value, np.ndarray) else ""
                problem = f"{name} is of type {type(value).__name__}{size}, and is pickled, first {when}"
                fix = "Use numbers or small numeric arrays, or fetch it with call() when it is needed."
                self._note("fast path", WARNING, name, problem, fix)
        if every_step and (form := dissect(info, [], [], _INFO_BYTES)) not in self._forms:
            self._forms.add(form)
            if (total := Schema(form).struct.size) > _INFO_BYTES:
                problem = f"the info holds {total:,} bytes {when}; over {_INFO_BYTES:,} it is pickled whole"
                self._note("fast path", WARNING, "size", problem, "Move large arrays into the observation.")
            if len(self._forms) > _MANY_FORMS:
                problem = f"the info's keys, types or shapes came in over {_MANY_FORMS} combinations"
                self._note(
                    "fast path", WARNING, "forms", problem, "Return the same keys and shapes each step."
                )


def _outside(leaf: Leaf, space: Any, value: Array) -> str | None:
    if isinstance(space, spaces.Box):
        inside = (value >= space.low) & (value <= space.high)
        if inside.all():
            return None
        at = tuple(np.argwhere(~inside)[0].tolist())
        name = f"{leaf.name}{list(at) if at else ''}"
        return f"{name} is {value[at]:g}, outside [{space.low[at]:g}, {space.high[at]:g}],"
    with contextlib.suppress(NotImplementedError):  # A custom space need not say what it contains.
        if not space.contains(value):
            return f"{leaf.name} is {str(value)[:60]}, outside {space},"
    return None


def _pickled_parts(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The parts of an info that a worker cannot put in shared memory, by the worker's own rules."""
    pickled: list[Any] = []
    if dissect(value, [], pickled, _INFO_BYTES)[0] == "dict" and pickled:
        for key, part in value.items():
            yield from _pickled_parts(part, f"{name}[{key!r}]")
    elif pickled:
        yield name, pickled[0]
