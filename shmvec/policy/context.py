"""Calls a policy that takes a `PolicyContext` after its observations."""

from typing import Any

from shmvec.policy.tensors import forward, is_torch_module
from shmvec.policy.torch_policies import TorchPolicy


def check_takes_context(policy: Any) -> None:
    if isinstance(policy, TorchPolicy):
        raise TypeError(
            "with context=True a policy is called as policy(obs, ctx), but what torch_policy returns takes "
            "no context and applies no action mask; call the module from a policy of your own"
        )


def call_with_context(policy: Any, obs: Any, context: Any, *, keep_integers: bool = False) -> Any:
    """`policy(obs, context)`. A torch module gets `obs` as from `forward`, and the context as it is."""
    if is_torch_module(policy):
        return forward(policy, obs, context, keep_integers=keep_integers)
    return policy(obs, context)
