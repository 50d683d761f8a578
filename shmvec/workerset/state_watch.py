"""Warns of recurrent state that a policy keeps among its weights, where each sync would overwrite it."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from shmvec.policy.weights import find_weights, manages_own_weights
from shmvec.rollouts.changes import Changes

T = TypeVar("T")


class StateWatch:
    """Compares a policy's weights before and after its calls 1, 2, 4, 8 and so on, which costs little."""

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._warned: set[Hashable] = set()

    def run(self, policy: Any, policy_id: Hashable, call: Callable[[], T]) -> T:
        self._calls[policy_id] += 1
        if self._calls[policy_id].bit_count() > 1 or policy_id in self._warned or manages_own_weights(policy):
            return call()
        changes, answer = Changes(policy, find=find_weights), call()
        if changed := changes.first():
            self._warned.add(policy_id)
            warnings.warn(
                f"policy {policy_id!r} changes {changed!r} as it acts, and each sync_weights overwrites "
                "that as a weight. If it is recurrent state, give the policy get_weights and set_weights "
                "that leave it out, or make it a plain attribute of a torch module",
                RuntimeWarning,
                stacklevel=1,
            )
        return answer
