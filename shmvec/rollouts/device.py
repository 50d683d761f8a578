"""The torch device on which a policy gets its observations and leaves its extras, and torch's grad mode."""

import contextlib
import sys
from typing import Any

from shmvec.buffers.tree import Array


def has_grad() -> bool:
    """False inside `torch.no_grad()`. That mode is one thread's, so it is carried to where a policy runs."""
    return (torch := sys.modules.get("torch")) is None or torch.is_grad_enabled()


def grad_mode(enabled: bool) -> Any:
    torch = sys.modules.get("torch")
    return contextlib.nullcontext() if torch is None or enabled else torch.no_grad()


class Device:
    def __init__(self, device: Any) -> None:
        try:
            import torch
        except ImportError as error:
            raise ImportError("device= gives the policy torch tensors; install torch") from error
        self._torch = torch
        try:
            self._device = torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"device must be a torch device that is there, not {device!r}: {reason}"
            ) from None

    def upload(self, array: Array) -> Any:
        """A new tensor. An array of objects stays as it is."""
        if array.dtype.kind == "O":
            return array
        with self._torch.inference_mode(False):  # A learner cannot take gradients through such tensors.
            return self._torch.tensor(array, device=self._device)

    def move(self, tensor: Any) -> Any:
        return tensor.detach().to(self._device)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        with self._torch.inference_mode(False):
            return self._torch.zeros(shape, dtype=dtype, device=self._device)

    def promoted(self, *tensors: Any) -> list[Any]:
        """Two tensors in the dtype that holds both."""
        dtype = self._torch.promote_types(*(tensor.dtype for tensor in tensors))
        with self._torch.inference_mode(False):
            return [tensor.to(dtype) for tensor in tensors]
