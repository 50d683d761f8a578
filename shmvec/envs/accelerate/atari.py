"""Gymnasium's `AtariPreprocessing`."""

from typing import Any

import numpy as np

from shmvec.envs.accelerate.known import Known, accelerates
from shmvec.envs.accelerate.methods import Methods
from shmvec.envs.accelerate.resize import Resizer
from shmvec.envs.accelerate.screens import without_screens

_PATH = "gymnasium.wrappers.atari_preprocessing:AtariPreprocessing"
PREPROCESSING = Known(_PATH, ["step", "_get_obs"], ["ec78c10db8ae"])
#: Its `screen_size` is one number, where later versions have a width and a height.
OLD_PREPROCESSING = Known(_PATH, ["step", "_get_obs"], ["fab632b4dba5"])


@accelerates(PREPROCESSING, OLD_PREPROCESSING)
def _preprocessing(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    unseen, resize, is_square = without_screens(layer, beneath), Resizer(), OLD_PREPROCESSING.matches(layer)

    def step(self: Any, action: Any) -> Any:
        # It reads the screens that it wants from the emulator, and none of its env's observations.
        return unseen(type(self).step, self, action)

    def _get_obs(self: Any) -> Any:
        screen, size = self.obs_buffer[0], self.screen_size
        if type(screen) is not np.ndarray or screen.dtype != np.uint8:
            return type(self)._get_obs(self)
        if self.frame_skip > 1:
            np.maximum(screen, self.obs_buffer[1], out=screen)
        obs = resize(screen, (size, size) if is_square else size)
        if self.scale_obs:
            obs = obs.astype(np.float32) / 255.0
        return obs[..., None] if self.grayscale_obs and self.grayscale_newaxis else obs

    return {"step": step, "_get_obs": _get_obs}
