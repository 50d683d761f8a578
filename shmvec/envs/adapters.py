"""Makes an env of any supported API look like a Gymnasium env. docs/envs.md has the rules."""

import inspect
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from shmvec.envs.access import layers
from shmvec.envs.foreign import as_space
from shmvec.errors import MismatchError

Step = tuple[Any, Any, Any, Any, Any]

MOVE_TO_INFO = "move the others, such as a cost, into the info with a wrapper directly around it"

_SPACES = "observation_space", "action_space"
_SPECS = "observation_spec", "action_spec"
_DIMS = "obs_dim", "act_dim"


class SeedIgnored(UserWarning):
    """An env has no way to take the seed that it was given."""


def adapt(env: Any) -> Any:
    """A Gymnasium env for `env`: an adapter, or `env` itself if it is one, which adds no cost to a step."""
    if advice := _belongs_elsewhere(env):
        raise MismatchError(f"the factory returned {advice}")
    if _has(env, "reset", "step"):
        if _has(env, *_SPACES):
            given = [getattr(env, name) for name in _SPACES]
            native = isinstance(env, gymnasium.Env) and all(isinstance(x, spaces.Space) for x in given)
            return (
                env if native and _reset_takes(env, "seed") else GymEnv(env, *map(as_space, given, _SPACES))
            )
        if _has(env, *_SPECS):
            return DmEnv(env, *(as_space(getattr(env, name)(), f"{name}()") for name in _SPECS))
        if _has(env, *_DIMS):
            return GymEnv(env, *(_vectors(env, name) for name in _DIMS))
    raise MismatchError(_what_it_lacks(env))


def is_embodied(env: Any) -> bool:
    if isinstance(env, gymnasium.Env):
        return False
    observed = lookup(env, "obs_space")
    # embodied's wrappers may forward a `reset`, and an env of another API may have a dict of that name.
    if _has(env, "reset"):
        return isinstance(observed, Mapping) and "is_first" in observed
    return isinstance(observed, Mapping) or isinstance(lookup(env, "act_space"), Mapping)


def is_multi_agent(env: Any) -> bool:
    return not isinstance(env, gymnasium.Env) and inspect.ismethod(lookup(env, "observation_space"))


def five_values(result: Any) -> Step:
    """What `step` returned, under any version of gym, as Gymnasium has it."""
    count = len(result) if isinstance(result, tuple | list) else None
    if count == 5:
        return result  # type: ignore[no-any-return]
    if count != 4:
        raise bad_step(result, " or (observation, reward, done, info)")
    obs, reward, done, info = result
    truncated = bool(done and isinstance(info, Mapping) and info.get("TimeLimit.truncated"))
    return obs, reward, bool(done) and not truncated, truncated, info


def bad_step(result: Any, alternative: str = "") -> MismatchError:
    count = len(result) if isinstance(result, tuple | list) else 0
    return MismatchError(
        f"step must return (observation, reward, terminated, truncated, info){alternative}, but returned "
        f"{f'{count} values' if count else type(result).__name__}{f'; {MOVE_TO_INFO}' if count > 5 else ''}"
    )


def lookup(env: Any, name: str, default: Any = None) -> Any:
    """`getattr` with a default, also for embodied's wrappers, which raise ValueError(name) on a miss."""
    try:
        return getattr(env, name, default)
    except ValueError as error:
        if error.args != (name,):
            raise
        return default


