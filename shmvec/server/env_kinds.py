"""Which vector env classes can attach to which envs. They are named, since some import torch or numba."""

from collections.abc import Callable, Sequence
from typing import Any

from shmvec.envs.adapters import is_embodied, is_multi_agent
from shmvec.envs.block import EnvSpec
from shmvec.envs.embodied import EmbodiedEnv
from shmvec.envs.multi_agent import AGENTS, JointEnv, RolloutGame
from shmvec.errors import UsageError

# Keys of an env's metadata, which take its kind from the worker to the trainer; and for a PettingZoo env, the
# observation space and the agents of its `RolloutGame`.
_KIND, _FOR_ROLLOUTS = "shmvec/kind", "shmvec/for_rollouts"
_SINGLE_AGENT = "single-agent"

_CLASSES = {
    _SINGLE_AGENT: ("ShmVectorEnv", "Pool", "ShmVecEnv", "PlainVecEnv", "RolloutCollector", "Driver"),
    "embodied": ("Driver",),
    "PettingZoo": ("MultiAgentVecEnv", "RolloutCollector"),
}


def build_served(factory: Callable[[], Any]) -> Any:
    """The factory's env. An embodied or PettingZoo env gets its adapter, and its kind in its metadata."""
    env = factory()
    notes: dict[str, Any]
    if is_embodied(env):
        env, notes = EmbodiedEnv(env), {_KIND: "embodied"}
    elif is_multi_agent(env):
        env, game = JointEnv(env), RolloutGame(env)
        notes = {_KIND: "PettingZoo", _FOR_ROLLOUTS: (game.observation_space, game.possible_agents)}
    else:
        return env
    vars(env)["metadata"] = {**env.metadata, **notes}
    return env


def base_class_name(given: Any) -> str:
    """The class of shmvec's that `given` is, or derives from."""
    names = list(dict.fromkeys(name for classes in _CLASSES.values() for name in classes))
    for cls in getattr(given, "__mro__", ()):
        if cls.__name__ in names and cls.__module__.startswith("shmvec."):
            return str(cls.__name__)
    raise UsageError(f"front must be one of shmvec's classes {', '.join(names)}, not {given!r}")


def specs_for(class_name: str, specs: Sequence[EnvSpec], server: str) -> list[EnvSpec]:
    """A server's envs as this class is to see them. Raises `UsageError` if it cannot step them all."""
    kinds = dict.fromkeys(spec.metadata.get(_KIND, _SINGLE_AGENT) for spec in specs)
    for kind in kinds:
        if class_name not in _CLASSES[kind]:
            fix = f"attach with shmvec.connect({server!r}, shmvec.{_CLASSES[kind][0]})"
            raise UsageError(
                f"the server {server!r} has {kind} envs, which {class_name} cannot step; "
                + (fix if len(kinds) == 1 else "pass num_envs to lease envs of one kind")
            )
    return [_seen_by(class_name, spec) if _KIND in spec.metadata else spec for spec in specs]


def _seen_by(class_name: str, spec: EnvSpec) -> EnvSpec:
    metadata = {key: value for key, value in spec.metadata.items() if key not in (_KIND, _FOR_ROLLOUTS)}
    if class_name != "RolloutCollector":
        return spec._replace(metadata=metadata)
    space, agents = spec.metadata[_FOR_ROLLOUTS]
    return spec._replace(observation_space=space, metadata=metadata | {AGENTS: agents})
