"""One local worker and any number of remote ones."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, Literal, Self, Unpack

from shmvec.collect.fragment import Fragment
from shmvec.collect.randomness import check_seed
from shmvec.collect.rewards import reward_bound
from shmvec.collect.workers.inputs import SAMPLER, Inputs
from shmvec.collect.workers.metrics import EpisodeRecord, Metrics
from shmvec.collect.workers.outputs import Outputs
from shmvec.collect.workers.remote import RemoteWorker
from shmvec.collect.workers.remote_workers import RemoteWorkers, Resources, finish_apply
from shmvec.collect.workers.settings import EnvContext, Place, Settings, Spaces, check_choice
from shmvec.collect.workers.worker import Worker
from shmvec.policy.updates import ScalarTracker
from shmvec.workers.gate import exclusive
from shmvec.workers.options import Options, WorkerSetOptions, check_integer

_NOT_FOR_SETS = "start_method", "pin_workers", "caller_steps"


class WorkerSet:
    """Workers that each have their own envs and copies of the policies. See docs/workerset.md."""

    def __init__(
        self,
        env_creator: Callable[[EnvContext], Any] | None,
        policies: Any,
        *,
        num_workers: int,
        backend: Literal["local", "ray"] = "local",
        seed: int | None = 0,
        env_config: Mapping[str, Any] | None = None,
        validate_env: Callable[[Any], Any] | None = None,
        envs_per_worker: int = 1,
        env_processes: int = 0,
        local_env: bool = False,
        fragment_length: int = 200,
        batch_mode: Literal["truncate_episodes", "complete_episodes"] = "truncate_episodes",
        max_steps: int | None = None,
        clip_rewards: bool | float = False,
        clip_actions: bool = False,
        rescale_actions: bool = False,
        observation_filter: Literal["mean_std"] | None = None,
        callbacks: Any = None,
        video_folder: str | os.PathLike[str] | None = None,
        video_every: int = 100,
        policy_mapping_fn: Callable[[Any], Hashable] | None = None,
        policies_to_train: Iterable[Hashable] | None = None,
        input: Any = SAMPLER,
        shuffle_input: bool = True,
        output: str | os.PathLike[str] | None = None,
        output_infos: bool = True,
        worker_resources: Resources = None,
        **options: Unpack[WorkerSetOptions],
    ) -> None:
        check_integer("num_workers", num_workers, 0)
        check_choice("backend", backend, "local", "ray")
        if refused := [name for name in _NOT_FOR_SETS if name in options]:
            raise TypeError(f"a WorkerSet does not take the option {refused[0]!r}")
        policies = dict(policies) if isinstance(policies, Mapping) else {"default": policies}
        to_train = policies if policies_to_train is None else policies_to_train
        self.seed = check_seed(seed)
        self._settings = settings = Settings(
            env_creator=env_creator,
            policies=policies,
            seed=self.seed,
            env_config=dict(env_config or {}),
            validate_env=validate_env,
            envs_per_worker=envs_per_worker,
            env_processes=env_processes,
            fragment_length=fragment_length,
            batch_mode=batch_mode,
            max_steps=max_steps,
            reward_bound=reward_bound(clip_rewards),
            clip_actions=clip_actions,
            rescale_actions=rescale_actions,
            observation_filter=observation_filter,
            callbacks=callbacks,
            video_folder=None if video_folder is None else os.path.abspath(video_folder),
            video_every=video_every,
            policy_mapping_fn=policy_mapping_fn,
            policies_to_train=to_train if isinstance(to_train, str) else list(to_train),  # type: ignore[arg-type]
        )
        parsed = Options.parse(options)
        self._inputs, self._outputs, self._metrics = (
            Inputs(input, settings, shuffle_input),
            Outputs(),
            Metrics(),
        )
        if env_creator is None and (num_workers or local_env or self._inputs.live):
            raise ValueError("env_creator may be None only with num_workers=0 and an input that is not live")
        self._remote = RemoteWorkers(backend, settings, parsed, self._metrics, worker_resources)
        self._remote.unlimited_restarts = backend == "ray" and "max_restarts" not in options
        self._version = 0
        self._gate = threading.RLock(), SimpleNamespace(refusal=None)
        cleanup = contextlib.ExitStack()
        cleanup.callback(self._remote.stop)
        cleanup.callback(self._outputs.close)
        self._finalizer = weakref.finalize(self, _close, cleanup, os.getpid())
        try:
            if num_workers:
                self._remote.add(num_workers, validate=True)
            spaces = (
                self._inputs.spaces() if env_creator is None else None if local_env else self._remote.spaces
            )
            pool = {key: getattr(parsed, key) for key in ("worker_threads", "step_timeout", "start_timeout")}
            self._local = Worker(
                settings, Place(0, num_workers, 0, not num_workers, pool), self._metrics, spaces
            )
            cleanup.callback(self._local.stop)
            self._remote.spaces = self._remote.spaces or self._local._spaces
            self._scalars = {key: ScalarTracker(policy) for key, policy in self._local.policies.items()}
            self._open_experience(output, output_infos)
            self._send_weights(list(policies))
        except BaseException:
            self._finalizer()
            raise
        atexit.register(self._finalizer)  # Last, so it runs before Ray and the engines shut down.

    def _open_experience(self, output: str | os.PathLike[str] | None, infos: bool) -> None:
        local = self._local
        seen: Spaces = {
            key: (space, local.action_spaces[key]) for key, space in local.observation_spaces.items()
        }
        self._inputs.check(seen)
        if output is not None:
            self._outputs.open(output, seen, len(local.policies) > 1, infos)

    def local_worker(self) -> Worker:
        return self._local

    def remote_workers(self) -> list[RemoteWorker]:
        return list(self._remote.members)

    def trainable_policies(self) -> list[Hashable]:
        return list(self._settings.policies_to_train)

    @exclusive
    def sample(self, *, first_ready: bool = False) -> list[Fragment]:
        """The next fragments of every remote worker, in order; or those of the local one if there is none.

        With `first_ready`, only of those that are done first. The others go on, for a later call.
        """
        pending = self._outputs.pending
        if not pending:  # Otherwise the last call was interrupted, or could not write.
            if (source := self._inputs.draw()) is not None:
                return source(max(len(self._remote.members), 1) * self._settings.envs_per_worker)
            if self._remote.members:
                self._remote.sample(first_ready, pending)
            else:
                pending += self._local.sample()
        return self._outputs.deliver()

    @exclusive
    def sync_weights(self, policies: Iterable[Hashable] | None = None) -> int:
        """Send the local weights of these policies, by default of all, and return their new version."""
        ids = self._settings.check_ids(policies, "policies")
        self._version += 1
        self._send_weights(ids)
        return self._version

    def _send_weights(self, ids: list[Hashable]) -> None:
        self._local.weights_versions.update(dict.fromkeys(ids, self._version))
        if self._remote.started:
            scalars = {key: self._scalars[key].read(self._local.policies[key]) for key in ids}
            self._remote.sync(self._local.get_weights(ids), scalars, self._version)

    @exclusive
    def add_workers(self, count: int) -> list[RemoteWorker]:
        """Start more remote workers, with new indices and seeds and the weights of the last sync."""
        added = self._remote.add(check_integer("count", count, 0), validate=False)
        if not self._remote.has_weights:  # Until now a sync has had nobody to take a snapshot for.
            self.sync_weights()
        return added

    @exclusive
    def reset(self, workers: Iterable[RemoteWorker]) -> None:
        """Make these the remote workers. No env is reset, and those left out live until they are stopped."""
        self._remote.reset(workers)

    @exclusive
    def foreach_worker(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """`function(worker, *args)` on the local worker and on each remote one, side by side."""
        calls = self._remote.start_apply(function, *args)
        return [self._local.apply(function, *args), *finish_apply(calls)]

    def foreach_worker_with_index(self, function: Callable[[Worker, int], Any]) -> list[Any]:
        """`function(worker, worker.worker_index)`."""
        return self.foreach_worker(_with_index, function)

    def foreach_policy(self, function: Callable[[Any, Any], Any]) -> list[Any]:
        """`function(policy, policy_id)` for each policy of each worker, in one flat list."""
        return [each for own in self.foreach_worker(Worker.foreach_policy, function) for each in own]

    def foreach_trainable_policy(self, function: Callable[[Any, Any], Any]) -> list[Any]:
        return [
            each for own in self.foreach_worker(Worker.foreach_trainable_policy, function) for each in own
        ]

    def foreach_env(self, function: Callable[[Any], Any]) -> list[list[Any]]:
        """`function(env)` for each env, in a list for each worker."""
        return self.foreach_worker(Worker.foreach_env, function)

    def foreach_env_with_context(self, function: Callable[[Any, EnvContext], Any]) -> list[list[Any]]:
        return self.foreach_worker(Worker.foreach_env_with_context, function)

    def finished_episodes(self) -> list[EpisodeRecord]:
        """The episodes that have ended in what was sampled since the last call; the latest 10,000."""
        episodes = self._metrics.episodes
        return [episodes.popleft() for _ in range(len(episodes))]

    def get_filters(self) -> dict[Hashable, dict[str, dict[str, Any]]]:
        """A copy of the merged statistics: `{policy_id: {leaf: {"count", "mean", "squares"}}}`."""
        return self._metrics.filters.export()

    @exclusive
    def set_filters(self, state: Mapping[Hashable, Mapping[str, Mapping[str, Any]]]) -> None:
        """Go on from what `get_filters` gave."""
        self._settings.check_ids(state, "state")
        if state and self._settings.observation_filter is None:
            raise ValueError('this set has no filter to restore; make it with observation_filter="mean_std"')
        self._metrics.filters.restore(state, {key: pair[0] for key, pair in self._local._spaces.items()})

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each remote worker, on its own machine."""
        return [pid for worker in self._remote.members if (pid := worker.pid) is not None]

    def stats(self) -> dict[str, Any]:
        """Counters since construction, which stay readable after `stop`."""
        workers = [worker._stats() for worker in self._remote.everyone]
        return {
            "steps": self._local._steps + sum(worker["steps"] for worker in workers),
            "restarts": sum(worker["restarts"] for worker in workers),
            "weights_version": self._version,
            "episodes_written": self._outputs.episodes_written,
            "workers": workers,
        }

    def stop(self) -> None:
        """Finish the datasets, give the envs 3 s in all to close, then kill what is left."""
        self._gate[1].refusal = "the WorkerSet is stopped"
        atexit.unregister(self._finalizer)
        self._finalizer()

    close = stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def _with_index(worker: Worker, function: Callable[[Worker, int], Any]) -> Any:
    return function(worker, worker.worker_index)


def _close(cleanup: contextlib.ExitStack[Any], pid: int) -> None:
    if os.getpid() == pid:  # A forked child owns none of it.
        cleanup.close()
