"""Saves a stack of layers, and restores it in place."""

import pickle
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from shmvec.envs.accelerate.methods import refill
from shmvec.envs.access import layers
from shmvec.envs.snapshots import definitions, kinds
from shmvec.envs.snapshots.reader import Graph, Reader
from shmvec.envs.snapshots.writer import Writer, refusal
from shmvec.errors import UsageError

#: Attributes that stay as the live layer has them. The rows in a `Monitor`'s file count from its `t_start`.
_SETTINGS = {
    "builtins:object": ["render_mode"],
    "mpe2": ["renderOn"],
    "stable_baselines3:Monitor": ["t_start"],
}
#: Attributes that hold a reading of `time.perf_counter`, which means nothing in another process.
_CLOCKS = {"gymnasium:RecordEpisodeStatistics": ["episode_start_time", "episode_start_times"]}
_GENERATOR = "_np_random", "_np_random_seed"


def save(env: Any) -> bytes:
    """The state of the env and all its wrappers, compressed. The env does not change.

    The state is all that the layers' attributes reach, with the variables that their functions have captured.
    It leaves out class attributes and the globals that methods use; `render_mode`, renderers, loggers, locks
    and files that are written to; what is shared with other processes; and read-only arrays from 1 MB up.

    A layer whose class has `state_dict()` and `load_state_dict(state)` supplies its own state, to which its
    `np_random` is added. A wrapper's stands for that wrapper alone, and an env's for all that the env holds.

    Raises:
        CannotSave: A layer holds something whose state cannot be captured exactly.
    """
    stack = stack_of(env)
    return pickle.dumps((_identity(stack), capture(stack)), 5)


def loader(env: Any, data: bytes) -> Callable[[], None]:
    """Decode and check what `save` gave. Nothing changes until the result is called, which may be done once.

    The layers and their simulators stay the same objects, and all else that they hold is new. The layers
    lose their fast methods.

    Raises:
        UsageError: The state is of another env.
    """
    stack = stack_of(env)
    try:
        identity, graph = pickle.loads(data)
        for what, own in _identity(stack).items():
            if identity[what] != own:
                raise UsageError(f"the state is of an env with the {what} {identity[what]}, not {own}")
        return restorer(stack, graph)
    except UsageError:
        raise
    except Exception as error:  # Such as a class that a library no longer has.
        raise UsageError(f"the state cannot be read here: {error!r}") from error


def libraries(env: Any) -> dict[str, str]:
    """The versions of numpy and of the libraries that the layers come from, by the name that is imported."""
    stack = stack_of(env)
    packages = {
        "numpy",
        *(name for layer in stack for name in kinds.names_of(type(layer)) if ":" not in name),
    }
    packages |= {kinds.package_of(type(value)) for value in kinds.attributes(stack[-1]).values()}  # MuJoCo.
    modules = {
        name: sys.modules.get(name) for name in sorted(packages - sys.stdlib_module_names - {"__main__"})
    }
    return {
        name: x for name, module in modules.items() if isinstance(x := getattr(module, "__version__", 0), str)
    }


def stack_of(env: Any) -> list[Any]:
    """The layers, from the outside in."""
    stack: list[Any] = []
    for layer in layers(env):
        if stack and not (callable(getattr(type(layer), "step", None)) and kinds.is_python(type(layer))):
            break
        stack.append(layer)
        if _supplies_state(layer) and isinstance(layer, gymnasium.Env) and layer.unwrapped is layer:
            break
    return stack


def capture(stack: list[Any]) -> Graph:
    own = [kinds.attributes(layer).get("_np_random") for layer in stack if _supplies_state(layer)]
    generators = [each for each in own if isinstance(each, np.random.Generator)]
    refilled = [layer for layer in stack if type(layer).__dictoffset__ and not _supplies_state(layer)]
    graph = Writer(stack, generators, refilled).write(
        [_state_of(stack, depth) for depth in range(len(stack))]
    )
    for layer in stack:
        if type(layer).__dictoffset__:  # Reading its `__dict__` has slowed it down, and this undoes that.
            refill(layer, vars(layer))
    return graph


def restorer(stack: list[Any], graph: Graph) -> Callable[[], None]:
    states, restores = Reader(stack, graph).read()

    def restore() -> None:
        for each in restores:
            each()
        for layer, state in zip(stack[::-1], states[::-1], strict=True):
            _set_state(layer, *state)

    return restore


