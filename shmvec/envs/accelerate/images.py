"""Gymnasium's wrappers that resize, grey, stack and skip frames."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy import ndarray

from shmvec.envs.accelerate.known import Known, accelerates, closure_of, find
from shmvec.envs.accelerate.methods import Methods
from shmvec.envs.accelerate.resize import Resizer
from shmvec.envs.accelerate.screens import LazyScreen, without_screens

_TRANSFORM = "gymnasium.wrappers.transform_observation"
_STATEFUL = "gymnasium.wrappers.stateful_observation"

RESIZE = Known(f"{_TRANSFORM}:ResizeObservation", ["__init__", "observation"], ["2a03db2baf64"])
OLD_RESIZE = Known(
    "gymnasium.wrappers.resize_observation:ResizeObservation", ["observation"], ["1502dc77de02"]
)
GRAYSCALE = Known(f"{_TRANSFORM}:GrayscaleObservation", ["__init__", "observation"], ["8411387f0867"])
FRAME_STACK = Known(
    f"{_STATEFUL}:FrameStackObservation",
    ["step", "gymnasium.vector.utils.space_utils:_concatenate_base"],
    ["35f4bec2401c"],
)
MAX_AND_SKIP = Known(f"{_STATEFUL}:MaxAndSkipObservation", ["step"], ["56ab29a9b946"])


@accelerates(RESIZE)
def _resize(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    stock, resize = layer.func, Resizer()
    if (closure := closure_of(stock, type(layer).__init__)) is None:
        return None
    # In a deep copy, the function still reads the wrapper that was copied.
    owner, space = closure["self"], closure["new_observation_space"]

    def observation(self: Any, observation: Any) -> Any:
        if self.func is not stock:
            return self.func(observation)
        return resize(observation, owner.cv2_shape).reshape(space.shape)

    return {"observation": observation}


@accelerates(OLD_RESIZE)
def _old_resize(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    if find("cv2:resize") is None:
        return None
    resize = Resizer()

    def observation(self: Any, observation: Any) -> Any:
        return resize(observation, self.shape[::-1]).reshape(self.observation_space.shape)

    return {"observation": observation}


@accelerates(GRAYSCALE)
def _grayscale(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    stock = layer.func
    if closure_of(stock, type(layer).__init__) is None:
        return None
    keep_dim = "expand_dims" in stock.__code__.co_names  # Setting `keep_dim` later has no effect.

    def observation(self: Any, observation: Any) -> Any:
        if not (
            self.func is stock
            and type(observation) is ndarray
            and observation.dtype == np.uint8
            and observation.shape[2:] == (3,)
        ):
            return self.func(observation)
        # A plane at a time: over the last axis, numpy starts a loop for each pixel.
        gray = observation[..., 0] * 0.2125
        gray += observation[..., 1] * 0.7154
        gray += observation[..., 2] * 0.0721
        gray = gray.astype(np.uint8)
        return gray[..., None] if keep_dim else gray

    return {"observation": observation}


@accelerates(FRAME_STACK)
def _frame_stack(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    concatenate: Any = find(f"{_STATEFUL}:concatenate")
    stock = find("gymnasium.vector.utils.space_utils:_concatenate_base")
    if type(layer.env.observation_space) is not Box or not hasattr(concatenate, "dispatch"):
        return None
    if concatenate.dispatch(Box) is not stock:
        return None

    def step(self: Any, action: Any) -> Any:
        if type(self.env.observation_space) is not Box or type(self.stacked_obs) is not ndarray:
            return type(self).step(self, action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        frames, stacked = self.obs_queue, self.stacked_obs
        frames.append(obs)
        if _fit(frames, stacked):
            for index, frame in enumerate(frames):
                stacked[index] = frame
        else:
            np.stack(list(frames), out=stacked)
        return stacked.copy("K"), reward, terminated, truncated, info

    return {"step": step}


def _fit(frames: Any, stacked: Any) -> bool:
    """Whether they are its rows as they are, with nothing to cast or to broadcast."""
    shape, dtype = stacked.shape[1:], stacked.dtype
    for frame in frames:
        if type(frame) is not ndarray or frame.shape != shape or frame.dtype != dtype:
            return False
    return len(frames) == len(stacked)


@accelerates(MAX_AND_SKIP)
def max_and_skip(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    """For Gymnasium's wrapper and SB3's, which have the same state."""
    unseen = without_screens(layer, beneath)

    def step(self: Any, action: Any) -> Any:
        skip = self._skip
        if not isinstance(skip, int | np.integer) or skip < 1 or type(self._obs_buffer) is not ndarray:
            return type(self).step(self, action)
        return unseen(_skip_frames, self, action, int(skip))

    return {"step": step}


def _skip_frames(layer: Any, action: Any, skip: int) -> Any:
    total, last = 0.0, layer._obs_buffer
    # The last two frames go to rows 0 and 1. If the episode ends first, the rows keep older frames.
    for row in range(2 - skip, 2):
        obs, reward, terminated, truncated, info = layer.env.step(action)
        if row >= 0 and type(obs) is LazyScreen:
            obs.write(last, row)
        elif row >= 0:
            last[row] = obs
        total += float(reward)
        if terminated or truncated:
            break
    # With floats, the two might differ in which zero they keep.
    is_pair = last.dtype == np.uint8 and len(last) == 2
    brightest = np.maximum(last[0], last[1]) if is_pair else last.max(axis=0)
    return brightest, total, terminated, truncated, info
