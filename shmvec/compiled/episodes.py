"""The bookkeeping of a compiled step. It is the same for every env, and so is compiled only once.

Rows come as runs, as in `loops.py`. Episodes end at random, so no loop over all rows branches on that.
"""

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.compiled.cached import cached_kernel

#: An env's phase. Only one that is under way takes its action.
UNDER_WAY, DUE, RESTARTED, NEVER_RESET = range(4)
#: Steps are counted in an int32, and only up to here. A limit above it is never reached.
MOST_STEPS = 2**31 - 2


@cached_kernel
def group(rows: Array, runs: Array) -> int:
    """Write ascending `rows` as `runs`. Returns their count."""
    count, stop = 0, -1
    for row in rows:
        if row != stop:
            runs[count, 0] = row
            count += 1
        runs[count - 1, 1] = stop = row + 1
    return count


@cached_kernel
def set_aside(
    runs: Array, phases: Array, elapsed: Array, rewards: Array, terminated: Array, acting: Array, due: Array
) -> tuple[int, int]:
    """Write the results of the envs that take no action in this step.

    Writes the runs of the others to `acting`, and the rows to be reset to `due`. Returns the count of each.
    """
    acting_count = due_count = 0
    for run in range(len(runs)):
        start, stop = runs[run, 0], runs[run, 1]
        first = last = due_count
        for row in range(start, stop):
            due[np.uint64(last)] = row  # Kept only if `last` moves on.
            last += phases[row] != UNDER_WAY
        for idle in due[first:last]:
            rewards[idle], terminated[idle], elapsed[idle] = 0.0, False, -1
            acting[acting_count, 0], acting[acting_count, 1] = start, idle
            acting_count, start = acting_count + 1, np.uint64(idle + 1)
            due[due_count] = idle
            due_count += phases[idle] == DUE
        acting[acting_count, 0], acting[acting_count, 1] = start, stop
        acting_count += 1
    return acting_count, due_count


@cached_kernel
def settle(
    runs: Array,
    phases: Array,
    elapsed: Array,
    limit: int,
    after_end: int,
    terminated: Array,
    truncated: Array,
) -> None:
    """Count the step and apply the time limit. An env whose episode is over gets the phase `after_end`."""
    for run in range(len(runs)):
        for row in range(runs[run, 0], runs[run, 1]):
            elapsed[row] = steps = min(np.int32(elapsed[row] + 1), np.int32(MOST_STEPS))
            truncated[row] = cut = (steps >= np.int32(limit)) | (phases[row] == RESTARTED)
            phases[row] = after_end if cut | terminated[row] else UNDER_WAY


@cached_kernel
def any_outside(values: Array, lows: Array, highs: Array) -> bool:
    """`values` is flat: for one env after another, an entry for each of the bounds."""
    width, signs = np.uint64(len(lows)), 0
    for column in range(width):
        low, high = lows[column], highs[column]
        for row in range(np.uint64(len(values)) // width):
            value = values[row * width + column]
            signs |= (value - low) | (high - value)
    return signs < 0
