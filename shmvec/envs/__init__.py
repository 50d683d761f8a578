"""Adapters for each env API, and the blocks that step envs into given arrays."""

from typing import Any

from shmvec.envs.access import layers
from shmvec.pickling import live_envs


def _capture_if_lossy(env: Any) -> live_envs.Captured | None:
    if not any(live_envs.has_lossy_pickle(type(layer)) for layer in layers(env)):
        return None
    from shmvec.envs.snapshots import copies  # Few processes ever need it.

    return copies.capture(env)


live_envs.CAPTURES.append(_capture_if_lossy)
