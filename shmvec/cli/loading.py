"""The one way in which the commands name envs: ENV, `--env-kwargs` and `--env-wrapper`."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import gymnasium as gym

from shmvec.bench.host import HostError
from shmvec.cli.arguments import BadUsage
from shmvec.cli.literals import parse_keywords
from shmvec.cli.names import Found, absolute, find_env, find_wrapper, suggestion
from shmvec.envs.block import BlockFactory
from shmvec.envs.index import build_as, env_index
from shmvec.errors import ShmvecError, UsageError
from shmvec.workers.factories import Factory, common_block_factory

T = TypeVar("T")

_OF_MAKE = "max_episode_steps", "disable_env_checker", "autoreset", "apply_api_compatibility"
_built_here = itertools.count()


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the env").add_argument
    add(
        "env",
        metavar="ENV",
        help="a Gymnasium id (CartPole-v1), module:factory or path/to/file.py:factory; the factory returns "
        "an env, or a list of factories",
    )
    add(
        "--env-kwargs",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY:VALUE",
        help="keyword arguments for ENV. A value is a Python or JSON literal, inf, nan or dict(a=1). Any "
        "other word is a string, with ~/ expanded. Code such as 2**10 or np.pi is refused, and so are yes, "
        "no, on, off and none; for text, quote twice: \"mode:'off'\"",
    )
    add(
        "--env-wrapper",
        nargs="+",
        action="append",
        default=[],
        metavar=("WRAPPER", "KEY:VALUE"),
        help="a class or function that takes the env, as module.Wrapper, module:Wrapper or file.py:Wrapper, "
        "and its keywords: gymnasium.wrappers.FrameStackObservation stack_size:4. Repeat it for each "
        "wrapper, innermost first. Compiled and batched envs take none",
    )


@dataclass(frozen=True)
class Call:
    """Calls what `name` stands for. Only the name is pickled: each process imports for itself."""

    find: Callable[[str], Found]
    name: str
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def found(self) -> Found:
        return self.find(self.name)

    def __call__(self, *args: Any) -> Any:
        try:
            return self.found.value(*args, **copy.deepcopy(self.kwargs))
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            missing = " ".join(str(error).split())
            raise ShmvecError(f"{self.name} needs a package that is missing: {missing}") from error


class ReturnedList(ShmvecError):
    """What was taken for an env's factory returned a list."""


@dataclass(frozen=True)
class EnvFactory:
    make: Factory
    wrappers: Sequence[Call]

    def __call__(self) -> Any:
        try:
            index = env_index()
        except UsageError:  # No pool is building it, but a command or a peer.
            index = next(_built_here)
        return build_as(index, self._build)

    def _build(self) -> Any:
        if isinstance(env := self.make(), list | tuple):
            raise ReturnedList("a factory in the list returned a list; each must build one env")
        for wrapper in self.wrappers:
            if (env := wrapper(env)) is None:
                raise ShmvecError(f"the wrapper {wrapper.name} returned None; it must return the env")
        return env


@dataclass(frozen=True)
class NamedEnvs:
    call: Call
    wrappers: Sequence[Call]
    #: One factory for any number of envs, or one for each env. Compiled and batched ones are not wrapped.
    factories: Sequence[Factory]
    listed: int | None = None  #: The length of the list, if that is what was named.

    @property
    def limit(self) -> int | None:
        """The most envs that there can be."""
        return None if isinstance(self.factories[0], BlockFactory) else self.listed

    def count(self, wanted: int | None, flag: str = "--num-envs") -> int | None:
        """How many envs to use: by default, all of a list."""
        if wanted and self.limit and wanted > self.limit:
            raise BadUsage(f"{flag} {wanted} is more than the {self.limit} factories of {self.call.name}")
        return wanted or self.limit

    def as_list(self) -> NamedEnvs:
        """Call ENV here, for its list of factories."""
        return self.with_list(self.call())

    def with_list(self, given: Any) -> NamedEnvs:
        name = self.call.name
        if not isinstance(given, list | tuple):
            getattr(given, "close", lambda: None)()
            raise BadUsage(f"{name} returns no list of factories, so --num-envs is required")
        if not given or not all(map(callable, given)):
            what = (
                f"holds a {type(next(x for x in given if not callable(x))).__name__}" if given else "is empty"
            )
            raise ShmvecError(f"the list of {name} {what}; it must hold functions that each build an env")
        return dataclasses.replace(self, factories=_factories(given, self.wrappers), listed=len(given))


