"""A policy as it is at one moment, from which any worker can make fresh copies cheaply.

Pickling alone will not do. It sends an imported function by name, so a worker would read its own,
untrained, copy of that module's globals. And it is too slow to repeat for each episode. So a snapshot
has three parts:

- code: the functions, classes and modules that the policy refers to. A worker loads them once.
- data: the policy, the value of each variable that the code reads, and the generators among those.
- weights: the bytes of arrays and tensors, to which both refer.
"""

import contextlib
import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import Space

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.buffers.tree import Array
from shmvec.ownership import is_library
from shmvec.pickling.codec import WorkerCodec
from shmvec.policy.generators import is_generator, reseed
from shmvec.policy.jax_values import JITTED_TYPE, is_random_key
from shmvec.policy.overlap import keeping_views
from shmvec.policy.pickling import PolicyPickler, reduce_torch, same
from shmvec.policy.referenced_variables import CODE, Variable, all_variables, is_library_class
from shmvec.policy.scalar_state import read_scalars
from shmvec.policy.staleness import cached_weights, is_own_cache, random_keys, refresh_traces, warn_stale
from shmvec.policy.submodules import FindsSubmodules
from shmvec.policy.watch import Watch
from shmvec.policy.weights import find_weights, is_immutable

_CODE, _WEIGHTS = range(2)
_tables: ContextVar[tuple[Sequence[Any], Sequence[Array]]] = ContextVar("tables")  # While unpickling.


class Code(NamedTuple):
    objects: list[Any]  #: Functions, classes and modules.
    variables: list[Variable]


class Snapshot(NamedTuple):
    code: Code
    #: The pickled code, the pickled data, and the weights, which are the policy's own arrays and not copies.
    contents: tuple[bytes, bytes, list[Any]]
    libraries: list[str]  #: The installed modules that it refers to.
    unsynced: dict[str, Any]  #: By name: JAX keys, and the arrays in the caches of its functions.


def take_snapshot(policy: Any) -> Snapshot:
    """Raises TypeError if the policy cannot be pickled."""
    weights = _Weights()
    try:
        data = _pickle_data(policy, weights)
        code, file = Code(data.code, data.variables), io.BytesIO()
        _CodePickler(file, weights).dump(code)
    except (TypeError, ValueError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"the policy cannot be sent to the workers: {error}. It goes with all that it refers to, so "
            "let it refer to the network alone, not to a trainer, a pool or an open file"
        ) from error
    for name, weight in data.cached.items():
        if is_tensor(weight) and weight.requires_grad:
            raise TypeError(
                f"the policy gets trainable weights from the cached function {name.partition('(')[0]}, which "
                "each worker would run again, and so miss your training; call it once, and let the policy "
                "hold that"
            )
    homes = {each.__name__ if isinstance(each, ModuleType) else each.__module__ for each in data.code}
    libraries = sorted(filter(is_library, homes | weights.libraries))
    contents = file.getvalue(), data.file.getvalue(), keeping_views(weights.arrays)
    held = {"": policy} | {variable.name: variable.get() for variable in data.variables}
    return Snapshot(code, contents, libraries, data.cached | (random_keys(held) if data.has_keys else {}))


class Copier:
    """A worker's side of one snapshot. It lends the same copy for as long as episodes leave it unchanged."""

    def __init__(
        self, read: Callable[[], tuple[bytes, bytes, Sequence[Array]]], code: Code | None, once: bool
    ) -> None:
        """`read()` gives a new copy of the snapshot's contents. `code` is for the process that took it.

        If it will lend only `once`, it saves the cost of watching that copy.
        """
        self._read, (self._code, self._variables) = read, code or _load_code(*read())
        self._first: list[Any] | None = self._load()
        self._watch = None if once else Watch(self._first, self._code)
        self._has_jit = any(getattr(each, "__name__", None) == JITTED_TYPE for each in self._code)
        self._attributes = [(each, set(vars(each))) for each in self._code if _is_own_code(each)]

    @contextlib.contextmanager
    def lend(self, seed_of: Callable[[int], int]) -> Iterator[Any]:
        """A fresh copy of the policy, whose generator i has the seed `seed_of(i)`. Inside the `with`, the
        variables that its code reads hold copies too, so that nothing outlasts the episode."""
        first, self._first = self._first, None
        policy, *values, generators = first or self._load()
        for index, generator in enumerate(generators):
            reseed(generator, seed_of(index))
        before = [variable.get() for variable in self._variables]
        try:
            for variable, value in zip(self._variables, values, strict=True):
                variable.set(value)
            if self._has_jit:
                refresh_traces(policy)
            yield policy
        finally:
            for variable, value in zip(self._variables, before, strict=True):
                variable.set(value)
            for owner, names in self._attributes:  # Those that the episode gave to a function or a class.
                for name in vars(owner).keys() - names:
                    delattr(owner, name)
            if self._has_jit:  # A trace may hold the episode's values, and be shared with the caller's code.
                refresh_traces(policy)
        if first and self._watch and self._watch.unchanged():
            self._first = first

    def _load(self) -> list[Any]:
        _, data, weights = self._read()
        with _unpickling(self._code, weights):
            load = pickle.Unpickler(io.BytesIO(data)).load
            return [load() for _ in range(len(self._variables) + 2)]


