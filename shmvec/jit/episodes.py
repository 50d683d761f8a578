"""The bookkeeping of a compiled step. It is the same for every env, and so is compiled only once.

Indices are made unsigned, or each would be tested for being negative.
"""

import numpy as np

from shmvec.jit.cached import cached_kernel
from shmvec.layout.tree import Array

#: An env's phase. Only one that is under way takes its action.
UNDER_WAY, DUE, RESTARTED, NEVER_RESET = range(4)


@cached_kernel
def find_runs(rows: Array, phases: Array, runs: Array, due: Array) -> tuple[int, int]:
    """Sort ascending `rows` into `runs` of those under way, and those `due`. Returns the count of each."""
    run_count = due_count = at = 0
    while at < len(rows):
        start = stop = rows[at]
        while at < len(rows) and rows[np.uint64(at)] == stop and phases[np.uint64(stop)] == UNDER_WAY:
            at, stop = at + 1, stop + 1
        if stop > start:
            runs[run_count, 0], runs[run_count, 1] = start, stop
            run_count += 1
        else:
            due[due_count] = start
            due_count += phases[start] == DUE
            at += 1
    return run_count, due_count


@cached_kernel
def settle(
    runs: Array,
    phases: Array,
    elapsed: Array,
    limit: int,
    after_end: int,
    rewards: Array,
    terminated: Array,
    truncated: Array,
) -> None:
    """Complete a step: apply the time limit, and answer for the envs that took no action.

    An env whose episode is over gets the phase `after_end`. Nothing branches, so this vectorises.
    """
    for run in range(len(runs)):
        for row in range(runs[run, 0], runs[run, 1]):
            phase = phases[row]
            acted = phase == UNDER_WAY
            elapsed[row] = steps = (elapsed[row] + 1) * acted
            truncated[row] = cut = (steps >= limit) | (phase == RESTARTED)
            terminated[row] = ended = terminated[row] & acted
            phases[row] = after_end if cut | ended else UNDER_WAY
            reward = rewards[row]
            rewards[row] = reward if acted else 0.0


@cached_kernel
def any_outside(values: Array, lows: Array, highs: Array) -> bool:
    found = 0
    for at in range(len(values)):
        found |= (values[at] < lows[at]) | (values[at] > highs[at])
    return found != 0
