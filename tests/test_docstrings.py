"""Every public name explains itself where an editor shows it."""

import inspect
import re

import pytest

import shmvec
from shmvec.workers.options import PoolOptions
from tests.test_public_api import public_members


def faults(name, doc, parameters):
    """What is wrong with a docstring. Each parameter needs an indented entry, `a: text` or `a, b: text`."""
    doc = inspect.cleandoc(doc or "")
    if not doc or doc.startswith(f"{name}("):  # Dataclasses and named tuples generate the latter.
        yield f"{name} has no docstring"
    if re.search(r"\w\.md\b", doc):
        yield f"{name} points to a page in place of the facts"
    entries = re.findall(r"^    ([*\w]+(?:, [*\w]+)*): ", doc.partition("\nReturns:")[0], re.MULTILINE)
    described = set(re.findall(r"\w+", " ".join(entries)))
    for parameter in parameters:
        if parameter not in {"self", *described}:
            yield f"{name} does not describe {parameter}"


def parameters_of(value):
    return list(inspect.signature(value).parameters) if callable(value) else []


def class_faults(name, cls):
    """A constructor's arguments, and a named tuple's fields, are described in the class's docstring."""
    members = dict(public_members(cls))
    arguments = [*parameters_of(members.pop("__init__", None)), *getattr(cls, "_fields", ())]
    yield from faults(name, cls.__doc__, arguments)
    for member, value in members.items():
        yield from faults(f"{name}.{member}", value.__doc__, parameters_of(value))


@pytest.mark.parametrize("name", shmvec.__all__)
def test_a_public_name_describes_itself_and_every_parameter(name):
    value = getattr(shmvec, name)
    found = (
        class_faults(name, value)
        if inspect.isclass(value)
        else faults(name, value.__doc__, parameters_of(value))
    )
    assert list(found) == []


def test_every_option_is_described():
    assert list(faults("PoolOptions", PoolOptions.__doc__, PoolOptions.__optional_keys__)) == []


def test_a_missing_docstring_or_parameter_is_found():
    assert list(faults("f", None, [])) == ["f has no docstring"]
    doc = "Mentions b.\n\nArgs:\n    a, *rest: Text.\n\nReturns:\n    b: Text."
    assert list(faults("f", doc, ["a", "rest", "b"])) == ["f does not describe b"]
