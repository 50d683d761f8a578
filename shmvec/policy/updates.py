"""Keeps a lasting copy of a policy current: what a sync reads from the policy, and writes into the copy."""

from typing import Any

import numpy as np

from shmvec.policy.scalar_state import ScalarState, read_scalars, write_scalars
from shmvec.policy.staleness import ChangeWarner, refresh_traces, unsynced_values, warn_stale
from shmvec.policy.weights import manages_own_weights

_REMEDY = "keep it in an array or in an attribute of your own, or give the policy get_weights and set_weights"


class ScalarTracker:
    """Tells which plain values of the local policy its copies are to take."""

    def __init__(self, policy: Any) -> None:
        self._warner = ChangeWarner(_REMEDY)
        # Floats may be initial weights, drawn at random. The others may describe the machine that built the
        # policy, so they travel only once they have been changed.
        self._untouched = {
            path: value
            for path, value in read_scalars(policy).items()
            if not isinstance(value, float | np.floating)
        }

    def read(self, policy: Any) -> ScalarState:
        """Warns of other values that have changed since the first call."""
        now = read_scalars(policy)
        if not manages_own_weights(policy):
            self._warner.check(unsynced_values(policy, now))
        self._untouched = {
            path: value for path, value in self._untouched.items() if (path, value) in now.items()
        }
        return {path: value for path, value in now.items() if path not in self._untouched}


def apply_scalars(policy: Any, scalars: ScalarState) -> None:
    """Write into a copy. Warns of values for which it has no place."""
    if lacking := write_scalars(policy, scalars):
        names = [f"{path[-1][-1] if type(path[-1]) is tuple else path[-1]}" for path in lacking]
        warn_stale(names, "is not synced, as a worker's copy lacks it", "set it when the policy is built")
    if scalars:
        refresh_traces(policy)
