"""Owning what the garbage collector cannot free, such as a descriptor's number, under interrupts.

A signal handler can raise after any call and on entering any function, `__del__` included. So
`Owner(os.dup(fd))` may lose the number, and so may a `close` method. But no handler runs inside a chain of
built-in iterators, so here a resource travels through those: from the call that opens it into its holder,
and from there to the call that releases it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")


class Holder(Generic[T]):
    """Holds one resource, and passes it to the built-in `release` once: on `close`, or when collected."""

    close: Callable[[], Any] = staticmethod(lambda: None)  # Until `__init__` has run.
    __del__ = property(attrgetter("close"))

    def __init__(self, release: Callable[[T], Any]) -> None:
        self.held: list[T] = []
        self.close = partial(next, map(release, map(list.pop, filter(None, [self.held]))), None)

    def __reduce__(self) -> NoReturn:
        """A copy would release the resource when it is collected."""
        raise TypeError(f"cannot copy or pickle a {type(self).__name__}, which belongs to a running pool")


def later(function: Callable[..., T], *args: Any) -> Iterator[T]:
    """An iterator whose one item is `function(*args)`, called only as that is drawn."""
    return starmap(function, [args])


def fill(holders: Sequence[Holder[T]], resources: Iterator[T]) -> None:
    """Draw a resource for each holder, from a built-in iterator."""
    list(map(list.append, [holder.held for holder in holders], resources))
