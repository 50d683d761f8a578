"""A worker: envs, copies of the policies, and what samples from the two. The same class runs everywhere."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, cast

from shmvec.datasets.fragment import Fragment
from shmvec.errors import UsageError
from shmvec.policy import weights as policy_weights
from shmvec.policy.randomness import SEED_LIMIT, GlobalStreams, derive_seed
from shmvec.policy.staleness import refresh_traces
from shmvec.workers.supervisor import Supervisor
from shmvec.workerset.envs import WorkerEnvs
from shmvec.workerset.filters import compile_filter, filtered_space
from shmvec.workerset.interrupts import hold_interrupts
from shmvec.workerset.lineup import Lineup
from shmvec.workerset.metrics import Metrics
from shmvec.workerset.run import Run
from shmvec.workerset.settings import Place, Settings, Spaces, alike


class Worker:
    """One worker of a `WorkerSet`: its envs and its copies of the policies.

    `WorkerSet.local_worker()` returns one, and functions and callbacks are given one wherever they run. Only
    a set constructs it.

    Attributes:
        worker_index: 0 for the local worker, and from 1 for the remote ones.
        num_workers: How many remote workers the set had once this worker had joined it.
        policies: The policies themselves, by id.
        observation_spaces, action_spaces: By policy id. The former are those after the filter.
        weights_versions: By policy id, the number of the `sync_weights` call that its weights are from.
    """

    def __init__(
        self,
        settings: Settings,
        place: Place,
        metrics: Metrics,
        spaces: Spaces | None = None,
        beat: Callable[[], None] = lambda: None,
        starting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """Given the `spaces` of the policies' envs, it builds no env until it has to sample."""
        self.worker_index, self.num_workers = place.index, place.num_workers
        #: By policy id: the number of the `sync_weights` call that its weights are from.
        self.weights_versions: dict[Hashable, int] = dict.fromkeys(settings.policies, 0)
        self._settings, self._place, self._metrics, self._beat = settings, place, metrics, beat
        self._starting = starting
        self._streams = GlobalStreams(derive_seed(settings.seed, "worker", place.index, place.generation))
        self._envs: WorkerEnvs | None = None
        self._run: Run | None = None
        self._sampled: list[Fragment] = []  # What an interrupt kept `sample` from returning.
        self._builds = self._resets = self._steps = 0
        self._accelerated: set[str] = set()  # Class names, from all the envs that it has built.
        self._stopped = False
        try:
            with self._streams:
                self._spaces = self._policy_spaces(self._ready_envs()) if spaces is None else spaces
                self.observation_spaces = {
                    policy_id: filtered_space(pair[0]) if settings.observation_filter else pair[0]
                    for policy_id, pair in self._spaces.items()
                }
                self.action_spaces = {policy_id: pair[1] for policy_id, pair in self._spaces.items()}
                self.policies = {key: self._build(key, policy) for key, policy in settings.policies.items()}
                self._callbacks = settings.make_callbacks()
            if settings.observation_filter and place.index:  # Now, or it would count as the first step.
                for observation_space, _ in self._spaces.values():
                    compile_filter(observation_space)
        except BaseException:
            self.stop()
            raise

    def sample(self) -> list[Fragment]:
        """Step this worker's envs, and return a fragment for each env, agent and policy, in that order.

        The set's `input` and `output` do not apply. After an exception, the next call begins new episodes.
        After Ctrl-C, it completes the same sample.
        """
        if not self._sampled:
            self._sample_into(self._sampled)
        fragments, self._sampled = self._sampled, []
        return fragments

    def get_policy(self, policy_id: Hashable = None) -> Any:
        """One of this worker's policies: the object itself, not a copy.

        Args:
            policy_id: It may be left out if there is only one policy. An unknown id is a `ValueError`.
        """
        return self.policies[self._only(policy_id)]

    def get_weights(self, policies: Iterable[Hashable] | None = None) -> dict[Hashable, Any]:
        """A copy of the weights, as `{policy_id: weights}`.

        A policy's weights are what its own `get_weights` returns, or else its arrays and tensors by name. The
        plain values that a sync also carries are left out.

        Args:
            policies: A list of policy ids; None for all.
        """
        ids = self._settings.check_ids(policies, "policies")
        return {policy_id: policy_weights.get_weights(self.policies[policy_id]) for policy_id in ids}

    def set_weights(self, weights: Mapping[Hashable, Any], version: int | None = None) -> None:
        """Write weights into this worker's policies.

        Tensors and writable arrays are written in place. JAX arrays and read-only arrays are replaced, in any
        pytree, and `weights` may also leave all of those out. A `jax.jit` function is traced again when a
        value that it closes over has changed.

        Args:
            weights: In the form of `get_weights`, for some or all policies. Weights whose names, shapes or
                kinds of number do not fit raise, and leave that policy unchanged.
            version: The new entry in `weights_versions`; None keeps the old one.
        """
        for policy_id in self._settings.check_ids(weights, "weights"):
            policy_weights.set_weights(self.policies[policy_id], weights[policy_id])
            refresh_traces(self.policies[policy_id])
            if version is not None:
                self.weights_versions[policy_id] = version

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function with this worker's own global random streams, and return its result.

        Args:
            function: Called as `function(worker, *args)`.
            *args: Its further arguments.
        """
        with self._streams:
            return function(self, *args)

    def foreach_policy(self, function: Callable[[Any, Any], Any]) -> list[Any]:
        """A list with a function's result for each policy.

        Args:
            function: Called as `function(policy, policy_id)`.
        """
        return [function(policy, policy_id) for policy_id, policy in self.policies.items()]

    def foreach_trainable_policy(self, function: Callable[[Any, Any], Any]) -> list[Any]:
        """A list with a function's result for each policy in `policies_to_train`.

        Args:
            function: Called as `function(policy, policy_id)`.
        """
        return [function(self.policies[key], key) for key in self._settings.policies_to_train]

    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        """A list with a copy of a function's result for each env; empty if this worker has built none.

        Args:
            function: Called as `function(env)`, with what `env_creator` returned.
        """
        return self._ready_envs().apply(function, False) if self._builds else []

    def foreach_env_with_context(self, function: Callable[[Any, Any], Any]) -> list[Any]:
        """As `foreach_env`, with each env's `EnvContext` too.

        Args:
            function: Called as `function(env, context)`.
        """
        return self._ready_envs().apply(function, True) if self._builds else []

    def filter_obs(self, obs: Any, policy_id: Hashable = None) -> Any:
        """Observations as a policy would see them. The filter's statistics do not change.

        Args:
            obs: One observation of an env, or a batch. Without an `observation_filter` it is returned as it
                is.
            policy_id: Whose filter to use. It may be left out if there is only one policy.
        """
        policy_id = self._only(policy_id)
        if self._settings.observation_filter is None:
            return obs
        return self._metrics.filters.normalize(policy_id, self._spaces[policy_id][0], obs)

    def stop(self) -> None:
        """Close the envs. The policies stay usable."""
        self._close_envs(lambda: None)

    def _sample_into(self, fragments: list[Fragment]) -> None:
        """A result that is returned can be lost to an interrupt, so the caller says where it goes."""
        if self.worker_index:  # No signal interrupts a remote worker.
            self._gather(fragments, lambda: False)
        else:
            hold_interrupts(functools.partial(self._gather, fragments))

    def _gather(self, into: list[Fragment], is_interrupted: Callable[[], bool]) -> None:
        with self._streams:
            try:
                run = self._ready_run()
                while not run.has_sample:
                    if is_interrupted():
                        return
                    run.step(self)
                    self._beat()
                fragments, steps = run.take_sample(self.worker_index)
            except BaseException as error:
                if not isinstance(error, KeyboardInterrupt) or (self._run and self._run.is_torn):
                    self._run = None
                raise
            self._steps += steps
            if postprocess := self._callbacks.get("postprocess_fragment"):
                fragments = [own if (new := postprocess(self, own)) is None else new for own in fragments]
            if on_end := self._callbacks.get("on_sample_end"):
                on_end(self, fragments)
            into += fragments

    def _close_envs(self, progress: Callable[[], None]) -> None:
        envs, self._envs, self._run, self._stopped = self._envs, None, None, True
        if envs is not None:
            cast(Supervisor, envs.stepper.supervisor).on_progress = progress
            envs.stepper.close()

    def _only(self, policy_id: Hashable) -> Hashable:
        sole = policy_id is None and len(self.policies) == 1
        return self._settings.check_ids(None if sole else [policy_id], "policy_id")[0]

    def _ready_envs(self) -> WorkerEnvs:
        if self._stopped:
            raise UsageError(f"worker {self.worker_index} is stopped")
        if self._settings.env_creator is None:
            raise UsageError("there is no env to sample from, as env_creator is None")
        if self._envs is not None and self._envs.stepper.group.refusal is not None:  # An env has raised.
            self._envs.stepper.close()
            self._envs = self._run = None
        if self._envs is None:
            with self._starting():
                self._envs = WorkerEnvs(self._settings, self._place, self._builds)
            self._builds += 1
            self._accelerated.update(*(getattr(spec, "accelerated", ()) for spec in self._envs.stepper.specs))
        return self._envs

    def _policy_spaces(self, envs: WorkerEnvs) -> Spaces:
        found: Spaces = {}
        for agent, pair in envs.spaces.items():
            if self._settings.episode_mapping_fn and not self._settings.has_policy_for(agent):
                continue
            policy_id = self._settings.policy_of(agent)
            if not alike(usual := found.setdefault(policy_id, pair), pair):
                raise ValueError(
                    f"policy {policy_id!r} is to play agent {agent!r}, whose spaces are {pair}, and "
                    f"another whose spaces are {usual}; give each kind of agent its own policy"
                )
        first, *others = envs.spaces.values()
        if all(alike(first, other) for other in others):  # Then a policy with no agent gets them too.
            return {policy_id: found.get(policy_id, first) for policy_id in self._settings.policies}
        return found

    def _build(self, policy_id: Hashable, policy: Any) -> Any:
        if not self._settings.is_builder(policy):
            return policy
        if policy_id not in self._spaces:
            raise ValueError(
                f"no env or dataset tells the spaces of policy {policy_id!r}; pass it ready-built"
            )
        spaces = copy.deepcopy((self.observation_spaces[policy_id], self.action_spaces[policy_id]))
        number = list(self._settings.policies).index(policy_id)  # An id's `repr` may hold its address.
        spaces[1].seed(
            derive_seed(self._settings.seed, "space", self.worker_index, self._place.generation, number)
            % SEED_LIMIT
        )
        return policy(*spaces)

    def _ready_run(self) -> Run:
        envs, settings = self._ready_envs(), self._settings
        if self._run is None:
            lineup = Lineup(settings, envs.spaces, self._spaces)
            self._run = Run(settings, envs, lineup, self._metrics, self._callbacks)
        if self._run.needs_reset:
            # Envs are numbered through the set, so no two share a seed, however they are split.
            first = derive_seed(settings.seed, "env", self._place.generation, self._resets)
            first += (self.worker_index - 1) * envs.count
            self._resets += 1
            self._run.reset([(first + row) % SEED_LIMIT for row in range(envs.count)])
        return self._run
