"""Warns of recurrent state that a policy keeps among its weights, where each sync would overwrite it."""

import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from shmvec.buffers.actions import as_array
from shmvec.policy.weights import find_weights, manages_own_weights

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
        before, answer = _checksums(policy), call()
        if changed := [name for name, checksum in _checksums(policy).items() if before.get(name) != checksum]:
            self._warned.add(policy_id)
            warnings.warn(
                f"policy {policy_id!r} changes {changed[0]!r} as it acts, and each sync_weights overwrites "
                "that as a weight. If it is recurrent state, give the policy get_weights and set_weights "
                "that leave it out, or make it a plain attribute of a torch module",
                RuntimeWarning,
                stacklevel=1,
            )
        return answer


def _checksums(policy: Any) -> dict[str, int]:
    return {name: zlib.crc32(as_array(weight).tobytes()) for name, weight in find_weights(policy).items()}
