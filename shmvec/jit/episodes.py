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
    rows: Array,
    phases: Array,
    elapsed: Array,
    limit: int,
    after_end: int,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    ended: Array,
) -> int:
    """Complete the step of `rows`: apply the time limit, and answer for those that took no action.

    Rows whose episode is over get the phase `after_end`, and are listed in `ended`. Returns their count.
    """
    count = 0
    for signed in rows:
        row = np.uint64(signed)
        steps = elapsed[row] + 1
        cut = steps >= limit
        if phases[row] != UNDER_WAY:
            steps, cut = 0, phases[row] == RESTARTED
            rewards[row], terminated[row] = 0.0, False
        over = cut | terminated[row]
        elapsed[row], truncated[row], phases[row] = steps, cut, after_end * over
        ended[np.uint64(count)] = signed  # Kept only if `count` moves on, which saves a branch.
        count += over
    return count


@cached_kernel
def any_outside(values: Array, lows: Array, highs: Array) -> bool:
    found = 0
    for at in range(len(values)):
        found |= (values[at] < lows[at]) | (values[at] > highs[at])
    return found != 0
