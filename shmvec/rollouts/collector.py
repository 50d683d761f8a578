"""RolloutCollector: fixed-length rollouts, written in place."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from shmvec.envs.multi_agent import AGENTS, as_rollout_game, on_parallel_env
from shmvec.errors import UsageError
from shmvec.rollouts.agents import Agents, accepting_games
from shmvec.rollouts.background import Background, watch_weights
from shmvec.rollouts.builder import RolloutBuilder
from shmvec.rollouts.carried import Carried
from shmvec.rollouts.data import Rollout
from shmvec.rollouts.device import Device
from shmvec.rollouts.in_workers import InWorkers, PolicyCopier, PolicyCopy
from shmvec.rollouts.infos import check_info_keys
from shmvec.rollouts.inputs import Settings, Source, Start
from shmvec.rollouts.loop import Policy
from shmvec.rollouts.rings import RingCache
from shmvec.rollouts.schedules import InTurn, Schedule, WhenReady, ready_groups
from shmvec.rollouts.turns import Group
from shmvec.stepping.owner import StateOwner
from shmvec.stepping.pool import EnvIds, EnvOwner
from shmvec.stepping.results import ALL, SCRATCH
from shmvec.stepping.stepper import Stepper
from shmvec.vector.wrapping import wrap_session
from shmvec.workers.gate import exclusive
from shmvec.workers.options import PoolOptions, check_integer
from shmvec.workers.protocol import MOST_SLOTS
from shmvec.workers.supervisor import Supervisor

if TYPE_CHECKING:
    from shmvec.rollouts.normalizer import Normalizer
    from shmvec.rollouts.scaling import Scaling

#: Takes the steps that are left. Its argument is `Schedule.check`.
_Job = Callable[[Callable[[], None] | None], Rollout]


class RolloutCollector(EnvOwner, StateOwner):
    """Runs a policy on envs in workers, `horizon` steps at a time.

    The constructor resets the envs. Episodes run on from one rollout to the next.

    Envs with a `reward_space` may give vector rewards, as those of `turn_based` do. A normaliser divides all
    their entries by one scale. For a scale for each, wrap the env in MO-Gymnasium's `MONormalizeReward`.

    PettingZoo parallel envs work too. Their action is `{agent: action}`. Their observation is a dict of
    "agents", which is `{agent: observation}`; "alive", which is `{agent: bool}`; and "state", if the env has
    a `state_space`. Their infos are `{key: {agent: value}}`.

    A parallel env's episode ends when its last agent does, and `final_obs` has a row for each step in which
    any agent was truncated. A normaliser keeps statistics for each agent's observations and one scale for all
    rewards, and counts only agents that are alive. Such envs refuse `frame_stack`.

    Args:
        env_fns: A function for each of the N envs, which builds it in a worker.
        horizon: T, the steps that each env takes in a rollout.
        seed: An integer gives env i `seed + i`, and a list has an entry for each env. None seeds nothing.
        groups: From 1 to N. With several, the policy acts for one group while the others step. Env i is in
            group `i % groups`.
        context: The default for `collect`: whether the policy also gets a `PolicyContext`.
        normalizer: A `Normalizer` to update and apply, or None. The attribute may be replaced between
            rollouts. It takes in each batch of observations just before the policy sees it, so its values
            differ slightly with `groups` or `batch_size`. A stacked frame counts once. It takes in a
            rollout's rewards at the end, so they share one scale.
        info_keys: The keys of the envs' infos to keep for every step, in `Rollout.infos`. Each must keep one
            shape, and is zeros where it was missing.
        batch_size: From 1 to N. The policy acts for up to this many envs that are ready, and each env fills
            its column at its own pace. None keeps the envs in step. It excludes `groups`. Batches shrink near
            the end of a rollout.
        frame_stack: With k, the policy sees each env's last k observations, [n, k, ...] for each leaf, and a
            rollout stores each once. An episode's first observation stands in for those before it.
        device: A torch device. The policy then gets tensors there, and a rollout's observations, actions and
            extras are tensors there. The `PolicyContext` stays numpy. None gives numpy arrays.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.

    Attributes:
        num_envs: N.
        horizon, groups: They may be set, and count from the next rollout that begins.
        observation_space, action_space: Those of one env, before normalisation and stacking.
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
        info_keys: Iterable[Any] = (),
        batch_size: int | None = None,
        frame_stack: int | None = None,
        device: Any = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        self._batch_size = None if batch_size is None else check_integer("batch_size", batch_size, 1)
        self.horizon, self.groups = self._checked_plan(horizon, groups)
        self._plan: tuple[int, int] | None = None  # The horizon and groups that the rings are laid out for.
        frame_stack = None if frame_stack is None else check_integer("frame_stack", frame_stack, 1)
        chosen = check_info_keys(info_keys), frame_stack, None if device is None else Device(device)
        self.normalizer, self._context = normalizer, context
        self._inspected: Normalizer | None = None  # The last normaliser whose leaves were searched for masks.
        # It changes by single assignments, so an interrupt never leaves it half updated.
        self._state: Start | Schedule | None = None
        #: A rollout until the caller has it. An interrupt can still come while the lock is released.
        self._finished: Rollout | None = None
        self._background: Background | None = None
        self._copier: PolicyCopier | None = None
        self._stepper = stepper = Stepper(accepting_games(env_fns), options, lend=False, vector_rewards=True)
        self._gate, self._rings = stepper.gate, RingCache(stepper)
        self.num_envs = stepper.num_envs
        self.observation_space, self.action_space = stepper.specs[0][:2]
        try:
            agents = Agents(stepper.specs, stepper.obs_tree) if AGENTS in stepper.specs[0].metadata else None
            self._settings = Settings(stepper.obs_tree, stepper.action_tree, *chosen, agents).checked()
            if agents is not None and not isinstance(stepper.supervisor, Supervisor):  # A server's.
                stepper.broadcast(wrap_session, as_rollout_game, key=wrap_session)
            self._follow_plan()
            self._scaling()
            self.reset(seed)
        except BaseException:
            self.close()
            raise

    def collect(
        self, policy: Callable[..., Any], *, context: bool | None = None, in_workers: bool = False
    ) -> Rollout:
        """Take `horizon` steps in every env, and return them as a `Rollout`.

        If the policy raises or an interrupt comes, no step is lost: the next call goes on with the same
        rollout, here or in the workers as it began. Call `reset` first if the weights have changed since.

        With `num_workers=0` an interrupt can cut an env's step short, and the next call then asks for a
        `reset`.

        With `in_workers`, each copy's generators, and the global ones of torch, numpy and `random`, are
        seeded from the collector's seed, and differ by worker and rollout. There is a warning if a copy
        changes an array or number of its own in its first rollout. To carry recurrent state on, return the
        new state among the extras, and put its last row into the policy. A new normaliser knows only the
        first observations, so collect its first rollout without `in_workers`.

        Args:
            policy: `policy(obs)` gets a copy of the observations [n, ...] of some envs. It returns actions,
                or `(actions, {name: extra})`, as lists, tensors, or numpy or JAX arrays with n rows. An extra
                may be a tuple or a dict of those, and keeps its form throughout a rollout. bfloat16 becomes
                float32, except in torch extras on a `device`. It must not call `collect`, `reset` or `close`.
            context: Whether the call is `policy(obs, ctx)`, with a `PolicyContext`. None takes the
                constructor's.
            in_workers: Each worker acts for its envs with a copy of the policy as it is now, on the CPU.
                All that the policy refers to must be picklable, and what a copy changes is dropped after the
                rollout. A normaliser's statistics stay fixed until then. It excludes `groups`, `batch_size`,
                `device` and a server's envs.
        """
        self._join()
        rollout = self._collect(policy, context, in_workers)
        self._finished = None  # Python runs no signal handler from the return above to the one below.
        return rollout

    def collect_async(
        self, policy: Callable[..., Any], *, context: bool | None = None, in_workers: bool = False
    ) -> Future[Rollout]:
        """Start `collect` on a thread, so that the learner can update meanwhile.

        Until the rollout is complete, `close` cancels it, and the methods that reach the envs wait for it.

        Args:
            policy, context: As for `collect`.
            in_workers: If true, the whole rollout uses the weights as they are at this call. If false, the
                thread calls `policy` itself, with its weights as they are at each step, and warns if they
                have changed by the end. Then let it act with a copy of the network.

        Returns:
            A `concurrent.futures.Future` of the `Rollout`, or of what `collect` would raise.
        """
        self._join()
        self._background = background = Background(self._prepare(policy, context, in_workers, is_async=True))
        background.start()
        background.is_claimed = True  # As in `collect`.
        return background.future

    def reset(self, seed: Any = None, options: Any = None) -> None:
        """Begin a new episode in every env, and drop any unfinished rollout.

        Args:
            seed: An integer gives env i `seed + i`, and a list has an entry for each env. None seeds nothing.
            options: One dict for each env's `reset`, or a list with an entry for each env.
        """
        self._join()
        self._reset(seed, options)

    def state_dict(self) -> dict[str, Any]:
        """Save all that decides the next rollouts, but for the policy, for `load_state_dict`.

        That is the envs, as a `Pool` saves them, with their current observations and infos, the returns and
        lengths of the running episodes, the frame stacks and the normaliser.

        Returns:
            A new dict of plain values, which `pickle`, `torch.save` and `torch.load` take.

        Raises:
            UsageError: An env cannot be saved exactly, or an error has left a rollout unfinished.
        """
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, so that the same policy gives the same rollouts.

        Any unfinished rollout is dropped. `normalizer` takes on the saved settings and statistics in place.
        The envs, their count and `frame_stack` must be the same; `horizon` and `num_workers` may differ. A
        state holds pickles, so load only your own.

        Args:
            state: What a collector's `state_dict` returned, in this process or any other.

        Raises:
            UsageError: The state is of other envs, of a newer format, or damaged. Nothing has changed.
        """
        self._join()
        super().load_state_dict(state)

    def close(self) -> None:
        """Close the envs, each within `close_timeout`, and end the workers. Rollouts stay valid."""
        if self._background is not None:
            self._background.stop()
        try:
            super().close()
        finally:
            if self._stepper.closed:
                self._drop_rollout()
                self._background = None
                self._rings.clear()

    @exclusive
    def _collect(self, policy: Policy, context: bool | None, in_workers: bool) -> Rollout:
        return self._prepare(policy, context, in_workers, is_async=False)(None)

    @exclusive
    def _prepare(self, policy: Policy, context: bool | None, in_workers: bool, is_async: bool) -> _Job:
        """Do all that must see the policy and the collector as they are at the call."""
        if not callable(policy):
            raise TypeError(f"policy must be a function from observations to actions, not {policy!r}")
        if (finished := self._finished) is not None:
            return lambda check: finished
        schedule, with_context = self._schedule(in_workers), self._context if context is None else context
        actor: Any = policy
        warn_if_trained = None
        if isinstance(schedule, InWorkers):
            actor = self._copy_for_workers(policy, is_async)
        elif is_async:
            warn_if_trained = watch_weights(policy, self.num_envs if with_context else None)

        def job(check: Callable[[], None] | None) -> Rollout:
            schedule.check = check
            rollout = self._finish(schedule, actor, with_context)
            if warn_if_trained is not None:
                warn_if_trained()
            return rollout

        return job

    @exclusive
    def _finish(self, schedule: Schedule, policy: Any, context: bool) -> Rollout:
        schedule.run(policy, context)
        self._finished, self._state = schedule.builder.finish(schedule.ring.hand_out)
        schedule.is_over = True
        return self._finished

    @exclusive
    def _reset(self, seed: Any, options: Any) -> None:
        stepper = self._stepper
        stepper.check_reset(seed, options, None)
        self._drop_rollout()  # First, since `settle` drops what a rollout's steps have sent.
        stepper.group.settle()
        ticket = stepper.prepare_reset(seed, options, into=stepper.scratch)
        stepper.group.send(ticket)
        stepper.wait(ticket)
        obs = stepper.reader.read(SCRATCH, ALL)[0]
        self._state = Start.after_reset(self._settings, self.num_envs, obs, seed)

    def _require_between_steps(self, method: str) -> None:
        self._join()
        self._drop_if_unbegun()
        if self._finished is not None or not isinstance(self._state, Start):
            raise UsageError(
                f"{method} works between rollouts, and the last one or the last reset was cut short; call "
                "collect to finish the rollout, or reset to drop it"
            )

    def _own_state(self) -> dict[str, Any]:
        assert isinstance(self._state, Start)
        source = Source.of(self._stepper)
        carried = Carried(
            self._state, source.info.values(ALL), bool(source.may_have_restarts()), self.normalizer
        )
        return {"collector": carried.as_dict(self._settings)}

    @exclusive
    def _load_with(self, load_envs: Callable[[], None], own: dict[str, Any]) -> None:
        stepper = self._stepper
        carried = Carried.from_dict(own.get("collector"), self._settings, self.normalizer is not None)
        self._drop_rollout()
        stepper.group.settle()
        load_envs()
        stepper.reader.tables.info.put(carried.infos)
        stepper.group.may_report_restarts |= carried.may_have_restarts
        if self.normalizer is None:
            self.normalizer = carried.normalizer
        else:
            vars(self.normalizer).update(vars(carried.normalizer))
        self._state = carried.start

    def _drop_rollout(self) -> None:
        state, self._state, self._finished = self._state, None, None
        if isinstance(state, Schedule):
            state.is_over = True

    def _drop_if_unbegun(self) -> None:
        """A rollout that failed before its first step fixes neither the normaliser nor `in_workers`."""
        if isinstance(schedule := self._state, Schedule) and not schedule.has_stepped():
            schedule.is_over, self._state = True, schedule.builder.start

    def _join(self) -> None:
        """Wait for the last `collect_async`. If an interrupt kept its future from the caller, the next call
        gives its rollout."""
        if (background := self._background) is not None and background.wait():
            if background.is_claimed and background.has_rollout:
                self._finished = None
            self._background = None

    def _apply(self, function: Callable[..., Any], args: Any, env_ids: EnvIds, key: Any = None) -> list[Any]:
        self._join()
        if self._settings.agents:
            function, args = on_parallel_env, (function, *args)
        return super()._apply(function, args, env_ids, key)

    def _checked_plan(self, horizon: int, groups: int) -> tuple[int, int]:
        plan = check_integer("horizon", horizon, 1, MOST_SLOTS - 1), check_integer("groups", groups, 1)
        if self._batch_size and groups > 1:
            raise ValueError(
                "batch_size and groups each decide which envs the policy acts for; pass only one"
            )
        return plan

    def _follow_plan(self) -> None:
        """Take up `horizon` and `groups`, which may have been set since the last rollout."""
        if (plan := self._checked_plan(self.horizon, self.groups)) != self._plan:
            self._plan = None
            self._rings.lay_out(self.horizon, self._make_groups())
            self._plan = plan

    def _make_groups(self) -> list[Group]:
        stepper, count = self._stepper, check_integer("groups", self.groups, 1, self.num_envs)
        if self._batch_size:
            slices = ready_groups(
                stepper.splits, check_integer("batch_size", self._batch_size, 1, self.num_envs)
            )
        elif count > 1:  # Each worker then has a share of each group, and work while the policy runs.
            slices = [slice(first, None, count) for first in range(count)]
        else:
            return [Group(slice(0, None), np.arange(self.num_envs), None)]
        env_ids = np.arange(self.num_envs)
        return [Group(envs, env_ids[envs], stepper.select(env_ids[envs])) for envs in slices]

    def _scaling(self) -> "Scaling | None":
        if self.normalizer is None:
            return None
        from shmvec.rollouts.scaling import Scaling  # It loads numba.

        agents = self._settings.agents
        return Scaling(self.normalizer, self._settings.obs, agents.alive_leaves if agents else {})

    def _schedule(self, in_workers: bool) -> Schedule:
        """That of the unfinished rollout, or of a new one."""
        if in_workers:
            self._check_in_workers()
        self._drop_if_unbegun()
        if (start := self._state) is None:
            raise UsageError("the last reset or load_state_dict was cut short; call it again")
        if isinstance(start, Schedule):
            return start
        stepper, scaling = self._stepper, self._scaling()
        if scaling is not None and self._inspected is not self.normalizer:
            self._inspected = self.normalizer
            scaling.warn_of_masks(self.observation_space, start.obs)
        self._follow_plan()
        ring = self._rings.take()
        builder = RolloutBuilder(self._settings, Source.of(stepper), ring.views, start, scaling)
        if in_workers:
            self._state = InWorkers(stepper, ring, builder)
        elif self._batch_size:
            self._state = WhenReady(stepper, ring, builder, len(self._rings.groups), self._batch_size)
        else:
            self._state = InTurn(stepper, ring, builder)
        return self._state

    def _check_in_workers(self) -> None:
        if not isinstance(self._stepper.supervisor, Supervisor):
            raise UsageError(
                "in_workers cannot be used with a server's envs, since no code is sent to a server"
            )
        if self._settings.device is not None:
            raise UsageError("in_workers runs copies of the policy on the CPU, so it cannot go with device")
        if self._batch_size or self.groups > 1:
            raise UsageError(
                "with in_workers each worker's policy acts for all of that worker's envs, and none waits for "
                "another; leave out batch_size and groups"
            )

    def _copy_for_workers(self, policy: Policy, is_async: bool) -> PolicyCopy:
        stepper = self._stepper
        if is_async and len(stepper.worker_pids) < len(stepper.splits):
            raise UsageError(
                "collect_async with in_workers needs every env in a worker process, where the policy's copy "
                "is apart from the learner's; pass num_workers of 1 or more, and no caller_steps"
            )
        self._copier = self._copier or PolicyCopier(stepper)
        return self._copier.copy(policy)
