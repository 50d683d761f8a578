"""The classes and globals of the user's script, which no worker can import.

Such a class travels by value, with a token. A worker defines it once, and sends back only the token. When it
arrives again, the worker takes over only the attributes and globals that the trainer has changed since, so
what the worker's own code stored in them stays.
"""

import contextlib
import functools
import sys
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from shmvec.pickling.summary import summarize

# In the process that sends.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_sent: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def _token_of(cls: type) -> str:
    if cls not in _tokens:
        _sent[token := uuid.uuid4().hex] = cls
        _tokens[cls] = token
    return _tokens[cls]


def sent_class(token: str) -> type:
    return _sent[token]


def give_tokens() -> None:
    """Ahead of a fork, so that the worker knows the classes that it inherits when they are sent to it."""
    due, seen = [object], set[int]()
    while due:
        cls = due.pop()
        due += [each for each in type.__subclasses__(cls) if id(each) not in seen and not seen.add(id(each))]  # type: ignore[func-returns-value]
        if "<locals>" in cls.__qualname__ or vars(cls).get("__module__") == "__main__":
            with contextlib.suppress(TypeError):  # Its metaclass cannot be hashed.
                _token_of(cls)


def reduce_class(cls: type, reduced: tuple[Any, ...], overwrite: bool) -> tuple[Any, ...]:
    """Turn what cloudpickle makes of a class into a definition that a worker runs only once."""
    make, arguments, state, _, _, set_state = reduced
    is_member = vars(sys.modules["__main__"]).get(cls.__name__) is cls
    merge = functools.partial(_merge, set_state, overwrite)
    return _define, (_token_of(cls), is_member, make, arguments), state, None, None, merge


class ScriptGlobals(dict[str, Any]):
    """Stands for the script's globals in a pickle."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _script_globals, (dict(self),)


# The rest runs in the worker.


@dataclass
class _Scope:
    """The globals of some of the script's functions."""

    names: dict[str, Any] = field(default_factory=dict)
    arrived: dict[str, bytes] = field(default_factory=dict)  #: A summary of each value as it last came.


@dataclass
class _Received:
    token: str
    scope: _Scope  #: That of its methods.
    arrived: dict[str, bytes] | None  #: As `_Scope.arrived`, for its attributes. None until they come.


@dataclass
class _Load:
    scope: _Scope
    refresh: bool
    others: list[_Scope] = field(default_factory=list)  #: Those of the classes that were known already.
    defines: bool = False


_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_received: weakref.WeakKeyDictionary[type, _Received] = weakref.WeakKeyDictionary()
_load: ContextVar[_Load] = ContextVar("load")
_main = _Scope()
_members: dict[str, Any] = {}  # Those of `__main__`, once this process is a worker.


def take_over_main(start_method: str | None) -> dict[str, Any]:
    """Make `__main__` stand for the trainer's script. Returns the globals of the script's classes."""
    global _members
    _members = vars(sys.modules["__main__"])
    if start_method is None:  # It holds only what started this interpreter.
        for name in [name for name in _members if not name.startswith("__")]:
            del _members[name]
    if start_method in (None, "fork"):  # Otherwise it holds a run of the script without the guarded part.
        _main.names = _members
    for cls, token in list(_tokens.items()) if start_method == "fork" else ():
        _classes[token], _received[cls] = cls, _Received(token, _main, {})
    return _main.names


def token_if_received(cls: type) -> str | None:
    return _received[cls].token if cls in _received else None


@contextlib.contextmanager
def loading(into_main: bool = False, refresh: bool = True, shared: Collection[str] = ()) -> Iterator[None]:
    """Around unpickling. The script's functions get globals of their own, in which the names in `shared`
    have the worker's values; or, with `into_main`, the worker's globals, which keep their values.
    Without `refresh`, the pickle is known to bring no change."""
    load = _Load(_main if into_main else _Scope(), refresh)
    scope, kept = load.scope, dict(load.scope.names)
    token = _load.set(load)
    try:
        yield
    finally:
        _load.reset(token)
        scope.names.update(kept)
    if into_main or load.defines or load.others:
        skipped = {*kept, "__builtins__"}  # cloudpickle adds the worker's own, which are slow to summarize.
        arrived = {name: summarize(value) for name, value in scope.names.items() if name not in skipped}
        scope.arrived |= arrived
        for other in load.others:
            other.names.update(_changes(other.names, other.arrived, scope.names, arrived))
    scope.names.update({name: _main.names[name] for name in shared if name in _main.names})


def _current() -> _Load:
    return _load.get(None) or _Load(_Scope(), True)


def _changes(
    current: Collection[str], known: dict[str, bytes], values: dict[str, Any], arrived: dict[str, bytes]
) -> dict[str, Any]:
    """Those of `values` that are new, or are not as they came last time. `known` is brought up to date."""
    changed = [name for name, each in arrived.items() if name not in current or known.get(name, each) != each]
    known |= arrived
    return {name: values[name] for name in changed}


def _script_globals(first: dict[str, Any]) -> dict[str, Any]:
    names = _current().scope.names
    names.update(first)
    return names


def _define(token: str, is_member: bool, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    if (cls := _classes.get(token)) is None:
        cls = _classes[token] = make(*arguments)
        _received[cls] = _Received(token, _current().scope, None)
        if is_member:
            _members[cls.__name__] = cls
    return cls


def _merge(set_state: Callable[[type, Any], Any], overwrite: bool, cls: type, state: Any) -> None:
    attributes, rest = state
    load, received = _current(), _received[cls]
    if received.arrived is None or overwrite:
        received.arrived = {name: summarize(value) for name, value in attributes.items()}
        received.scope, load.defines = load.scope, True
        set_state(cls, state)
    elif load.refresh:
        arrived = {name: summarize(value) for name, value in attributes.items()}
        set_state(cls, (_changes(vars(cls), received.arrived, attributes, arrived), rest))
        if received.scope is not load.scope:
            load.others.append(received.scope)
