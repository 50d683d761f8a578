"""What `EnvRows` reads of a `CompiledEnv`, which in turn builds `EnvRows`."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from shmvec.buffers.tree import Array


class Loops(NamedTuple):
    """An env's compiled loops, and the records that they take."""

    reset: Any
    step: Any
    observe: Any  #: None if the state is the observation.
    action: np.dtype[Any]
    obs: np.dtype[Any]


class EnvDefinition(Protocol):
    """`CompiledEnv` describes these."""

    observation_space: Any
    action_space: Any
    max_episode_steps: int | None
    reset_options: tuple[str, ...]
    _state: Array
    _params: Array

    @property
    def _loops(self) -> Loops: ...
