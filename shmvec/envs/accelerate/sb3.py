"""Stable-Baselines3's Atari wrappers.

`Monitor` and the others cost about a microsecond each. `screens.py` knows them, so that they do not stand in
the way of a frame skip.
"""

from typing import Any

from shmvec.envs.accelerate.images import max_and_skip
from shmvec.envs.accelerate.known import Known, accelerates, find
from shmvec.envs.accelerate.methods import Methods
from shmvec.envs.accelerate.resize import Resizer

_ATARI = "stable_baselines3.common.atari_wrappers"

MAX_AND_SKIP = Known(f"{_ATARI}:MaxAndSkipEnv", ["step"], ["487736ba3a83"])
WARP_FRAME = Known(f"{_ATARI}:WarpFrame", ["observation"], ["5371df70ed39"])

accelerates(MAX_AND_SKIP)(max_and_skip)


@accelerates(WARP_FRAME)
def _warp_frame(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    cv2, resize = find(f"{_ATARI}:cv2"), Resizer()
    if cv2 is None:
        return None

    def observation(self: Any, frame: Any) -> Any:
        return resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (self.width, self.height))[:, :, None]

    return {"observation": observation}
