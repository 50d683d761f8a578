"""RolloutCollector: fixed-length rollouts, written in place."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from shmvec.errors import UsageError
from shmvec.rollouts.builder import RolloutBuilder, Start
from shmvec.rollouts.data import Rollout
from shmvec.rollouts.rings import RingCache
from shmvec.rollouts.turns import Group
from shmvec.stepping.pool import EnvOwner
from shmvec.stepping.results import ALL, SCRATCH
from shmvec.stepping.stepper import Stepper
from shmvec.workers.gate import exclusive
from shmvec.workers.options import PoolOptions, check_integer
from shmvec.workers.protocol import MOST_SLOTS

if TYPE_CHECKING:
    from shmvec.rollouts.normalizer import Normalizer, Scaling


class RolloutCollector(EnvOwner):
    """Runs a policy in this process on envs in workers, `horizon` steps at a time.

    The constructor resets the envs. Episodes run on from one rollout to the next.

    Args:
        env_fns: A function for each of the N envs, which builds it in a worker.
        horizon: T, the steps that each env takes in a rollout.
        seed: An integer gives env i `seed + i`, and a list has an entry for each env. None seeds nothing.
        groups: From 1 to N. With several, the policy acts for one group while the others step. Env i is in
            group `i % groups`.
        context: The default for `collect`: whether the policy also gets a `PolicyContext`.
        normalizer: A `Normalizer` to update and apply, or None. The attribute may be replaced between
            rollouts.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.

    Attributes:
        num_envs: N.
        observation_space, action_space: Those of one env, before normalisation.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        horizon: int,
        *,
        seed: Any = None,
        groups: int = 1,
        context: bool = False,
        normalizer: "Normalizer | None" = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        self.horizon = check_integer("horizon", horizon, 1, MOST_SLOTS - 1)
        self.groups = check_integer("groups", groups, 1)
        self.normalizer, self._context = normalizer, context
        self._stepper = stepper = Stepper(env_fns, options, lend=False)
        self._gate, self._rings = stepper.gate, RingCache(stepper, self.horizon)
        # It changes by single assignments, so an interrupt never leaves it half updated.
        self._state: Start | RolloutBuilder | None = None
        #: A rollout until `collect` returns it. An interrupt can still come while the lock is released.
        self._finished: Rollout | None = None
        self.num_envs = stepper.num_envs
        self.observation_space, self.action_space = stepper.specs[0][:2]
        try:
            check_integer("groups", groups, 1, self.num_envs)
            self._groups = [self._group(slice(first, None, groups)) for first in range(groups)]
            self._scaling()
            self.reset(seed)
        except BaseException:
            self.close()
            raise

    def collect(self, policy: Callable[..., Any], *, context: bool | None = None) -> Rollout:
        """Take `horizon` steps in every env, and return them as a `Rollout`.

        If the policy raises or an interrupt comes, no step is lost: the next call goes on with the same
        rollout. Call `reset` first if the weights have changed since.

        Args:
            policy: `policy(obs)` gets a copy of the observations [n, ...] of one group. It returns actions,
                or `(actions, {name: array})`, as arrays, lists or tensors with n rows. The extras must keep
                their names and shapes throughout a rollout. It must not call `collect`, `reset` or `close`.
            context: Whether the call is `policy(obs, ctx)`, with a `PolicyContext`. None takes the
                constructor's.
        """
        if not callable(policy):
            raise TypeError(f"policy must be a function from observations to actions, not {policy!r}")
        rollout = self._collect(policy, self._context if context is None else context)
        self._finished = None  # Python runs no signal handler from the return above to the one below.
        return rollout

    @exclusive
    def _collect(self, policy: Callable[..., Any], context: bool) -> Rollout:
        if self._finished is not None:
            return self._finished
        builder = self._builder()
        for turn in builder.turns_left():
            obs = builder.observe(turn)
            output = policy(obs, builder.context(turn)) if context else policy(obs)
            if self._state is not builder:
                raise UsageError("the policy must not call its collector's collect, reset or close")
            builder.send(turn, output)
        self._finished, self._state = builder.finish()
        return self._finished

    @exclusive
    def reset(self, seed: Any = None, options: Any = None) -> None:
        """Begin a new episode in every env, and drop any unfinished rollout.

        Args:
            seed: An integer gives env i `seed + i`, and a list has an entry for each env. None seeds nothing.
            options: One dict for each env's `reset`, or a list with an entry for each env.
        """
        stepper = self._stepper
        stepper.check_reset(seed, options, None)
        self._state = self._finished = None  # First, since `settle` drops what a rollout's steps have sent.
        stepper.group.settle()
        ticket = stepper.prepare_reset(seed, options, into=stepper.scratch)
        stepper.group.send(ticket)
        stepper.wait(ticket)
        self._state = Start.after_reset(stepper, stepper.reader.read(SCRATCH, ALL)[0])

    def close(self) -> None:
        """Close the envs, each within `close_timeout`, and end the workers. Rollouts stay valid."""
        try:
            super().close()
        finally:
            if self._stepper.closed:
                self._state = self._finished = None
                self._rings.clear()

    def _group(self, envs: slice) -> Group:
        env_ids = np.arange(self.num_envs)[envs]
        return Group(envs, env_ids, None if self.groups == 1 else self._stepper.select(env_ids))

    def _scaling(self) -> "Scaling | None":
        if self.normalizer is None:
            return None
        from shmvec.rollouts.normalizer import Scaling  # It loads numba.

        return Scaling(self.normalizer, self._stepper.obs_tree)

    def _builder(self) -> RolloutBuilder:
        if self._state is None:
            raise UsageError("the last reset was cut short; call reset again")
        if isinstance(self._state, Start):
            self._state = RolloutBuilder(
                self._stepper, self._groups, self._rings.take(self._groups), self._state, self._scaling()
            )
        return self._state