def _load_code(pickled_code: bytes, data: bytes, weights: Sequence[Array]) -> Code:
    with _unpickling((), weights):
        code: Code = WorkerCodec().loads(pickled_code)
    return code


def _is_own_code(code: Any) -> bool:
    if isinstance(code, type):
        return not is_library_class(code)
    return not (isinstance(code, ModuleType) or is_library(code.__module__))


@contextlib.contextmanager
def _unpickling(code: Sequence[Any], weights: Sequence[Array]) -> Iterator[None]:
    token = _tables.set((code, weights))
    try:
        yield
    finally:
        _tables.reset(token)


def _entry(table: int, index: int) -> Any:
    return _tables.get()[table][index]


def _tensor(index: int, dtype: str, parameter: bool, grad: bool, attributes: dict[str, Any]) -> Any:
    import torch

    tensor = torch.from_numpy(_entry(_WEIGHTS, index)).to(getattr(torch, dtype))
    tensor = torch.nn.Parameter(tensor, grad) if parameter else tensor.requires_grad_(grad)
    vars(tensor).update(attributes)
    return tensor


class _Weights:
    """Gathers arrays and tensors, each once. Tensors arrive on the CPU, without their gradients."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.libraries: set[str] = set()
        self._seen: dict[int, tuple[Any, Any]] = {}  # The value is kept so that its id stays its own.
        torch = sys.modules.get("torch")
        self._tensor_types: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter) if torch else ()

    def reduce(self, value: Any) -> Any:
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        index = len(self.arrays)
        reduced: Any
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            array, reduced = value, (_entry, (_WEIGHTS, index))
        elif type(value) in self._tensor_types and _is_dense(value):
            self.libraries.add("torch")
            array, dtype = as_array(value), str(value.dtype).removeprefix("torch.")
            parameter = type(value) is self._tensor_types[1]
            reduced = _tensor, (index, dtype, parameter, value.requires_grad, vars(value))
        else:
            return reduce_torch(value)
        self.arrays.append(array)
        self._seen[id(value)] = value, reduced
        return reduced


def _is_dense(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not (tensor.is_quantized or tensor.is_meta)


class _CodePickler(PolicyPickler, FindsSubmodules):
    overwrites_classes = True  # The variables that go with the code belong to its functions as they are now.

    def __init__(self, file: io.BytesIO, weights: _Weights) -> None:
        super().__init__(file)
        self._weights = weights

    def reducer_override(self, value: Any) -> Any:
        reduced = self._weights.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class _DataPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes code as a reference into `code`, and notes the generators that it meets."""

    def __init__(self, weights: _Weights) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.code: list[Any] = []
        self.variables: list[Variable] = []
        self.generators: list[Any] = []
        self._weights = weights
        self.cached: dict[str, Any] = {}  #: A cached function goes by name, so workers do not get these.
        self.has_keys = False
        self._of_spaces: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is OrderedDict and not (value or vars(value)):  # Each torch module has a dozen.
            return OrderedDict, ()
        if value is _entry or value is same:
            return NotImplemented
        if (reduced := self._weights.reduce(value)) is not NotImplemented:
            return reduced
        if isinstance(value, CODE):
            self.code.append(value)
            return _entry, (_CODE, len(self.code) - 1)
        if is_own_cache(value):
            self.cached |= cached_weights(value)
        self.has_keys |= is_random_key(value)
        if is_generator(value) and id(value) not in self._of_spaces:
            self.generators.append(value)
            if isinstance(value, Space):  # It makes its generator on first use, which must change nothing.
                self._of_spaces.add(id(value._np_random))
        return NotImplemented


def _pickle_data(policy: Any, weights: _Weights) -> _DataPickler:
    """The policy, the value of each referenced variable, and the generators among all that.

    A variable that cannot be pickled and holds no writable weights, such as a module's lock, is left to the
    worker's own import. A failure spoils the pickler, so that means starting over.
    """
    left_out: set[Variable] = set()
    while True:
        pickler, seen = _DataPickler(weights), set(left_out)
        pickler.dump(policy)
        for variable, value in all_variables(pickler.code):  # Pickling a value adds to the code.
            if variable in seen:
                continue
            seen.add(variable)
            try:
                pickler.dump(value)
            except Exception as error:
                arrays = find_weights(value).values()
                if not all(map(is_immutable, arrays)):
                    raise TypeError(f"{error}, in its variable {variable.name!r}") from error
                if arrays or read_scalars(value):
                    problem = f"cannot be pickled ({error}), so each worker uses its own import of it"
                    warn_stale(
                        [variable.name], problem, "keep the values that the policy reads apart from it"
                    )
                left_out.add(variable)
                break
            pickler.variables.append(variable)
        else:
            pickler.dump(list(pickler.generators))
            return pickler
