"""The loops over a compiled env's rows. `kernels.py` compiles a copy of each for every env.

Rows come as runs: pairs of a first row and the one after the last. Within a run every address is a
constant stride from the one before, which is what lets LLVM step several envs in one instruction.
The pairs are unsigned, or each index would be tested for being negative. `running[0]` is the row in
progress, which tells who raised, hung or crashed.
"""

from typing import Any

from numba import types
from numba.extending import overload

from shmvec.buffers.tree import Array

#: In each copy of a loop, this is the user's function.
function: Any = None


def is_outcome(kind: Any) -> bool:
    """Whether this numba type is a reward and a flag, in that order."""
    parts = getattr(kind, "types", ()) if isinstance(kind, types.BaseTuple) else ()
    expected = types.Float | types.Integer, types.Boolean
    return len(parts) == 2 and all(map(isinstance, parts, expected))


def outcome(value: Any) -> Any:
    """`value`. It compiles only for a reward and a flag, where a plain store would cast anything."""
    return value


def nothing(value: Any) -> None:
    """Compiles only for None."""


@overload(outcome, jit_options={"forceinline": True})
def _outcome(value: Any) -> Any:
    return outcome if is_outcome(value) else None


@overload(nothing, jit_options={"forceinline": True})
def _nothing(value: Any) -> Any:
    return nothing if value == types.none else None


def reset(rows: Array, running: Array, states: Array, params: Array, streams: Array) -> None:
    """Resets are few and scattered, so these rows come one by one."""
    for row in rows:
        running[0] = row
        nothing(function(states[row], params[row], streams[row]))


def step(
    runs: Array,
    running: Array,
    states: Array,
    params: Array,
    actions: Array,
    streams: Array,
    rewards: Array,
    terminated: Array,
) -> None:
    for run in range(len(runs)):
        for row in range(runs[run, 0], runs[run, 1]):
            running[0] = row
            result = function(states[row], params[row], actions[row].value, streams[row])
            rewards[row], terminated[row] = outcome(result)


def observe(runs: Array, running: Array, states: Array, params: Array, obs: Array) -> None:
    for run in range(len(runs)):
        for row in range(runs[run, 0], runs[run, 1]):
            running[0] = row
            nothing(function(states[row], params[row], obs[row].value))