class Adapter(gymnasium.Env[Any, Any]):
    """A Gymnasium env around `env`. Attributes are read from and written to `env`, so that `get_attr` and
    `set_attr` work as if this layer were not there.
    """

    env: Any

    def __init__(self, env: Any, observation_space: Any, action_space: Any, **own: Any) -> None:
        shown = {name: lookup(env, name) for name in ("render_mode", "spec")}
        shown["metadata"] = dict(lookup(env, "metadata") or {})
        vars(self).update(
            shown | own, env=env, observation_space=observation_space, action_space=action_space
        )

    def __getattr__(self, name: str) -> Any:
        if "env" not in vars(self) or (value := lookup(self.env, name, self)) is self:
            raise AttributeError(f"the env has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)
        if name in vars(self):
            vars(self)[name] = value

    # The base class would make up a generator that the env never draws from.
    np_random = property(lambda self: self.env.np_random)
    np_random_seed = property(lambda self: self.env.np_random_seed)

    @property
    def unwrapped(self) -> Any:
        return lookup(self.env, "unwrapped", self.env)

    def render(self, *args: Any, **kwargs: Any) -> Any:
        return self.env.render(*args, **kwargs)

    def close(self) -> None:
        if _has(self.env, "close"):
            self.env.close()


class _Foreign(Adapter):
    """An env whose `reset` may take neither a seed nor options."""

    def __init__(self, env: Any, *env_spaces: spaces.Space[Any], **own: Any) -> None:
        keywords = {name for name in ("seed", "options") if _reset_takes(env, name)}
        super().__init__(env, *env_spaces, _keywords=keywords, **own)

    def _call_reset(self, seed: int | None, options: Any) -> Any:
        kind, arguments = type(self.unwrapped).__name__, {}
        if "options" in self._keywords and options is not None:
            arguments["options"] = options
        elif options:
            raise MismatchError(
                f"got the reset options {options!r}, but {kind}.reset takes none; use set_attr"
            )
        if seed is None:
            pass
        elif "seed" in self._keywords:
            arguments["seed"] = seed
        elif seeder := _seeder(self.env):
            seeder(seed)
        else:
            warnings.warn(
                f"{kind} has neither reset(seed=) nor seed(), so the seed is ignored; seed it in its factory",
                SeedIgnored,
                stacklevel=1,
            )
        return self.env.reset(**arguments)


class GymEnv(_Foreign):
    """Adapts any version of gym, and hand-written envs. It tells the version by what the env returns."""

    def __init__(self, env: Any, *env_spaces: spaces.Space[Any]) -> None:
        super().__init__(env, *env_spaces)
        metadata = self.metadata
        if "video.frames_per_second" in metadata:
            metadata.setdefault("render_fps", metadata["video.frames_per_second"])
        if "render.modes" in metadata:
            metadata.setdefault("render_modes", metadata["render.modes"])
            if self.render_mode is None and "rgb_array" in metadata["render.modes"]:
                vars(self)["render_mode"] = "rgb_array"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        result = self._call_reset(seed, options)
        return result if _comes_with_info(result, self.observation_space) else (result, {})

    def step(self, action: Any) -> Step:
        return five_values(self.env.step(action))

    def render(self, *args: Any, **kwargs: Any) -> Any:
        if "render.modes" in self.metadata and self.render_mode and not args:
            kwargs.setdefault("mode", self.render_mode)
        return self.env.render(*args, **kwargs)


class DmEnv(_Foreign):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return self._call_reset(seed, options).observation, {}

    def step(self, action: Any) -> Step:
        step = self.env.step(action)
        if step.first():  # Stepped past its end, it has begun again, and has neither reward nor discount.
            return step.observation, 0.0, False, False, {}
        last = bool(step.last())
        truncated = last and bool(np.any(step.discount))
        return step.observation, step.reward, last and not truncated, truncated, {"discount": step.discount}


def _has(env: Any, *names: str) -> bool:
    return all(lookup(env, name) is not None for name in names)


def _reset_takes(env: Any, keyword: str) -> bool:
    """Whether `reset` takes this keyword. For a wrapper that passes on `**kwargs`, the inner env decides."""
    for layer in layers(env):
        try:
            parameters = inspect.signature(layer.reset).parameters
        except (AttributeError, TypeError, ValueError):  # No env, or a compiled method with no signature.
            break
        if keyword in parameters:
            return True
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return False
        if isinstance(layer, gymnasium.Env):
            return True
    return not callable(lookup(env, "seed"))


def _seeder(env: Any) -> Callable[[int], Any] | None:
    if callable(method := lookup(env, "seed")):
        return method  # type: ignore[no-any-return]
    # Where dm_control's suite and its composer keep their generators.
    for generator in lookup(lookup(env, "task"), "random"), lookup(env, "random_state"):
        if isinstance(generator, np.random.RandomState):
            return lambda seed: generator.seed(seed % 2**32)
    return None


def _comes_with_info(result: Any, space: spaces.Space[Any]) -> bool:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        return False
    # The observation itself may be a pair that ends in a dict.
    second = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
    return not (isinstance(second, spaces.Dict) and set(result[1] or ()) == set(second.spaces))


def _vectors(env: Any, name: str) -> spaces.Box:
    size = getattr(env, name)
    if not isinstance(size, numbers.Integral) or int(size) < 1:
        raise MismatchError(f"{name} must be a positive integer, but is {size!r}")
    return spaces.Box(-np.inf, np.inf, (int(size),), np.float64)


def _belongs_elsewhere(env: Any) -> str | None:
    kind = type(env).__name__
    if isinstance(env, type):
        return f"the class {env.__name__}; call it, and return the env"
    if isinstance(env, gymnasium.vector.VectorEnv):
        return f"a {kind}, which is a vector env; make each factory build a single env"
    if is_multi_agent(env) and hasattr(type(env), "agent_iter"):
        return f"a {kind}, whose agents take turns; return shmvec.turn_based(env) from the factory"
    if is_multi_agent(env):
        return f"a {kind}, which has a space for each agent; use MultiAgentVecEnv for PettingZoo envs"
    if is_embodied(env) and not _has(env, "reset"):
        return f"a {kind}, which has obs_space and act_space and no reset; use Driver for embodied envs"
    return None


def _what_it_lacks(env: Any) -> str:
    # If it has one attribute of a pair, the other is probably the one that is missing.
    pair = max((_SPACES, _SPECS, _DIMS), key=lambda names: sum(_has(env, name) for name in names))
    missing = [name for name in ("reset", "step", *pair) if not _has(env, name)]
    return (
        f"the factory returned a {type(env).__name__}, which lacks {', '.join(missing)}. An env needs reset, "
        "step and one of: observation_space and action_space (Gymnasium, gym), observation_spec and "
        "action_spec (dm_env), obs_dim and act_dim (hand-written)"
    )
