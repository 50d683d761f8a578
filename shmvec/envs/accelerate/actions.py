"""Gymnasium's action wrappers."""

from typing import Any

from numpy import ndarray

from shmvec.envs.accelerate.known import Known, accelerates
from shmvec.envs.accelerate.methods import Methods
from shmvec.envs.accelerate.ufuncs import clip

OLD_CLIP = Known("gymnasium.wrappers.clip_action:ClipAction", ["action"], ["ab2b3bc33ad6"])
CLIP = Known("gymnasium.wrappers.transform_action:ClipAction", ["__init__", "action"], ["6d7558829399"])


@accelerates(CLIP)
def _clip_action(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    stock = layer.func
    if getattr(stock, "__code__", None) not in type(layer).__init__.__code__.co_consts[1:]:
        return None
    inner = stock.__closure__[0].cell_contents

    def action(self: Any, action: Any) -> Any:
        if self.func is stock and type(action) is ndarray:
            space = inner.action_space
            return clip(action, space.low, space.high)
        return self.func(action)

    return {"action": action}


@accelerates(OLD_CLIP)
def _old_clip_action(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    def action(self: Any, action: Any) -> Any:
        if type(action) is ndarray:
            space = self.action_space
            return clip(action, space.low, space.high)
        return type(self).action(self, action)

    return {"action": action}