def run_on_envs(args: argparse.Namespace, command: Callable[[argparse.Namespace, NamedEnvs], T]) -> T:
    """`command(args, envs)` for the envs that the arguments name.

    Only a call tells whether a function builds an env or a list, and no env is to be built in this process.
    So it is taken for a factory, and if the command's first build shows otherwise, the command starts over.
    """
    envs = load(args.env, args.env_kwargs, args.env_wrapper)
    try:
        return command(args, envs)
    except ShmvecError as error:
        if envs.listed or not returned_list(error):
            raise
    return command(args, envs.as_list())


def env_keys(args: argparse.Namespace) -> dict[str, Any]:
    """How the envs were named, for a command's JSON."""
    return {"env": args.env, "env_kwargs": args.env_kwargs, "env_wrappers": args.env_wrapper}


def returned_list(error: Exception) -> bool:
    return isinstance(error.original if isinstance(error, HostError) else error, ReturnedList)


def load(name: str, keywords: Sequence[str] = (), wrappers: Sequence[Sequence[str]] = ()) -> NamedEnvs:
    """Finds all that is named, and checks the keywords against the signatures. It builds no env."""
    call = Call(find_env, absolute(name), parse_keywords(keywords, "--env-kwargs"))
    calls = [
        Call(find_wrapper, absolute(wrapper), parse_keywords(words, "--env-wrapper"))
        for wrapper, *words in wrappers
    ]
    target: Any = call.found.value
    if isinstance(target, list | tuple):
        if call.kwargs:
            raise BadUsage(f"{call.name} is a list, so it takes no --env-kwargs; name a function")
    elif not isinstance(target, BlockFactory):
        _check_arguments(call, wraps=False)
    for wrapper in calls:
        _check_arguments(wrapper, wraps=True)
    if isinstance(target, list | tuple):
        return NamedEnvs(call, calls, ()).with_list(target)
    if isinstance(target, BlockFactory) and call.kwargs:
        if not hasattr(target, "configured"):
            raise BadUsage(f"{call.name} is batched, so it takes no --env-kwargs; name a function")
        target = target.configured(**call.kwargs)
    return NamedEnvs(call, calls, _factories([target if isinstance(target, BlockFactory) else call], calls))


def _factories(given: Sequence[Any], wrappers: Sequence[Call]) -> list[Any]:
    if not (together := common_block_factory(given)):
        return [EnvFactory(make, wrappers) for make in given]
    if wrappers:
        raise BadUsage("--env-wrapper goes around single envs, but compiled and batched envs step together")
    return [together]


def _check_arguments(call: Call, wraps: bool) -> None:
    """What a signature does not show, the first build does."""
    function, _, _, spec = call.found
    keywords = call.kwargs
    if not callable(function):
        kind = type(function).__name__
        raise ShmvecError(f"{call.name} is of type {kind}; name a function or class that makes an env")
    try:
        if spec is not None:
            if not keywords:
                return
            entry: Any = spec.entry_point
            function = gym.envs.registration.load_env_creator(entry) if isinstance(entry, str) else entry
            keywords = spec.kwargs | {key: x for key, x in keywords.items() if key not in _OF_MAKE}
        # Not through decorators, which may supply arguments, as gin's does.
        signature = inspect.signature(function, follow_wrapped=False)
    except Exception:
        return
    parameters = list(signature.parameters.values())[wraps:]
    known = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        for key in keywords:
            if key not in known:
                takes = f"it takes {', '.join(known) or 'none'}"
                raise ShmvecError(f"{call.name} has no keyword {key!r}{suggestion(key, known)}; {takes}")
    for each in parameters:
        if each.name in known and each.default is each.empty and each.name not in keywords:
            where = "after its name" if wraps else "with --env-kwargs"
            raise ShmvecError(f"{call.name} needs a value for {each.name}; give {each.name}:VALUE {where}")
