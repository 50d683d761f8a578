"""Which fronts can attach to which envs. Fronts go by name, since some import torch or numba."""

from collections.abc import Callable
from typing import Any

from shmvec.envs.adapters import is_embodied, is_multi_agent
from shmvec.envs.embodied import EmbodiedEnv
from shmvec.envs.multi_agent import JointEnv
from shmvec.errors import UsageError

#: The key under which an env's metadata takes its kind from the worker to the server.
KIND = "shmvec/kind"
SINGLE_AGENT = "single-agent"

_FRONTS = {
    SINGLE_AGENT: ("ShmVectorEnv", "Pool", "ShmVecEnv", "PlainVecEnv", "RolloutCollector", "Driver"),
    "embodied": ("Driver",),
    "PettingZoo": ("MultiAgentVecEnv",),
}


def build_served(factory: Callable[[], Any]) -> Any:
    """The factory's env. One that a block cannot step as it is gets the adapter of its only front."""
    env = factory()
    if is_embodied(env):
        env, kind = EmbodiedEnv(env), "embodied"
    elif is_multi_agent(env):
        env, kind = JointEnv(env), "PettingZoo"
    else:
        return env
    vars(env)["metadata"] = {**env.metadata, KIND: kind}
    return env


def front_name(front: Any) -> str:
    """The class of shmvec's that `front` is, or derives from."""
    names = list(dict.fromkeys(name for fronts in _FRONTS.values() for name in fronts))
    for cls in getattr(front, "__mro__", ()):
        if cls.__name__ in names and cls.__module__.startswith("shmvec."):
            return str(cls.__name__)
    raise UsageError(f"front must be one of shmvec's classes {', '.join(names)}, not {front!r}")


def check_fit(front: str, kind: str, server: str) -> None:
    if front not in _FRONTS[kind]:
        raise UsageError(
            f"the server {server!r} has {kind} envs, which {front} cannot step; "
            f"attach with shmvec.connect({server!r}, shmvec.{_FRONTS[kind][0]})"
        )
