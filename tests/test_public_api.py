"""Pins what users may rely on. `python -m tests.test_public_api` prints the current list."""

import argparse
import dataclasses
import functools
import importlib
import inspect
import re

import shmvec
from shmvec.cli.main import COMMANDS
from shmvec.workers.options import Options
from tests.support import ROOT

# Only shmvec calls these: users get the instances of the last five classes from methods.
INTERNAL = {
    "CompiledEnv": {"make_block", "default_workers"},
    "AgentVecEnv": {"__init__"},
    "AgentVectorEnv": {"__init__"},
    "EpisodeRecord": {"__init__"},
    "RemoteWorker": {"__init__"},
    "Worker": {"__init__", "stop"},
}


def signature(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name[0] != "_"]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r" at 0x\w+|(?<=<class 'shmvec)[\w.]+(?=\.)", "", str(bare))  # Modules are private.


def public_members(cls):
    """The methods and properties that shmvec defines for the class, by name."""
    ours = {member for base in cls.__mro__ if base.__module__.startswith("shmvec") for member in vars(base)}
    for member in sorted(ours - INTERNAL.get(cls.__name__, set())):
        value = getattr(cls, member, None)
        is_public = member[0] != "_" or member in ("__init__", "__call__")
        if is_public and (callable(value) or isinstance(value, property | functools.cached_property)):
            yield member, value


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("shmvec")]
    bases = [base for base in cls.__mro__[1:-1] if base not in ours or base.__name__ in shmvec.__all__]
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    if hasattr(cls, "_fields") or dataclasses.is_dataclass(cls):
        fields = [each for each in inspect.signature(cls).parameters if each[0] != "_"]
        yield f"{name} fields: {', '.join(fields)}"
    for member, value in public_members(cls):
        yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def public_api():
    for name in shmvec.__all__:
        value = getattr(shmvec, name)
        yield from members(name, value) if inspect.isclass(value) else [name + signature(value)]
    for field in dataclasses.fields(Options):
        yield f"option {field.name}={field.default!r}"
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"shmvec.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            yield f"shmvec {command} {' '.join(action.option_strings) or action.dest.upper()}"


def test_names_and_signatures_are_as_pinned():
    assert list(public_api()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_the_api_page_lists_every_name():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in shmvec.__all__ if f"`{name}`" not in page] == []


if __name__ == "__main__":
    print(*public_api(), sep="\n")
