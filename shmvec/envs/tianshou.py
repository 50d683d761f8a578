"""The worker's side of `TianshouVecEnv`. It imports no Tianshou, which would load torch in each worker.

Tianshou passes on whatever an env returns, whatever its spaces say. So only arrays that are just as their
space says take the ring. Any other observation, and any reward but a float, goes with the info, which keeps
types and shapes.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from shmvec.envs import access
from shmvec.envs.adapters import Adapter, Step, bad_step, lookup
from shmvec.errors import MismatchError

#: The keys of an info that carry them.
OBS, REWARD = "shmvec/obs", "shmvec/reward"
#: As a reset's options: do what Tianshou's `seed` does instead. The info has its result under this key.
SEED = "shmvec/seed"
#: A dict with this key stands where an array was taken out of an observation.
_IN_RING = "shmvec/in ring"

_ARRAY_SPACES = spaces.Box, spaces.MultiBinary, spaces.MultiDiscrete


class TianshouEnv(Adapter):
    """Its observation space is the arrays of the env's. Its options are the keywords of the env's `reset`."""

    def __init__(self, env: Any) -> None:
        if lacks := [name for name in ("reset", "step") if not callable(lookup(env, name))]:
            raise MismatchError(f"the factory returned a {type(env).__name__}, which lacks {lacks[0]}")
        observed, acted = lookup(env, "observation_space"), lookup(env, "action_space")
        if callable(observed):
            raise MismatchError(
                f"the factory returned a {type(env).__name__}, which has a space for each agent; "
                "wrap it in tianshou.env.PettingZooEnv"
            )
        observed = _arrays_of(observed)
        acted = acted if isinstance(acted, (*_ARRAY_SPACES, spaces.Discrete)) else spaces.Space()
        super().__init__(env, observed, acted, _blank=_blank(observed))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if options == SEED:
            return self._blank, {SEED: self._seed(seed)}
        result = self.env.reset(**options or ({} if seed is None else {"seed": seed}))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise MismatchError(
                f"reset must return (observation, info), but returned a {type(result).__name__}"
            )
        return self._split(*result)

    def step(self, action: Any) -> Step:
        result, blank = self.env.step(action), self._blank
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise bad_step(result) from None
        if type(reward) is float and type(info) is dict and _is_like(obs, blank):
            return result  # type: ignore[no-any-return]
        obs, info = self._split(obs, info)
        if not isinstance(reward, float):
            info = {**info, REWARD: np.array(reward) if isinstance(reward, list) else reward}
            reward = 0.0
        return obs, reward, terminated, truncated, info

    def leave_ring(self) -> None:
        """Send all of each observation with the info."""
        vars(self)["_blank"] = {}

    def _split(self, obs: Any, info: Any) -> tuple[Any, Any]:
        if type(info) is not dict and not isinstance(info, Mapping):
            raise MismatchError(f"the info must be a dict, but is a {type(info).__name__}")
        if _is_like(obs, self._blank):
            return obs, info
        arrays, rest = _take_arrays(obs, self._blank)
        return arrays, {**info, OBS: rest}

    def _seed(self, seed: int | None) -> Any:
        if (space := lookup(self.env, "action_space")) is not None:
            space.seed(seed)
        if callable(method := lookup(self.env, "seed")):
            return method(seed)
        self.env.reset(seed=seed)
        return None


def build(factory: Callable[[], Any]) -> TianshouEnv:
    return TianshouEnv(factory())


def get_or_none(adapter: TianshouEnv, name: str) -> Any:
    try:
        return access.get(adapter.env, name)
    except AttributeError:
        return None


def set_on_unwrapped(adapter: TianshouEnv, name: str, value: Any) -> None:
    setattr(adapter.unwrapped, name, value)


def render(adapter: TianshouEnv, keywords: Mapping[str, Any]) -> Any:
    return adapter.env.render(**keywords) if hasattr(adapter.env, "render") else None


def reward_shape(adapter: TianshouEnv) -> tuple[int, ...]:
    """As far as it is known before a step. Tianshou's `PettingZooEnv` has a reward for each agent."""
    if hasattr(adapter.env, "agent_idx"):
        return (len(adapter.env.agent_idx),)
    return getattr(get_or_none(adapter, "reward_space"), "shape", ())


def put_arrays(rest: Any, arrays: Any, row: int) -> Any:
    """The observation of which `rest` came with an info, and the arrays are in a row of a batch."""
    if isinstance(rest, dict):
        if _IN_RING in rest:
            return arrays[row]
        for key in rest.keys() & arrays.keys() if type(arrays) is dict else ():
            rest[key] = put_arrays(rest[key], arrays[key], row)
    return rest


def _take_arrays(obs: Any, blank: Any) -> tuple[Any, Any]:
    """A value like `blank` that has those arrays of `obs` that fit, and the rest of `obs`."""
    if _is_like(obs, blank):
        return obs, {_IN_RING: None}
    if not (type(blank) is dict and isinstance(obs, dict)):
        return blank, obs
    arrays, rest = blank.copy(), copy.copy(obs)
    for key in blank.keys() & obs.keys():
        arrays[key], rest[key] = _take_arrays(obs[key], blank[key])
    return arrays, rest


def _is_like(obs: Any, blank: Any) -> bool:
    return (
        type(obs) is type(blank) is np.ndarray and obs.shape == blank.shape != () and obs.dtype == blank.dtype
    )


def _arrays_of(space: Any) -> spaces.Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _arrays_of(part) for key, part in space.spaces.items()})
    return space if isinstance(space, _ARRAY_SPACES) else spaces.Dict()


def _blank(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.spaces.items()}
    return np.zeros(space.shape, space.dtype)
