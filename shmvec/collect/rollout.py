"""RolloutCollector: fixed-length rollouts, written in place."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec.collect.rollout_builder import Group, RolloutBuilder, Start
from shmvec.collect.rollout_data import Rollout
from shmvec.collect.rollout_rings import RingCache
from shmvec.errors import UsageError
from shmvec.stepping.pool import EnvOwner
from shmvec.stepping.results import ALL, SCRATCH
from shmvec.stepping.stepper import Stepper
from shmvec.workers.gate import exclusive
from shmvec.workers.options import check_integer
from shmvec.workers.protocol import MOST_SLOTS

if TYPE_CHECKING:
    from shmvec.collect.normalizer import Normalizer, Scaling


class RolloutCollector(EnvOwner):
    """Runs a policy in this process on envs in workers, `horizon` steps at a time.

    Episodes run on from one rollout to the next. `observation_space` and `action_space` are those of
    one env, before any normalisation.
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
        **options: Any,
    ) -> None:
        """With several `groups`, the policy acts for one while the others step. Env i is in group
        `i % groups`. `seed` is as for `reset`, and `context` is the default for `collect`."""
        self.horizon = check_integer("horizon", horizon, 1, MOST_SLOTS - 1)
        self.groups = check_integer("groups", groups, 1)
        self.normalizer, self._context = normalizer, context
        self._stepper = stepper = Stepper(env_fns, options, lend=False)
        self._gate, self._rings = stepper.gate, RingCache(stepper, self.horizon)
        self._state: Start | RolloutBuilder | None = (
            None  # Changes by single stores, so no interrupt tears it.
        )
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

    @exclusive
    def collect(self, policy: Callable[..., Any], *, context: bool | None = None) -> Rollout:
        """Take `horizon` steps in every env.

        `policy(obs)`, or with `context` `policy(obs, ctx)`, returns actions or `(actions, {name: array})`,
        as arrays or tensors with a row for each env of the group. If the policy raises or an interrupt
        comes, no step is lost: the next call goes on with the same rollout.
        """
        if not callable(policy):
            raise TypeError(f"policy must be a function from observations to actions, not {policy!r}")
        context = self._context if context is None else context
        builder = self._builder()
        for turn in builder.turns_left():
            obs = builder.observe(turn)
            output = policy(obs, builder.context(turn)) if context else policy(obs)
            if self._state is not builder:
                raise UsageError("the policy must not call its collector's collect, reset or close")
            builder.send(turn, output)
        rollout, self._state = builder.finish()
        return rollout

    @exclusive
    def reset(self, seed: Any = None, options: Any = None) -> None:
        """Begin a new episode in every env, and drop any unfinished rollout.

        An integer `seed` gives env i `seed + i`. `seed` and `options` may also be lists.
        """
        stepper = self._stepper
        stepper.group.settle()
        jobs = stepper.reset_jobs(seed, options, None, stepper.scratch)
        self._state = None
        stepper.group.submit(jobs)
        stepper.group.wait(jobs)
        stepper.absorb(jobs)
        self._state = Start.after_reset(stepper, stepper.reader.read(SCRATCH, ALL)[0])

    def close(self) -> None:
        """Close the envs as `Pool.close` does. Rollouts already returned stay valid."""
        try:
            super().close()
        finally:
            if self._stepper.closed:
                self._state = None
                self._rings.clear()

    def _group(self, envs: slice) -> Group:
        env_ids = np.arange(self.num_envs)[envs]
        return Group(envs, env_ids, None if self.groups == 1 else self._stepper.select(env_ids))

    def _scaling(self) -> "Scaling | None":
        if self.normalizer is None:
            return None
        from shmvec.collect.normalizer import Scaling  # It loads numba.

        return Scaling(self.normalizer, self._stepper.obs_tree)

    def _builder(self) -> RolloutBuilder:
        if self._state is None:
            raise UsageError("the last reset was cut short; call reset again")
        if isinstance(self._state, Start):
            self._state = RolloutBuilder(
                self._stepper, self._groups, self._rings.take(), self._state, self._scaling()
            )
        return self._state
