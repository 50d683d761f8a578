"""Saves iterators over a dict's values. pickle would list what is left, and so miss later changes."""

import functools
import gc
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

#: For each type of iterator: whether it gives items, and whether it runs backwards.
_KINDS: dict[type, tuple[bool, bool]] = {
    type(start(view({}))): (view is dict.items, start is reversed)
    for view in (dict.values, dict.items)
    for start in (iter, reversed)
}
_ORDERED: type = type(iter(OrderedDict()))


def is_over_dict(kind: type) -> bool:
    return kind in _KINDS or kind is _ORDERED


def reduce(iterator: Any, is_held: Callable[[Any], bool]) -> Any:
    """`is_held` tells whether the env reaches an object. A dict that it does not reach cannot change."""
    source = next((x for x in gc.get_referents(iterator) if isinstance(x, dict) and is_held(x)), None)
    if source is None:
        return NotImplemented
    if type(iterator) is _ORDERED:
        raise TypeError("it runs over an OrderedDict that the env holds too")
    gives_items, is_reversed = _KINDS[type(iterator)]
    keys = [*dict.keys(source)][:: -1 if is_reversed else 1][len(source) - operator.length_hint(iterator) :]
    values = map(functools.partial(dict.__getitem__, source), keys)
    return (zip(keys, values, strict=True) if gives_items else values).__reduce__()
