"""The parts of Stable-Baselines3's VecEnv that do not depend on what a row is."""

import functools
import operator
import sys
import warnings
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from gymnasium import Space

from shmvec.buffers.tree import Array, Tree
from shmvec.envs import access
from shmvec.errors import UsageError
from shmvec.stepping.owner import StateOwner
from shmvec.stepping.stepper import StepTicket

try:
    from stable_baselines3.common.vec_env.base_vec_env import VecEnv
except ModuleNotFoundError as error:
    error.add_note("shmvec's VecEnvs need Stable-Baselines3: pip install stable-baselines3")
    raise

TIME_LIMIT = "TimeLimit.truncated"

Indices = int | Iterable[int] | None


class ClosedError(UsageError, OSError):
    """SubprocVecEnv raises OSError once it is closed."""


class StepperVecEnv(StateOwner, VecEnv):
    """A VecEnv over `_stepper`, which a subclass sets before it calls this constructor."""

    def __init__(self, num_rows: int, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self._ticket: StepTicket | None = None
        VecEnv.__init__(self, num_rows, observation_space, action_space)
        # VecVideoRecorder asks the envs for this only if they are in one of SB3's own classes.
        if "render_fps" in (metadata := self._stepper.specs[0].metadata):
            self.metadata["render_fps"] = metadata["render_fps"]

    @property
    def waiting(self) -> bool:
        """Whether a `step_async` awaits its `step_wait`."""
        return self._ticket is not None

    @property
    def closed(self) -> bool:
        """Whether the envs have been closed."""
        return self._stepper.closed

    @property
    def processes(self) -> list[Any]:
        """A handle like `multiprocessing.Process` for each worker."""
        return self._stepper.processes

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has an attribute, itself or on any of its wrappers.

        Args:
            attr_name: The attribute's name.
        """
        return all(self._apply(access.has, (attr_name,), None))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """A list with a copy of each env's attribute, from the outermost wrapper that has it.

        Args:
            attr_name: The attribute's name. A method is not called.
            indices: An env's index, or several; None for all. Negative and repeated ones work.
        """
        return self._apply(access.get, (attr_name,), indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each env, or of the outermost wrapper that has it, and list the results.

        Args:
            method_name: The method's name.
            *method_args, **method_kwargs: Its arguments, the same for each env. They must be picklable.
            indices: An env's index, or several; None for all. Negative and repeated ones work.
        """
        return self._apply(access.call, (method_name, method_args, method_kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type[Any], indices: Indices = None) -> list[bool]:
        """For each env, whether it has a wrapper of a class.

        Args:
            wrapper_class: The class. Subclasses count.
            indices: An env's index, or several; None for all. Negative and repeated ones work.
        """
        return self._apply(access.is_wrapped, (_by_name(wrapper_class),), indices)

    def get_images(self) -> Sequence[Array | None]:
        """An image of each env; or, with a warning, None for each if the render mode is not "rgb_array"."""
        if self.render_mode != "rgb_array":
            warnings.warn(
                f'images need render_mode="rgb_array", but the envs have {self.render_mode!r}', stacklevel=2
            )
            return [None] * self.num_envs
        return self.env_method("render")

    def close(self) -> None:
        """Close the envs, each within `close_timeout`, and end the workers. Results stay valid."""
        self._stepper.close()
        self._ticket = None

    @abstractmethod
    def _apply_to_rows(
        self, function: Callable[..., Any], args: Sequence[Any], rows: list[int], key: Hashable
    ) -> list[Any]:
        """`function(env, *args)` for the env of each row. With a `key`, replacement workers repeat it."""

    def _apply(
        self, function: Callable[..., Any], args: Sequence[Any], indices: Indices, key: Hashable = None
    ) -> list[Any]:
        self._require_open()
        rows = self._checked(indices)
        return self._apply_to_rows(function, args, rows, key) if rows else []

    def _checked(self, indices: Indices) -> list[int]:
        count = self.num_envs
        try:
            rows = [operator.index(index) for index in self._get_indices(indices)]
        except TypeError:
            raise TypeError(f"indices must be None, a Python int or several ints, not {indices!r}") from None
        if unknown := [row for row in rows if not -count <= row < count]:
            raise IndexError(f"there is no env {unknown[0]}; the indices run from 0 to {count - 1}")
        return [row % count for row in rows]

    def _start_over(self) -> tuple[list[Any], list[Any]]:
        """Drop a pending step, and return the seeds and options that were stored for the next reset."""
        self._require_open()
        if len(self._options) != self.num_envs:
            raise ValueError(
                f"set_options got {len(self._options)} dicts, but num_envs is {self.num_envs}; "
                "pass one for each, or a single dict"
            )
        self._ticket = None
        return self._seeds, self._options

    def _require_open(self) -> None:
        if self._stepper.closed:
            raise ClosedError(f"this {type(self).__name__} is closed")

    def _require_between_steps(self, method: str) -> None:
        self._require_open()
        if self.waiting:
            raise UsageError(f"{method} must wait for the pending step: call step_wait first")

    def _own_state(self) -> dict[str, Any]:
        return {"sb3": (self.reset_infos, self._seeds, self._options)}

    def _load_with(self, load_envs: Callable[[], None], own: dict[str, Any]) -> None:
        self._ticket = None
        load_envs()
        if "sb3" in own and len(own["sb3"][0]) == self.num_envs:
            self.reset_infos, self._seeds, self._options = own["sb3"]

    def _take_flight(self) -> StepTicket:
        ticket, self._ticket = self._ticket, None
        if ticket is None:
            self._require_open()
            raise UsageError("step_wait has nothing to wait for: call step_async first")
        return ticket


def as_batch(tree: Tree, actions: Any) -> Any:
    """Convert SB3's list of nested actions into the stepper's form: a nest with a list at each leaf."""
    if tree.is_leaf:
        return actions
    if isinstance(actions, dict):
        raise ValueError("a VecEnv takes a list with one action for each env, not a dict of batches")
    return tree.nest([[leaf.pick(action) for action in actions] for leaf in tree.leaves])


def _by_name(cls: type) -> type | tuple[str, str]:
    """A class's module and name, if those find it. Unpickling SB3's Monitor would load torch in a worker."""
    path = cls.__qualname__.split(".")
    found = functools.reduce(lambda at, name: getattr(at, name, None), path, sys.modules.get(cls.__module__))
    importable = cls.__module__ != "__main__" and id(found) == id(cls)
    return (cls.__module__, cls.__qualname__) if importable else cls
