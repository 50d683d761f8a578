"""Which vector env classes can attach to which envs. They are named, since some import torch or numba."""

from collections.abc import Callable
from typing import Any

from shmvec.envs.adapters import is_embodied, is_multi_agent
from shmvec.envs.embodied import EmbodiedEnv
from shmvec.envs.multi_agent import JointEnv
from shmvec.errors import UsageError

#: The key under which an env's metadata takes its kind from the worker to the server.
KIND = "shmvec/kind"
SINGLE_AGENT = "single-agent"

_CLASSES = {
    SINGLE_AGENT: ("ShmVectorEnv", "Pool", "ShmVecEnv", "PlainVecEnv", "RolloutCollector", "Driver"),
    "embodied": ("Driver",),
    "PettingZoo": ("MultiAgentVecEnv",),
}


def build_served(factory: Callable[[], Any]) -> Any:
    """The factory's env. An embodied or PettingZoo env gets its adapter, and its kind in its metadata."""
    env = factory()
    if is_embodied(env):
        env, kind = EmbodiedEnv(env), "embodied"
    elif is_multi_agent(env):
        env, kind = JointEnv(env), "PettingZoo"
    else:
        return env
    vars(env)["metadata"] = {**env.metadata, KIND: kind}
    return env


def base_class_name(given: Any) -> str:
    """The class of shmvec's that `given` is, or derives from."""
    names = list(dict.fromkeys(name for classes in _CLASSES.values() for name in classes))
    for cls in getattr(given, "__mro__", ()):
        if cls.__name__ in names and cls.__module__.startswith("shmvec."):
            return str(cls.__name__)
    raise UsageError(f"front must be one of shmvec's classes {', '.join(names)}, not {given!r}")


def check_can_step(class_name: str, kind: str, server: str) -> None:
    if class_name not in _CLASSES[kind]:
        raise UsageError(
            f"the server {server!r} has {kind} envs, which {class_name} cannot step; "
            f"attach with shmvec.connect({server!r}, shmvec.{_CLASSES[kind][0]})"
        )