@kinds.per_class
def _has_state_methods(cls: type) -> bool:
    """Those of a torch module do not count, since they cover only its parameters."""
    methods = [getattr(cls, name, None) for name in ("state_dict", "load_state_dict")]
    return all(callable(each) and not str(each.__module__).startswith("torch.") for each in methods)


def _supplies_state(layer: Any) -> bool:
    return _has_state_methods(type(layer))


def _state_of(stack: list[Any], depth: int) -> tuple[Any, Any]:
    """What the layer supplies and its generator; or its attributes, and the names of those left out."""
    layer = stack[depth]
    state = kinds.attributes(layer)
    if _supplies_state(layer):
        return layer.state_dict(), {name: state[name] for name in _GENERATOR if state.get(name) is not None}
    if module := _simulating_module(type(layer)):
        raise refusal(stack, (depth,), f"uses the module {module}, whose state lies outside Python")
    if not kinds.is_python(type(layer)):
        raise refusal(stack, (depth,), "has a base class that keeps its state outside its attributes")
    left_out = _kept(layer, state)
    _move_clocks(layer, state, -time.perf_counter())
    return {name: value for name, value in state.items() if name not in left_out}, list(left_out)


def _set_state(layer: Any, state: Any, rest: Any) -> None:
    live = kinds.attributes(layer)
    if _supplies_state(layer):
        kinds.set_attributes(layer, live | rest)
        layer.load_state_dict(state)
    else:
        _move_clocks(layer, state, time.perf_counter())
        kept = {name: live[name] for name in rest if name in live} | _kept(layer, live)
        kinds.set_attributes(layer, state | kept)
        if _is_chess(type(layer)) and state.get("agent_selection"):
            layer.observe(layer.agent_selection)


@kinds.per_class
def _is_chess(cls: type) -> bool:
    """PettingZoo's chess can play only the moves that its process has listed, as `observe` does."""
    return any(base.__module__ == "pettingzoo.classic.chess.chess" for base in cls.__mro__)


def _kept(layer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes that are not state."""
    settings = _listed(_SETTINGS, layer)
    return {name: value for name, value in state.items() if name in settings or _is_all_equipment(value)}


def _is_all_equipment(value: Any) -> bool:
    if type(value) in (list, tuple, dict):  # Such as the images that a renderer has loaded.
        return bool(value) and all(map(kinds.is_equipment, value.values() if type(value) is dict else value))
    return kinds.is_equipment(value)


def _move_clocks(layer: Any, state: dict[str, Any], seconds: float) -> None:
    for name in _listed(_CLOCKS, layer):
        if state.get(name) is not None:
            state[name] = state[name] + seconds


def _listed(table: dict[str, list[str]], layer: Any) -> list[str]:
    return [name for cls, names in table.items() if cls in kinds.names_of(type(layer)) for name in names]


@kinds.per_class
def _simulating_module(cls: type) -> str | None:
    used = [value for base in cls.__mro__ for value in definitions.variables_of(base).values()]
    names = [value.__name__ for value in used if type(value) is ModuleType]
    return next((name for name in names if name in kinds.SIMULATING_MODULES), None)


def _identity(stack: list[Any]) -> dict[str, Any]:
    """What must be the same in an env that takes the state."""
    specs: list[Any] = [kinds.attributes(layer).get("spec") for layer in stack]
    return {
        "layers": [definitions.name_of(type(layer)) for layer in stack],
        "id": next((spec.id for spec in specs[::-1] if hasattr(spec, "id")), None),
        "observation space": _outline(getattr(stack[0], "observation_space", None)),
        "action space": _outline(getattr(stack[0], "action_space", None)),
    }


def _outline(space: Any) -> Any:
    """Enough to tell spaces apart, and to show in an error. `repr` and `==` are slow on a Box."""
    if not isinstance(space, gymnasium.Space):
        return None
    if isinstance(inner := getattr(space, "spaces", None), Mapping):
        return {str(key): _outline(each) for key, each in inner.items()}
    if isinstance(inner, tuple):
        return tuple(map(_outline, inner))
    limits = [
        np.asarray(getattr(space, name))
        for name in ("low", "high", "n", "nvec", "start")
        if hasattr(space, name)
    ]
    checksum = zlib.crc32(b"".join(each.tobytes() for each in limits if not each.dtype.hasobject))
    return f"{type(space).__name__}({space.shape}, {space.dtype}, limits {checksum:08x})"
