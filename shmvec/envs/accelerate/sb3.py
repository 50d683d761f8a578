"""Stable-Baselines3's Atari wrappers.

`Monitor` and the others cost about a microsecond each. `screens.py` knows them, so that they do not stand in
the way of a frame skip.
"""

from typing import Any

from shmvec.envs.accelerate.images import max_and_skip
from shmvec.envs.accelerate.known import Known, accelerates, find
from shmvec.envs.accelerate.methods import Methods
from shmvec.envs.accelerate.resize import Resizer
from shmvec.envs.accelerate.screens import without_screens

_ATARI = "stable_baselines3.common.atari_wrappers"

MAX_AND_SKIP = Known(f"{_ATARI}:MaxAndSkipEnv", ["step"], ["487736ba3a83"])
# The second is SB3 2.3's, which differs only in its annotations.
NOOP_RESET = Known(f"{_ATARI}:NoopResetEnv", ["reset"], ["7ffc00e0e4e8", "dcf79c126af9"])
WARP_FRAME = Known(f"{_ATARI}:WarpFrame", ["observation"], ["5371df70ed39"])

accelerates(MAX_AND_SKIP)(max_and_skip)


@accelerates(NOOP_RESET)
def _noop_reset(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    unseen = without_screens(layer, beneath)

    def reset(self: Any, **kwargs: Any) -> Any:
        if self.override_num_noops is not None:
            return type(self).reset(self, **kwargs)
        self.env.reset(**kwargs)
        for left in range(self.unwrapped.np_random.integers(1, self.noop_max + 1), 0, -1):
            step, action = self.env.step, self.noop_action
            obs, _, terminated, truncated, info = unseen(step, action) if left > 1 else step(action)
            if terminated or truncated:
                obs, info = self.env.reset(**kwargs)
        return obs, info

    return {"reset": reset}


@accelerates(WARP_FRAME)
def _warp_frame(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    cv2, resize = find(f"{_ATARI}:cv2"), Resizer()
    if cv2 is None:
        return None

    def observation(self: Any, frame: Any) -> Any:
        return resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (self.width, self.height))[:, :, None]

    return {"observation": observation}
