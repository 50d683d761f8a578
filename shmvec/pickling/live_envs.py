"""Envs whose own pickling loses their state.

Gymnasium's `EzPickle` keeps only the arguments that an env was built with, so a copy of a MuJoCo or Atari env
is a fresh one. Here such a copy is then given the original's state, or there is a warning.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple


class Captured(NamedTuple):
    layers: list[Any]  #: The env's wrappers and the env, for all of which this stands.
    restore: Callable[[Any], None] | None  #: Gives a copy of the env the state. It can be pickled.
    refusal: str = ""  #: Why there is no `restore`.


#: Captures an env, or gives None for one that needs no help. `shmvec.envs`, a layer above, adds its own.
CAPTURES: list[Callable[[Any], Captured | None]] = []


def has_lossy_pickle(cls: type) -> bool:
    return getattr(cls.__getstate__, "__qualname__", "") == "EzPickle.__getstate__"


@functools.lru_cache(1024)
def _may_be_env(cls: Any) -> bool:
    return callable(getattr(cls, "step", None)) and callable(getattr(cls, "reset", None))


class Carrier:
    """For the envs in one value that is pickled or copied."""

    def __init__(self) -> None:
        self._covered: dict[int, Any] = {}

    def capture(self, value: Any) -> Captured | None:
        """None for a layer of an env that has been captured already."""
        cls: Any = type(value)
        if _may_be_env(cls) and id(value) not in self._covered:
            for captured in filter(None, (capture(value) for capture in CAPTURES)):
                self._covered |= {id(layer): layer for layer in captured.layers}
                return captured
        return None

    def reduce(self, value: Any, *, warn_on_arrival: bool) -> Any:
        """For a pickler's `reducer_override`. The warning belongs in the user's process."""
        if (captured := self.capture(value)) is None:
            return NotImplemented
        if captured.restore is None and not warn_on_arrival:
            _warn(captured.refusal)
            return NotImplemented
        make, arguments, *rest = value.__reduce_ex__(2)
        state = rest[0] if rest else None
        return make, arguments, (state, captured.restore, captured.refusal), None, None, _arrive


def deepcopy(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """`copy.deepcopy`, but the envs in `value` keep their state."""
    memo = {} if memo is None else memo
    result, carrier = copy.deepcopy(value, memo), Carrier()
    copied = memo.get(id(memo), ())  # The originals, with wrappers after their env.
    for original in reversed(copied):
        if captured := carrier.capture(original):
            _restore(memo[id(original)], captured.restore, captured.refusal)
    return result


def _arrive(env: Any, arrival: tuple[Any, Callable[[Any], None] | None, str]) -> None:
    state, restore, refusal = arrival
    if state is not None and hasattr(type(env), "__setstate__"):
        env.__setstate__(state)
    else:
        attributes, slots = state if type(state) is tuple else (state, {})
        vars(env).update(attributes or {})
        for name, value in slots.items():
            setattr(env, name, value)
    _restore(env, restore, refusal)


def _restore(env: Any, restore: Callable[[Any], None] | None, refusal: str) -> None:
    if restore is None:
        return _warn(refusal)
    try:
        restore(env)
    except Exception as error:  # The constructor's arguments no longer give the same env.
        _warn(str(error))


def _warn(reason: str) -> None:
    warnings.warn(
        "an env was copied without its state, and starts anew from its constructor's arguments. Build it "
        f"inside its factory, or ask only for the attributes that you need. The cause: {reason}",
        stacklevel=1,
    )
