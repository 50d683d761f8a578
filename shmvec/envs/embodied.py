"""Envs in the shape of embodied's: a flat dict in, a flat dict out, and the action `reset` for a reset."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from shmvec.buffers.tree import Leaf, Tree, shape_of
from shmvec.envs.adapters import Adapter, Step, adapt, is_embodied, lookup
from shmvec.envs.block import as_reward
from shmvec.envs.foreign import Opaque, array_space
from shmvec.errors import MismatchError

LOG = "log/"
#: The action key for what the env's `act_space` does not foresee: None, or an `Irregular`.
IRREGULAR = "shmvec/irregular"

_SCALARS = {"reward": np.float32, "is_first": np.bool_, "is_last": np.bool_, "is_terminal": np.bool_}


class Irregular(NamedTuple):
    """How one env's action departs from its `act_space`."""

    added: dict[str, Any]
    left_out: list[str]


def as_embodied(env: Any) -> Any:
    """An `EmbodiedEnv` for an env of any supported API. A server's embodied envs are wrapped already."""
    if isinstance(acted := lookup(env, "action_space"), spaces.Dict) and IRREGULAR in acted.spaces:
        return env
    return EmbodiedEnv(env if is_embodied(env) else GymnasiumAsEmbodied(adapt(env)))


def spaces_of(adapter: "EmbodiedEnv") -> list[dict[str, Any]]:
    """The env's own `obs_space` and `act_space`."""
    return [dict(adapter.env.obs_space), dict(adapter.env.act_space)]


def specs_of(adapter: "EmbodiedEnv") -> list[dict[str, "Spec"]]:
    """The env's `obs_space` and `act_space` as plain records, which a server can send."""

    def spec(x: Any) -> Spec:
        return Spec(np.dtype(x.dtype), tuple(x.shape), getattr(x, "low", None), getattr(x, "high", None))

    return [{key: spec(space) for key, space in each.items()} for each in spaces_of(adapter)]


class EmbodiedEnv(Adapter):
    """Adapts an embodied env for a block. Its episodes never end, since it does its own resets.

    The observation has the keys of `obs_space`, except scalar logs, which may be absent in some steps. All
    other keys are the info.
    """

    def __init__(self, env: Any) -> None:
        if missing := [name for name in ("obs_space", "act_space", "step") if lookup(env, name) is None]:
            raise MismatchError(
                f"the factory returned a {type(env).__name__}, which lacks {', '.join(missing)}"
            )
        observed, acted = dict(env.obs_space), dict(env.act_space)
        if missing := [key for key in _SCALARS if key not in observed]:
            raise MismatchError(f"obs_space lacks {', '.join(missing)}; it must have {', '.join(_SCALARS)}")
        fixed = [(key, array_space(x)) for key, x in observed.items() if x.shape or not key.startswith(LOG)]
        actions = {key: array_space(space) for key, space in acted.items() if key != "reset"}
        actions |= {"reset": spaces.Box(0, 1, (), np.bool_), IRREGULAR: Opaque()}  # type: ignore[arg-type]
        super().__init__(env, spaces.Dict(fixed), spaces.Dict([*actions.items()]), _fixed=set(dict(fixed)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """Called only after a restart. The seed is ignored, since embodied envs take none."""
        zeros = {key: np.zeros(space.shape, space.dtype)[()] for key, space in self.env.act_space.items()}
        obs, *_, info = self.step(zeros | {"reset": np.True_, IRREGULAR: None})
        return obs, info

    def step(self, action: dict[str, Any]) -> Step:
        if irregular := action.pop(IRREGULAR):
            action = {key: x for key, x in action.items() if key not in irregular.left_out} | irregular.added
        obs, fixed = self.env.step(action), self._fixed
        if type(obs) is not dict and not isinstance(obs, Mapping):
            raise MismatchError(
                f"step must return a dict of observations, but returned a {type(obs).__name__}"
            )
        info = {} if len(obs) == len(fixed) else {key: x for key, x in obs.items() if key not in fixed}
        return obs, 0.0, False, False, info


class GymnasiumAsEmbodied:
    """Nested keys are joined by slashes; a space with no keys is "observation" or "action"."""

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped, self.close = env, env.unwrapped, env.close
        observed = _flatten(env.observation_space, Tree(shape_of(env.observation_space), "observation"))
        self._actions = Tree(shape_of(env.action_space), "action")
        acted = _flatten(env.action_space, self._actions)
        keys = [*(part.key for part in observed + acted), *_SCALARS, "reset"]
        if twice := sorted({key for key in keys if keys.count(key) > 1}):
            raise MismatchError(f"a transition would have the keys {twice} twice; rename them in a wrapper")
        self.obs_space = {part.key: part.space for part in observed}
        self.obs_space |= {key: Spec(np.dtype(dtype)) for key, dtype in _SCALARS.items()}
        self.act_space = {part.key: part.space for part in acted} | {"reset": Spec(np.dtype(bool))}
        self._pickers = [(part.key, part.leaf.pick) for part in observed]
        self._action_keys = [part.key for part in acted]
        self._ended = True

    def step(self, action: dict[str, Any]) -> dict[str, Any]:
        first = bool(self._ended or action["reset"])
        if first:
            (obs, info), reward, terminated, truncated = self.env.reset(), 0.0, False, False
        else:
            parts = [action[key] for key in self._action_keys]
            obs, reward, terminated, truncated, info = self.env.step(self._actions.nest(parts))
        self._ended = bool(terminated or truncated)
        flat = {key: pick(obs) for key, pick in self._pickers}
        flat.update(
            reward=as_reward(reward), is_first=first, is_last=self._ended, is_terminal=bool(terminated)
        )
        if info:
            flat.update({key: x for key, x in info.items() if isinstance(key, str) and key.startswith(LOG)})
        return flat


class Spec(NamedTuple):
    """The arguments of an `elements.Space`, whose integers stay below `high`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    low: Any = None
    high: Any = None


class _Part(NamedTuple):
    key: str
    leaf: Leaf
    space: Spec


def _flatten(space: Any, tree: Tree) -> list[_Part]:
    parts = []
    for leaf in tree.leaves:
        path = leaf.path if isinstance(space, spaces.Dict) else (leaf.name.partition("[")[0], *leaf.path)
        single = functools.reduce(operator.getitem, leaf.path, space)
        parts.append(_Part("/".join(map(str, path)), leaf, _spec(single)))
    return parts


def _spec(space: Any) -> Spec:
    if isinstance(space, spaces.Discrete):
        return Spec(np.dtype(np.int32), (), int(space.start), int(space.start + space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return Spec(np.dtype(np.int32), space.shape, space.start, space.start + space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return Spec(np.dtype(np.int8), space.shape, 0, 2)
    if not isinstance(space, spaces.Box):
        return Spec(np.dtype(str))
    dtype = np.dtype(space.dtype)
    top = np.iinfo(dtype).max if dtype.kind in "iu" else -math.inf
    return Spec(dtype, space.shape, space.low, space.high + (space.high < top).astype(dtype))
