"""A shared-memory, high-throughput environment server for reinforcement learning.

The names below are the whole public interface. Each loads on first use, so that importing shmvec
pulls in neither numba, torch, Stable-Baselines3 nor Ray.
"""

import importlib.util
from importlib import import_module
from typing import TYPE_CHECKING, Any

from shmvec._version import __version__ as __version__
from shmvec.errors import require_linux

if TYPE_CHECKING:
    from shmvec.compiled.env import CompiledEnv as CompiledEnv
    from shmvec.compiled.gae import gae as gae
    from shmvec.compiled.trig import sincos as sincos
    from shmvec.datasets.fragment import Fragment as Fragment
    from shmvec.datasets.reader import DatasetReader as DatasetReader
    from shmvec.datasets.writer import DatasetWriter as DatasetWriter
    from shmvec.envs.batched.factory import batched as batched
    from shmvec.envs.index import env_index as env_index
    from shmvec.envs.turn_based import turn_based as turn_based
    from shmvec.episodes.episode import Episode as Episode
    from shmvec.episodes.evaluator import ParameterEvaluator as ParameterEvaluator
    from shmvec.episodes.exploration import OUNoise as OUNoise
    from shmvec.episodes.sampler import EpisodeSampler as EpisodeSampler
    from shmvec.errors import DatasetError as DatasetError
    from shmvec.errors import EnvTimeoutError as EnvTimeoutError
    from shmvec.errors import ShmvecError as ShmvecError
    from shmvec.errors import UsageError as UsageError
    from shmvec.errors import WorkerDiedError as WorkerDiedError
    from shmvec.policy.torch_policies import torch_policy as torch_policy
    from shmvec.rollouts.collector import RolloutCollector as RolloutCollector
    from shmvec.rollouts.data import PolicyContext as PolicyContext
    from shmvec.rollouts.data import Rollout as Rollout
    from shmvec.rollouts.normalizer import Normalizer as Normalizer
    from shmvec.server.connect import connect as connect
    from shmvec.stepping.pool import Pool as Pool
    from shmvec.stepping.results import Batch as Batch
    from shmvec.vector.agent_rows import AgentVectorEnv as AgentVectorEnv
    from shmvec.vector.driver import Driver as Driver
    from shmvec.vector.make import make_vec as make_vec
    from shmvec.vector.multi_agent import MultiAgentVecEnv as MultiAgentVecEnv
    from shmvec.vector.plain import PlainVecEnv as PlainVecEnv
    from shmvec.vector.sb3 import ShmVecEnv as ShmVecEnv
    from shmvec.vector.sb3_agents import AgentVecEnv as AgentVecEnv
    from shmvec.vector.tianshou import TianshouVecEnv as TianshouVecEnv
    from shmvec.vector.vector_env import ShmVectorEnv as ShmVectorEnv
    from shmvec.workerset.metrics import EpisodeRecord as EpisodeRecord
    from shmvec.workerset.remote import RemoteWorker as RemoteWorker
    from shmvec.workerset.settings import EnvContext as EnvContext
    from shmvec.workerset.worker import Worker as Worker
    from shmvec.workerset.worker_set import WorkerSet as WorkerSet

_HOMES = {
    "AgentVecEnv": "vector.sb3_agents",
    "AgentVectorEnv": "vector.agent_rows",
    "Batch": "stepping.results",
    "CompiledEnv": "compiled.env",
    "DatasetError": "errors",
    "DatasetReader": "datasets.reader",
    "DatasetWriter": "datasets.writer",
    "Driver": "vector.driver",
    "EnvContext": "workerset.settings",
    "EnvTimeoutError": "errors",
    "Episode": "episodes.episode",
    "EpisodeRecord": "workerset.metrics",
    "EpisodeSampler": "episodes.sampler",
    "Fragment": "datasets.fragment",
    "MultiAgentVecEnv": "vector.multi_agent",
    "Normalizer": "rollouts.normalizer",
    "OUNoise": "episodes.exploration",
    "ParameterEvaluator": "episodes.evaluator",
    "PlainVecEnv": "vector.plain",
    "PolicyContext": "rollouts.data",
    "Pool": "stepping.pool",
    "RemoteWorker": "workerset.remote",
    "Rollout": "rollouts.data",
    "RolloutCollector": "rollouts.collector",
    "ShmVecEnv": "vector.sb3",
    "ShmVectorEnv": "vector.vector_env",
    "ShmvecError": "errors",
    "TianshouVecEnv": "vector.tianshou",
    "UsageError": "errors",
    "Worker": "workerset.worker",
    "WorkerDiedError": "errors",
    "WorkerSet": "workerset.worker_set",
    "batched": "envs.batched.factory",
    "connect": "server.connect",
    "env_index": "envs.index",
    "gae": "compiled.gae",
    "make_vec": "vector.make",
    "sincos": "compiled.trig",
    "torch_policy": "policy.torch_policies",
    "turn_based": "envs.turn_based",
}


#: What these names cannot be loaded without.
_EXTRAS = {
    "AgentVecEnv": ("stable_baselines3",),
    "DatasetReader": ("minari", "h5py"),
    "DatasetWriter": ("minari", "h5py"),
    "ShmVecEnv": ("stable_baselines3",),
    "TianshouVecEnv": ("tianshou",),
}


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False


# Hidden from type checkers, which would accept any name from a module that has a `__getattr__`.
if not TYPE_CHECKING:
    # `help(shmvec)` and `from shmvec import *` load every name that is listed.
    __all__ = [name for name in _HOMES if all(map(_is_installed, _EXTRAS.get(name, ())))]

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shmvec' has no attribute {name!r}")
        if _HOMES[name] != "errors":
            require_linux()
        value = globals()[name] = getattr(import_module(f"shmvec.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
