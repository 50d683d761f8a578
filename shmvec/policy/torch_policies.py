"""Policies made of torch modules. Nothing here imports torch before the user has."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.buffers.tree import Array
from shmvec.policy.tensors import forward, is_torch_module

Outputs = Literal["probabilities", "logits", "gaussian"]

_SUM_TOLERANCE = 0.02  # Allows for a softmax in bfloat16.


def torch_policy(
    module: Any,
    outputs: Outputs = "probabilities",
    *,
    columns: slice | Sequence[int] | None = None,
    deterministic: bool = False,
) -> Callable[[Any], Any]:
    """A policy of one observation that draws its action from a torch module's outputs, using `np.random`.

    It holds the module itself, and so follows its training. The module runs under `torch.no_grad()`. Outputs
    that are not finite, probabilities that do not sum to 1 and negative deviations are a `ValueError`.

    Args:
        module: Gets a batch of one observation, unscaled, in the dtype of its first float parameter. Signed
            integers stay integers if it has an `nn.Embedding`. A Dict or Tuple observation becomes a dict or
            tuple of tensors. It returns a tensor, or a tuple of them, which counts as their columns side by
            side.
        outputs: "probabilities" or "logits" of the actions 0, 1, ..., for an int action. Or "gaussian": d
            means and then d standard deviations, for an action [d], which is not clipped.
        columns: A slice or a list of the outputs to use, for a module that also gives a value estimate, say.
            None is all.
        deterministic: Take the likeliest action.
    """
    if not is_torch_module(module):
        raise TypeError(f"module must be a torch.nn.Module, not a {type(module).__name__}")
    if outputs not in get_args(Outputs):
        raise ValueError(f"outputs must be one of {get_args(Outputs)}, not {outputs!r}")
    if not isinstance(columns, slice | None):
        chosen = np.asarray(columns)
        if chosen.ndim != 1 or chosen.dtype.kind not in "iu":
            raise ValueError(f"columns must be a slice or a list of integers, not {columns!r}")
        columns = chosen.tolist()
    return TorchPolicy(module, outputs, columns, deterministic)


def as_policy(policy: Any) -> Callable[..., Any]:
    """A function of numpy observations. A bare module gets a tensor, unbatched, and returns the action."""
    return (lambda obs: forward(policy, obs)) if is_torch_module(policy) else policy


class TorchPolicy:
    def __init__(self, module: Any, outputs: Outputs, columns: Any, deterministic: bool) -> None:
        self.module, self.outputs, self.columns, self.deterministic = module, outputs, columns, deterministic

    def __call__(self, obs: Any) -> Any:
        result = forward(self.module, obs, add_batch=True)
        row = np.concatenate([*map(_row, result)]) if isinstance(result, tuple | list) else _row(result)
        if self.columns is not None:
            try:
                row = row[self.columns]
            except IndexError:
                raise ValueError(
                    f"columns is {self.columns}, but the module has {len(row)} outputs"
                ) from None
        if not len(row):
            raise ValueError(f"columns is {self.columns}, which leaves none of the module's outputs")
        return self._continuous(row) if self.outputs == "gaussian" else self._discrete(row)

    def _discrete(self, row: Array) -> int:
        chances: list[float] = row.tolist()  # For a few dozen actions, lists beat arrays.
        if self.outputs == "logits":
            top = max(chances)
            chances = [math.exp(logit - top) for logit in chances]
        edges = list(itertools.accumulate(chances))
        if not math.isfinite(edges[-1]):
            raise ValueError(f"the module's outputs are not finite: {row}")
        if self.outputs == "probabilities" and (min(chances) < 0 or abs(edges[-1] - 1) > _SUM_TOLERANCE):
            raise ValueError(
                f"the module's outputs {row} are not probabilities that sum to 1; end it with a softmax, "
                'choose columns, or pass outputs="logits" or "gaussian"'
            )
        if self.deterministic:
            return chances.index(max(chances))
        return bisect.bisect_right(edges, np.random.random() * edges[-1])

    def _continuous(self, row: Array) -> Array:
        if len(row) % 2:
            raise ValueError(
                f"the module must give a mean and a deviation for each action, not {len(row)} values"
            )
        means, deviations = row.reshape(2, -1)
        if not np.isfinite(row).all():
            raise ValueError(f"the module's outputs are not finite: {row}")
        if self.deterministic:
            return np.array(means)
        if deviations.min() < 0:
            raise ValueError(
                f"the standard deviations {deviations} are negative; pass them through a softplus"
            )
        return np.asarray(means + deviations * np.random.standard_normal(len(means)), row.dtype)


def _row(output: Any) -> Array:
    if not is_tensor(output):
        raise TypeError(f"the module must return a tensor or a tuple of them, not a {type(output).__name__}")
    return as_array(output).reshape(-1)
