"""The state for the copy of an env that is in a factory, or in the result of a call."""

import functools
from typing import Any

from shmvec.envs.snapshots import stack
from shmvec.envs.snapshots.reader import Graph
from shmvec.pickling.live_envs import Captured


def capture(env: Any) -> Captured:
    layers = stack.stack_of(env)
    try:
        return Captured(layers, functools.partial(_restore, stack.capture(layers)))
    except Exception as refusal:  # Also what a `state_dict` raises, as it may before the first reset.
        return Captured(layers, None, str(refusal))


def _restore(graph: Graph, copy: Any) -> None:
    """Unlike `loader`, this does not compare the envs: the copy lacks its `spec` until it has the state."""
    stack.restorer(stack.stack_of(copy), graph)()
