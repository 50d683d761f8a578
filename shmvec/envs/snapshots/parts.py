"""Objects that are not pickled, but found in the live env by their path, and restored there if need be."""

import functools
import logging
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from shmvec.envs.snapshots import arrays, atari, kinds, mujoco
from shmvec.errors import UsageError
from shmvec.pickling.summary import summarize

_LARGE_BYTES = 1 << 20


class Part(Protocol):
    def save(self, value: Any) -> Any:
        """Plain data. An exception says why there is none."""

    def prepare(self, live: Any, saved: Any) -> tuple[Any, Callable[[], None] | None]:
        """The object to use, and what restores it later. `live` is None if the env has no such object."""


class Equipment:
    """See `kinds.is_equipment`. Where the live env has none, a few kinds can be made."""

    @staticmethod
    def save(value: Any) -> tuple[Any, ...] | None:
        names = kinds.names_of(type(value))
        if "pygame:Surface" in names:  # Such as the image of a sprite that comes and goes.
            image = sys.modules["pygame"].image
            return image.frombytes, image.tobytes(value, "RGBA"), value.get_size(), "RGBA"
        if isinstance(value, logging.Logger):
            return logging.getLogger, value.name
        return (_new_lock, "_thread:RLock" in names) if "_thread" in names else None

    @staticmethod
    def prepare(live: Any, saved: tuple[Any, ...] | None) -> tuple[Any, None]:
        if live is not None:
            return live, None
        if saved is None:
            raise UsageError("it is not state, and this env has none there; create it in __init__")
        return saved[0](*saved[1:]), None


def _new_lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


class Dataset:
    """A large read-only array. It cannot have changed, so the state holds only a digest of a sample."""

    @staticmethod
    def matches(array: Any) -> bool:
        is_large = array.nbytes >= _LARGE_BYTES and array.flags.forc
        # One that was made from bytes is read-only by accident, and may be a frame of a camera.
        return is_large and not array.flags.writeable and not isinstance(array.base, bytes | memoryview)

    @staticmethod
    def save(array: arrays.Array) -> bytes:
        return summarize(np.asarray(array))

    @staticmethod
    def prepare(live: Any, saved: bytes) -> tuple[Any, None]:
        if live is None or Dataset.save(live) != saved:
            raise UsageError(
                "it was a large read-only array, which a state leaves out, and this env has another one; "
                "leave an array writeable if it is state"
            )
        return live, None


class Generator:
    """The `np_random` of a layer that supplies its own state."""

    @staticmethod
    def save(generator: np.random.Generator) -> bytes:
        return pickle.dumps(generator)

    @staticmethod
    def prepare(live: Any, saved: bytes) -> tuple[Any, Callable[[], None] | None]:
        generator = pickle.loads(saved)
        if live is None or type(live.bit_generator) is not type(generator.bit_generator):
            return generator, None
        return live, functools.partial(setattr, live.bit_generator, "state", generator.bit_generator.state)


class Definition:
    """A `CompiledEnv`, which holds the compiled code. The env's arrays are saved like any others."""

    @staticmethod
    def save(env: Any) -> dict[str, Any]:
        functions = [each and each.__qualname__ for each in (env._reset, env._step, env._observe)]
        fields = [env._state.dtype, env._params.dtype]
        return {"functions": functions, "fields": fields, "max_episode_steps": env.max_episode_steps}

    @staticmethod
    def prepare(live: Any, saved: dict[str, Any]) -> tuple[Any, None]:
        if live is None or Definition.save(live) != saved:
            raise UsageError(f"the state is of another compiled env, with {saved}")
        return live, None


#: By the class that each is for.
SIMULATORS: dict[str, Part] = {
    "ale_py:ALEInterface": atari.Emulator,
    "mujoco:MjData": mujoco.Data,
    "mujoco:MjModel": mujoco.Model,
    "shmvec:CompiledEnv": Definition,
}


@kinds.per_class
def simulator_for(cls: type) -> Part | None:
    return next((part for name, part in SIMULATORS.items() if name in kinds.names_of(cls)), None)
