"""The loop in which a policy acts for one group after another, in the caller's process or in a worker."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from shmvec.errors import UsageError
from shmvec.rollouts.builder import RolloutBuilder
from shmvec.rollouts.data import PolicyContext
from shmvec.rollouts.turns import Turn

Policy = Callable[..., Any]

REENTERED = "the policy must not call its collector's collect, reset or close"
CUT_SHORT = "an interrupt cut a step of this rollout short; reset the envs"


class Steps(Protocol):
    """Where the envs of a rollout step."""

    builder: RolloutBuilder
    is_over: bool  #: Whether the collector has finished or dropped the rollout.

    def send(self, turn: Turn, columns: list[Any]) -> None:
        """Begin the group's step. `columns` has its actions for each leaf, and may be the policy's memory."""

    def receive(self, turn: Turn) -> None:
        """Wait for the group's last step, and give it to the builder."""

    def context(self, turn: Turn) -> PolicyContext:
        """That of the observations which the turn has received."""


def take_turns(steps: Steps, turns: Iterable[Turn], policy: Policy, context: bool) -> None:
    """A turn that has not come to its `send` can be taken again."""
    builder, send, receive = steps.builder, steps.send, steps.receive
    outputs, is_array, horizon = builder.outputs, builder.observations.is_array, builder.shape[0]
    for turn in turns:
        if turn.t:
            receive(turn)
            if turn.t == horizon:
                continue
        obs = turn.obs.copy() if is_array else builder.observe(turn)
        output = policy(obs, steps.context(turn)) if context else policy(obs)
        del obs  # So that the next batch, which may be megabytes, can take its memory.
        if steps.is_over:
            raise UsageError(REENTERED)
        send(turn, outputs.store(turn.cell, len(turn.terminated), output))
