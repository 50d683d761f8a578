"""A policy as it is at one moment, from which any worker can make fresh copies cheaply.

Pickling alone will not do. It sends an imported function by name, so a worker would read its own,
untrained, copy of that module's globals. And it is too slow to repeat for each episode. So a snapshot
has three parts, in one segment:

- code: the functions, classes and modules in reach. A worker loads them once for each version.
- data: the policy, the value of each variable that the code reads, and the generators among those.
- weights: the bytes of arrays and tensors, to which both refer.
"""

import contextlib
import functools
import gc
import io
import itertools
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Self

import cloudpickle
import numpy as np
from gymnasium import Space

from shmvec.collect.policies.overlap import keeping_views
from shmvec.collect.policies.reach import CODE, Variable, all_variables, is_library
from shmvec.collect.policies.tensors import reduce_module
from shmvec.collect.policies.watch import Watch
from shmvec.collect.policies.weights import find_weights
from shmvec.collect.randomness import Streams, is_generator, reseed
from shmvec.collect.shared import SharedBuffers, pickle_apart, unpickle_apart
from shmvec.engine.session import Session
from shmvec.ipc.descriptors import Descriptor
from shmvec.layout.actions import as_array, is_tensor
from shmvec.layout.tree import Array
from shmvec.pickling.codec import RequestPickler, WorkerCodec

_CODE, _WEIGHTS = range(2)
_tables: ContextVar[tuple[Sequence[Any], Sequence[Array]]] = ContextVar("tables")  # While unpickling.
_versions = itertools.count()
_CachedFunction = type(functools.cache(len))


class Snapshot:
    """Pass it to a task as an argument, and `descriptor` as the task's first descriptor."""

    def __init__(self, policy: Any) -> None:
        weights = _Weights()
        try:
            data = _pickle_data(policy, weights)
            self._code: tuple[list[Any], list[Variable]] | None = data.code, data.variables
            code = io.BytesIO()
            _CodePickler(code, weights).dump(self._code)
        except _CachedWeightsError as error:
            raise TypeError(str(error)) from None
        except (TypeError, ValueError, AttributeError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(
                f"the policy cannot be sent to the workers: {error}. It goes with all that it refers to, so "
                "let it refer to the network alone, not to a trainer, a pool or an open file"
            ) from error
        parts = [code.getvalue(), data.file.getvalue(), *pickle_apart(keeping_views(weights.arrays))]
        shared = SharedBuffers.write(parts, "the policy")
        self.descriptor: Descriptor = shared.descriptor
        self._spans, self._version = shared.spans, next(_versions)
        homes = {each.__name__ if isinstance(each, ModuleType) else each.__module__ for each in data.code}
        #: Installed modules that a worker needs, and may take long to import.
        self.libraries = sorted(filter(is_library, homes | weights.libraries))

    def __getstate__(self) -> dict[str, Any]:
        return {"_spans": self._spans, "_version": self._version, "_code": None}

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # A worker in the caller's process shares the code: loading it would redefine classes.

    def copy(self, session: Session, streams: Streams) -> contextlib.AbstractContextManager[Any]:
        """A fresh copy of the policy, with its generators seeded from `streams`. Inside the `with`, the
        variables that its code reads hold copies too, so that nothing outlasts the episode."""
        copiers: dict[int, _Copier] = session.state.setdefault(Snapshot, {})
        if self._version not in copiers:
            copiers.clear()
            copiers[self._version] = _Copier(SharedBuffers(session.descriptors[0], self._spans), self._code)
        return copiers[self._version].lend(streams)


class _Copier:
    """A worker's side of one snapshot. It lends the same copy for as long as episodes leave it unchanged."""

    def __init__(self, shared: SharedBuffers, code: tuple[list[Any], list[Variable]] | None) -> None:
        if code is None:
            pickled, _, *weights = shared.copies()
            with _unpickling((), unpickle_apart(weights)):
                code = WorkerCodec().loads(bytes(pickled))
        self._shared, self._code, self._variables = shared, code[0], code[1]
        self._first: list[Any] | None = self._load()
        self._watch = Watch(self._first, self._code)
        own = (
            each for each in self._code if not (isinstance(each, ModuleType) or is_library(each.__module__))
        )
        self._attributes = [(each, set(vars(each))) for each in own]

    @contextlib.contextmanager
    def lend(self, streams: Streams) -> Iterator[Any]:
        first, self._first = self._first, None
        policy, *values, generators = first or self._load()
        for index, generator in enumerate(generators):
            reseed(generator, streams.seed_of("policy", index))
        before = [variable.get() for variable in self._variables]
        try:
            for variable, value in zip(self._variables, values, strict=True):
                variable.set(value)
            yield policy
        finally:
            for variable, value in zip(self._variables, before, strict=True):
                variable.set(value)
            for owner, names in self._attributes:  # Those that the episode gave to a function or a class.
                for name in vars(owner).keys() - names:
                    delattr(owner, name)
        if first and self._watch.unchanged():
            self._first = first

    def _load(self) -> list[Any]:
        _, data, *weights = self._shared.copies()
        with _unpickling(self._code, unpickle_apart(weights)):
            load = pickle.Unpickler(io.BytesIO(data)).load
            return [load() for _ in range(len(self._variables) + 2)]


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
            return reduce_module(value)
        self.arrays.append(array)
        self._seen[id(value)] = value, reduced
        return reduced


def _is_dense(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not (tensor.is_quantized or tensor.is_meta)


class _CodePickler(RequestPickler):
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
        self._of_spaces: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        if value is _entry:
            return NotImplemented
        if isinstance(value, CODE):
            self.code.append(value)
            return _entry, (_CODE, len(self.code) - 1)
        if type(value) is _CachedFunction:
            _check_cache(value)
        if is_generator(value) and id(value) not in self._of_spaces:
            self.generators.append(value)
            if isinstance(value, Space):  # It makes its generator on first use, which must change nothing.
                self._of_spaces.add(id(value._np_random))
        return self._weights.reduce(value)


def _check_cache(function: Any) -> None:
    """A cached function goes by name, so each worker would fill a cache of its own, with a new network."""
    if is_library(function.__module__):
        return
    weights = find_weights(gc.get_referents(function)).values()
    if any(is_tensor(weight) and weight.requires_grad for weight in weights):
        raise _CachedWeightsError(
            f"the policy gets trainable weights from the cached function {function.__name__}, which each "
            "worker would run again, and so miss your training; call it once, and let the policy hold that"
        )


class _CachedWeightsError(Exception):
    """Of its own type, so that it is not taken for a value that merely cannot be pickled."""


def _pickle_data(policy: Any, weights: _Weights) -> _DataPickler:
    """The policy, the value of each variable in reach, and the generators among all that.

    A variable that cannot be pickled and holds no weights, such as a module's lock, is left to the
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
            except _CachedWeightsError:
                raise
            except Exception as error:
                if find_weights(value):
                    raise TypeError(f"{error}, in its variable {variable.name!r}") from error
                left_out.add(variable)
                break
            pickler.variables.append(variable)
        else:
            pickler.dump(list(pickler.generators))
            return pickler
