"""One local worker and any number of remote ones."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, Literal, Self, Unpack

from shmvec.datasets.fragment import Fragment
from shmvec.envs.rewards import reward_bound
from shmvec.policy.randomness import check_seed
from shmvec.workers.gate import exclusive
from shmvec.workers.options import WorkerSetOptions, check_integer
from shmvec.workerset.inputs import SAMPLER, Inputs
from shmvec.workerset.interrupts import hold_interrupts
from shmvec.workerset.metrics import EpisodeRecord, Metrics
from shmvec.workerset.outputs import Outputs
from shmvec.workerset.remote import RemoteWorker
from shmvec.workerset.remote_workers import RemoteWorkers, Resources
from shmvec.workerset.settings import EnvContext, Settings, parse_options
from shmvec.workerset.worker import Worker


class WorkerSet:
    """One local worker and any number of remote ones, each with its own envs and copies of the policies.

    Train the local worker's policies, call `sync_weights`, and get experience from `sample`. The local worker
    has index 0 and comes first in every list. Use a set from one thread at a time.

    An exception from an env, a policy or a function is raised in the caller, and the worker lives on. A
    worker that dies or hangs is replaced while `max_restarts` allows, and the call runs again; after that the
    call raises `WorkerDiedError`, or `EnvTimeoutError` with the stack of the hung worker. After
    `ray.shutdown()`, a call that needs a Ray actor is a `UsageError`.

    Args:
        env_creator: `env_creator(context)` builds one env, of any supported API or a PettingZoo parallel env,
            from an `EnvContext`. In it, `env_index()` is `worker_index * envs_per_worker + vector_index`. It
            may be None with `num_workers=0` and an `input` that needs no envs; the spaces then come from the
            datasets.
        policies: One policy, whose id is "default", or a dict of them by id. A policy takes a batch of
            observations, with a row for each env and agent that is to act. It returns a batch of actions,
            which are stored in their space's dtype, or `(actions, {name: array})` with extras, which may be
            nested in dicts. A class, or a function with two required arguments, is called in each worker with
            `(observation_space, action_space)` to build one. Any other callable is the local worker's policy
            itself, and is copied to the others. A torch module gets tensors on its device, under `no_grad`:
            floats in its own dtype, and integers as they are. What `torch_policy` returns costs a forward
            pass for each row. A copy of a function from `torch.compile` runs uncompiled, so compile it where
            the policy is built.
        context: Whether each policy is called as `policy(obs, ctx)`, with a `PolicyContext`, for recurrent
            state and action masks. Its `env_ids` are `vector_index`, or with A possible agents
            `vector_index * A` plus the agent's index, so a worker's state needs `envs_per_worker * A` rows.
            `is_first` and `infos` are the agent's own. A torch module gets `ctx` as it is, and what
            `torch_policy` returns is refused. With `context`, only a class or a `functools.partial` of one
            builds a policy, and a tuple in the extras, such as `(h, c)`, holds several batches. Without, a
            tuple is one batch, with an entry for each row.
        num_workers: How many remote workers. With 0 the local worker samples.
        backend: "local" for processes on this machine, or "ray" for Ray actors.
        seed: An integer from 0. None draws one, which the attribute then holds.
        env_config: A dict, of which each `EnvContext` is a copy.
        validate_env: `validate_env(env)` runs once, on the first env of the first worker that samples, and
            raises to refuse it.
        envs_per_worker: They step together, with one call of each policy for all.
        env_processes: Gives each worker this many processes, on its own node, to step its envs. With 0 it
            steps them itself.
        local_env: Build the local worker's envs at the start although there are remote workers. Otherwise it
            takes the spaces from a remote one, and builds envs only if it has to sample.
        fragment_length: Steps of each env in a sample.
        batch_mode: "truncate_episodes" stops after `fragment_length` steps. With "complete_episodes" each env
            goes on to the end of the episode that it is in by then.
        max_steps: Truncates an episode after this many steps; None for no limit.
        clip_rewards: True clips each reward to [-1, 1], and a number c to [-c, c].
        clip_actions: Clip to the bounds of each Box, after rescaling. Fragments hold the policy's own
            actions.
        rescale_actions: Map [-1, 1] onto the bounds of each float Box. Elements that lack a bound are
            unchanged.
        observation_filter: "mean_std" standardises each Box of an observation and clips it to ±10, with
            statistics for each policy. The result is float32, or float64 if the Box is. Policies, fragments
            and datasets all get filtered observations; for an env of your own, use `Worker.filter_obs`. Each
            worker begins a sample from the merged statistics, updates them at each step, and returns what it
            added. So every observation counts once, even if a function of yours does the sampling. One that
            is not finite is a `ValueError` that names the env.
        callbacks: A dict of functions, an object with such methods, or a class that each worker instantiates.
            All run in the worker that samples. Three take `(worker, episode)`, with the `EpisodeRecord` that
            `finished_episodes` later returns: `on_episode_start` before the first action, `on_episode_step`
            after each step, and `on_episode_end` after the last, when the env has already been reset.
            `postprocess_fragment(worker, fragment)` changes each fragment in place or returns another, and
            `on_sample_end(worker, fragments)` runs last.
        video_folder: Record each worker's first env in `video_folder/worker-INDEX`, on that worker's node. It
            needs moviepy, and an env with `render_mode="rgb_array"`.
        video_every: Record one episode in this many, from the first on.
        policy_mapping_fn: `policy_mapping_fn(agent_id)` gives the id of that agent's policy. The agent of a
            single-agent env is None. By default a sole policy plays every agent; of several, each plays the
            agent with its id. Where agents have different spaces, a policy gets those of its agent. One that
            has no agent must then be passed ready-built, and rules out `output` and `observation_filter`.
        episode_mapping_fn: `episode_mapping_fn(worker, episode)` runs in the worker before each episode and
            its `on_episode_start`, and returns `{agent_id: policy_id}` for it. An agent that it leaves out
            keeps its usual policy.
        policies_to_train: The ids for `trainable_policies` and `foreach_trainable_policy`; None for all.
        input: Where `sample` gets fragments. "sampler" is the envs. A dataset's path, a folder of datasets, a
            `DatasetReader` or a list of these gives their episodes without end: as many fragments as there
            are envs, of `fragment_length` steps or of whole episodes. A set with one policy takes any episode
            as that policy's. A function with no arguments, or an iterator, gives a `Fragment` or a list of
            them. From a dict of any of these to weights, each call draws one in proportion to its weight.
        shuffle_input: Read a dataset's episodes in an order that comes from `seed`, not in that of writing.
        output: A folder in which `sample` writes finished episodes as a Minari dataset. With several
            policies each has one, in `output/POLICY_ID-v0`, whose episodes are those of single agents. What
            came from `input` is not written.
        output_infos: Whether infos are written too.
        worker_resources: What each Ray actor reserves: a dict of "CPU", "GPU", "memory" and custom resources,
            by default `{"CPU": 1}`, or a function from the worker's index to one. A worker waits up to
            `start_timeout` for them. With `env_processes=k`, reserve k CPUs. A worker that reserves a GPU
            sees only that one, so build its policy with a class or function that moves it there. In a private
            cluster, workers reserve no CPU and cannot reserve TPUs. The local backend reserves nothing.
        **options: Those of `shmvec.workers.options.PoolOptions`, for the remote workers, except
            `start_method`, `pin_workers`, `caller_steps` and `restart`. `accelerate` holds for the local
            worker too. `step_timeout` covers one step of all a worker's envs with the policy's call, or one
            function of yours, and `start_timeout` covers building all its envs and compiling the filter.
            `worker_init` and a function for `worker_environ` get the worker's index, from 1; `worker_init(0)`
            runs if the local worker builds envs. On Ray, `max_restarts` has no limit by default.
    """

    def __init__(
        self,
        env_creator: Callable[[EnvContext], Any] | None,
        policies: Any,
        *,
        num_workers: int,
        context: bool = False,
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
        episode_mapping_fn: Callable[[Worker, EpisodeRecord], Mapping[Any, Hashable]] | None = None,
        policies_to_train: Iterable[Hashable] | None = None,
        input: Any = SAMPLER,
        shuffle_input: bool = True,
        output: str | os.PathLike[str] | None = None,
        output_infos: bool = True,
        worker_resources: Resources = None,
        **options: Unpack[WorkerSetOptions],
    ) -> None:
        check_integer("num_workers", num_workers, 0)
        parsed = parse_options(options, backend)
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
            context=bool(context),
            policy_mapping_fn=policy_mapping_fn,
            episode_mapping_fn=episode_mapping_fn,
            policies_to_train=to_train if isinstance(to_train, str) else list(to_train),  # type: ignore[arg-type]
        )
        self._inputs = Inputs(input, settings, shuffle_input)
        self._outputs, self._metrics = Outputs(), Metrics()
        if env_creator is None and (num_workers or local_env or self._inputs.live):
            raise ValueError("env_creator may be None only with num_workers=0 and an input that is not live")
        self._remote = RemoteWorkers(backend, settings, parsed, self._metrics, worker_resources)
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
            place = settings.place(0, num_workers, not num_workers, parsed)
            self._local = local = Worker(settings, place, self._metrics, spaces)
            cleanup.callback(local.stop)
            self._remote.follow(local)
            seen = {key: (space, local.action_spaces[key]) for key, space in local.observation_spaces.items()}
            self._inputs.check(seen)
            unknown = [key for key in policies if key not in seen]
            if unknown and episode_mapping_fn and (output is not None or observation_filter):
                raise ValueError(
                    f"output and observation_filter need the spaces of policy {unknown[0]!r}, but the "
                    "agents' spaces differ; have policy_mapping_fn give it an agent, or do without those two"
                )
            if output is not None:
                self._outputs.open(output, seen, len(policies) > 1, output_infos)
            self._remote.sync(local.policies, self._version)
        except BaseException:
            self._finalizer()
            raise
        atexit.register(self._finalizer)  # Last, so it runs before Ray and the steppers shut down.

    def local_worker(self) -> Worker:
        """The worker in this process, whose policies are the ones to train."""
        return self._local

    def remote_workers(self) -> list[RemoteWorker]:
        """A new list of the remote workers that are in the set now."""
        return list(self._remote.members)

    def trainable_policies(self) -> list[Hashable]:
        """A new list of the ids in `policies_to_train`."""
        return list(self._settings.policies_to_train)

    def sample(self, *, first_ready: bool = False) -> list[Fragment]:
        """The next fragments of every remote worker, or of the local one if there is none, or of `input`.

        `fragment_length` counts env steps, and each agent has a row for each step in which it acted.

        If the call raises or is interrupted, what the remote workers have sampled comes with the next call.

        After Ctrl-C, the local worker finishes its step and then raises, and the next call completes the same
        sample. If that step takes 3 s more, or a second Ctrl-C comes, it raises at once and keeps the steps
        before that one. If the envs were in the middle of the step, or with `context` the policies, their
        episodes end as truncated, and new ones with new seeds fill the sample. A second Ctrl-C inside
        shmvec's own bookkeeping, `postprocess_fragment` or `on_sample_end` drops the sample.

        If writing to `output` fails or is interrupted, the next call writes the same fragments, once, and
        returns them; `stop` writes them too. If the dataset refuses them, for an info that it cannot store,
        say, this call raises, and the next returns them unwritten.

        Args:
            first_ready: Return as soon as a worker is done. The others go on, and a later call returns their
                fragments.

        Returns:
            A list ordered by worker, env, agent and policy. The fragments are the caller's to keep and to
                change.
        """
        self._fill_pending(first_ready)
        fragments, self._outputs.pending = self._outputs.pending, []  # No call follows, and so no interrupt.
        return fragments

    @exclusive
    def _fill_pending(self, first_ready: bool) -> None:
        if not self._outputs.pending:  # Otherwise the last call was interrupted, or could not write.
            source = self._inputs.draw()
            pending = self._outputs.begin(written=source is None)
            if source is not None:
                count = max(len(self._remote.members), 1) * self._settings.envs_per_worker
                hold_interrupts(lambda _: pending.extend(source(count)))
            elif self._remote.members:
                self._remote.sample(first_ready, pending)
            else:
                self._local._sample_into(pending)
        self._outputs.write()

    @exclusive
    def sync_weights(self, policies: Iterable[Hashable] | None = None) -> int:
        """Send the local policies' weights, and their plain values that have changed, to the remote workers.

        A worker that is in the middle of a sample takes them afterwards, and is not waited for. For a policy
        with its own `get_weights` and `set_weights`, only those count. For any other:

        - Weights are the tensors, numpy arrays and JAX arrays that it can reach, by name. Those of a torch
          module are its `state_dict`.
        - Plain values are numbers, strings, enums and None in attributes, dicts, closures and the globals of
          your own code. Floats go out with the initial weights. After that a value goes out only when it has
          changed in the local policy, so one that you set on a single worker stays until then.

        These are not synced, and the first sync that finds one changed names it in a `RuntimeWarning`:

        - plain values in lists, in tuples, and in the objects of libraries other than torch modules;
        - a torch module's arrays and tensors that are not in its `state_dict`;
        - sets, bytes, the keys of a dict, and a function or an object of another class that takes the place
          of a value;
        - arrays that the policy gets from a `functools.cache` each time it is called.

        JAX keys, which include any JAX array of uint32 pairs, are neither synced nor reseeded, and the first
        sync that finds one warns of it. Make the key where the policy acts, as in
        `jax.random.key(np.random.randint(2**31))`. Each copy also keeps its own random generators and the
        private attributes of library objects, with no warning.

        An attribute or key that a worker's copy lacks is a `ValueError` for a weight, and a `RuntimeWarning`
        in the worker for a plain value.

        Args:
            policies: A list of policy ids; None for all.

        Returns:
            The new version: 1, 2, 3 and so on. The initial weights are version 0.
        """
        ids = self._settings.check_ids(policies, "policies")
        self._version += 1
        self._local.weights_versions.update(dict.fromkeys(ids, self._version))
        self._remote.sync({key: self._local.policies[key] for key in ids}, self._version)
        return self._version

    @exclusive
    def add_workers(self, count: int) -> list[RemoteWorker]:
        """Start more remote workers, with new indices and seeds and the weights of the last sync, and return
        them.

        In a set that has never had a remote worker, this also syncs.

        Args:
            count: How many; 0 or more.
        """
        added = self._remote.add(check_integer("count", count, 0), validate=False)
        if not self._remote.has_weights:  # Syncs store no weights while there are no remote workers.
            self.sync_weights()
        return added

    @exclusive
    def reset(self, workers: Iterable[RemoteWorker]) -> None:
        """Choose which remote workers are in the set. No env is reset.

        Args:
            workers: Remote workers of this set. Those left out live until their `stop` or the set's, and can
                be put back. A sample that they have not yet delivered is dropped.
        """
        self._remote.reset(workers)

    @exclusive
    def foreach_worker(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Run a function in every worker at the same time, and list the results, the local worker's first.

        If it raises in the local worker, the remote workers still run it. What it samples there is counted
        during the next call.

        Args:
            function: Called as `function(worker, *args)`, with the `Worker` in its own process.
            *args: Its further arguments. For remote workers these, the function and its result must be
                picklable.
        """
        calls = self._remote.start_apply(function, *args)
        return [self._local.apply(function, *args), *self._remote.finish(calls)]

    def foreach_worker_with_index(self, function: Callable[[Worker, int], Any]) -> list[Any]:
        """As `foreach_worker`, with each worker's index.

        Args:
            function: Called as `function(worker, worker.worker_index)`.
        """
        return self.foreach_worker(_with_index, function)

    def foreach_policy(self, function: Callable[[Any, Any], Any]) -> list[Any]:
        """One flat list with a function's result for each policy of each worker.

        Args:
            function: Called as `function(policy, policy_id)`, in the worker's process.
        """
        return [each for own in self.foreach_worker(Worker.foreach_policy, function) for each in own]

    def foreach_trainable_policy(self, function: Callable[[Any, Any], Any]) -> list[Any]:
        """As `foreach_policy`, for the policies in `policies_to_train`.

        Args:
            function: Called as `function(policy, policy_id)`, in the worker's process.
        """
        return [
            each for own in self.foreach_worker(Worker.foreach_trainable_policy, function) for each in own
        ]

    def foreach_env(self, function: Callable[[Any], Any]) -> list[list[Any]]:
        """For each worker, a list with a copy of a function's result for each env.

        The local worker's list is empty if it has built no envs.

        Args:
            function: Called as `function(env)`, with what `env_creator` returned, in the env's process.
        """
        return self.foreach_worker(Worker.foreach_env, function)

    def foreach_env_with_context(self, function: Callable[[Any, EnvContext], Any]) -> list[list[Any]]:
        """As `foreach_env`, with each env's `EnvContext` too.

        Args:
            function: Called as `function(env, context)`.
        """
        return self.foreach_worker(Worker.foreach_env_with_context, function)

    def finished_episodes(self) -> list[EpisodeRecord]:
        """Remove and return the records of the episodes that have ended since the last call; the latest
        10,000.
        """
        return self._metrics.take_episodes()

    def get_filters(self) -> dict[Hashable, dict[str, dict[str, Any]]]:
        """A copy of the merged statistics: `{policy_id: {leaf: {"count", "mean", "squares"}}}`."""
        return self._metrics.filters.export()

    @exclusive
    def set_filters(self, state: Mapping[Hashable, Mapping[str, Mapping[str, Any]]]) -> None:
        """Replace the observation filter's statistics, as when loading a checkpoint.

        Args:
            state: What `get_filters` returned. It is refused, and nothing changes, if it is for other spaces
                or policies, or if the set has no filter.
        """
        self._settings.check_ids(state, "state")
        if state and self._settings.observation_filter is None:
            raise ValueError('this set has no filter to restore; make it with observation_filter="mean_std"')
        self._metrics.filters.restore(state, {key: pair[0] for key, pair in self._local._spaces.items()})

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each remote worker, on its own machine."""
        return [pid for worker in self._remote.members if (pid := worker.pid) is not None]

    def stats(self) -> dict[str, Any]:
        """Counters since construction, which stay readable after `stop`.

        Returns:
            A new dict with "steps", "restarts", "weights_version", "episodes_written" (those on the disk),
                "accelerated" (the sorted class names of the accelerated layers of all envs) and "workers".
                That is a list with a dict for each remote worker there has been, of its "index", "pid",
                "steps", "restarts" and "weights_sent".
        """
        workers = [worker._stats() for worker in self._remote.everyone]
        return {
            "steps": self._local._steps + sum(worker["steps"] for worker in workers),
            "restarts": sum(worker["restarts"] for worker in workers),
            "weights_version": self._version,
            "episodes_written": self._outputs.episodes_written,
            "accelerated": sorted(self._local._accelerated | self._remote.accelerated),
            "workers": workers,
        }

    def stop(self) -> None:
        """Finish the datasets, close the envs and end the workers.

        Each env has `close_timeout` to close, and a worker that stays in its call for 3 s is killed. It can
        be repeated, and fragments stay valid. `close` is another name for it.
        """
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
