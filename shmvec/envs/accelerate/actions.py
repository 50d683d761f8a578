"""Gymnasium's wrappers that clip and rescale actions."""

from typing import Any

from numpy import ndarray

from shmvec.envs.accelerate.known import Known, accelerates, closure_of
from shmvec.envs.accelerate.methods import Methods
from shmvec.envs.accelerate.ufuncs import clip

CLIP = Known("gymnasium.wrappers.transform_action:ClipAction", ["__init__", "action"], ["6d7558829399"])
OLD_CLIP = Known("gymnasium.wrappers.clip_action:ClipAction", ["action"], ["ab2b3bc33ad6"])
OLD_RESCALE = Known("gymnasium.wrappers.rescale_action:RescaleAction", ["action"], ["f938ec9e232b"])


@accelerates(CLIP)
def _clip_action(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    stock = layer.func
    if (captured := closure_of(stock, type(layer).__init__)) is None:
        return None
    inner = captured["env"]

    def action(self: Any, action: Any) -> Any:
        if self.func is stock and type(action) is ndarray:
            space = inner.action_space
            if type(low := space.low) is type(high := space.high) is ndarray:
                return clip(action, low, high)
        return self.func(action)

    return {"action": action}


@accelerates(OLD_CLIP)
def _old_clip_action(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    def action(self: Any, action: Any) -> Any:
        space = self.action_space
        if type(action) is type(low := space.low) is type(high := space.high) is ndarray:
            return clip(action, low, high)
        return type(self).action(self, action)

    return {"action": action}


@accelerates(OLD_RESCALE)
def _old_rescale_action(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    def action(self: Any, action: Any) -> Any:
        space, least, most = self.env.action_space, self.min_action, self.max_action
        low, high = space.low, space.high
        if (
            type(action) is type(least) is type(most) is type(low) is type(high) is ndarray
            and action.dtype.kind == "f"
            and action.shape == least.shape == most.shape
            and 0 not in ((action >= least) & (action <= most)).tobytes()
        ):
            share = (action - least) / (most - least)
            return clip(low + (high - low) * share, low, high)
        return type(self).action(self, action)

    return {"action": action}
