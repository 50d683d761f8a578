"""What every worker of a set is built from."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from gymnasium import Space

from shmvec.buffers.tree import Tree, shape_of
from shmvec.policy.context import check_takes_context
from shmvec.workers.options import Options, check_integer

CALLBACKS = "on_episode_start", "on_episode_step", "on_episode_end", "postprocess_fragment", "on_sample_end"
_NOT_FOR_SETS = "start_method", "pin_workers", "caller_steps", "restart"
_FOR_POOLS = "worker_threads", "start_timeout", "close_timeout", "accelerate"

#: An observation space and an action space, by agent or by policy.
Spaces = dict[Hashable, tuple[Space[Any], Space[Any]]]


class EnvContext(dict[str, Any]):
    """What `WorkerSet` passes to `env_creator`: a dict that is the env's own copy of `env_config`.

    Attributes:
        worker_index: 0 for the local worker, and from 1 for the remote ones.
        vector_index: The env's index among those of its worker.
        num_workers: How many remote workers the set had once this worker had joined it.
    """

    worker_index: int
    vector_index: int
    num_workers: int


@dataclasses.dataclass(frozen=True)
class Place:
    """Which worker this is."""

    index: int
    num_workers: int
    generation: int = 0  #: How many workers had this index before it.
    validates: bool = False  #: Whether it is the one to run `validate_env`.
    #: The options of its own pool of env processes.
    pool_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked arguments of `WorkerSet` that each worker needs. That class describes them."""

    env_creator: Callable[[EnvContext], Any] | None
    policies: dict[Hashable, Any]
    seed: int
    env_config: Mapping[str, Any]
    validate_env: Callable[[Any], Any] | None
    envs_per_worker: int
    env_processes: int
    fragment_length: int
    batch_mode: str
    max_steps: int | None
    reward_bound: float | None
    clip_actions: bool
    rescale_actions: bool
    observation_filter: str | None
    callbacks: Any
    video_folder: str | None
    video_every: int
    policy_mapping_fn: Callable[[Any], Hashable] | None
    episode_mapping_fn: Callable[[Any, Any], Mapping[Any, Hashable]] | None
    policies_to_train: list[Hashable]
    context: bool

    def __post_init__(self) -> None:
        if not (self.env_creator is None or callable(self.env_creator)):
            raise TypeError(
                f"env_creator is a {type(self.env_creator).__name__}, not a function that builds an env; "
                'pass one such as `lambda context: gymnasium.make("CartPole-v1")`'
            )
        _check_takes("env_creator", self.env_creator, "context")
        _check_takes("validate_env", self.validate_env, "env")
        _check_takes("policy_mapping_fn", self.policy_mapping_fn, "agent_id")
        _check_takes("episode_mapping_fn", self.episode_mapping_fn, "worker", "episode")
        check_integer("env_processes", self.env_processes, 0)
        for name in "envs_per_worker", "fragment_length", "video_every":
            check_integer(name, getattr(self, name), 1)
        if self.max_steps is not None:
            check_integer("max_steps", self.max_steps, 1)
        check_choice("batch_mode", self.batch_mode, "truncate_episodes", "complete_episodes")
        check_choice("observation_filter", self.observation_filter, None, "mean_std")
        if not self.policies:
            raise ValueError("policies is empty; pass a policy, or a dict of them by id")
        for policy_id, policy in self.policies.items():
            if not callable(policy):
                raise TypeError(
                    f"policy {policy_id!r} is a {type(policy).__name__}, which cannot be called with a "
                    "batch of observations"
                )
            if self.context:
                check_takes_context(policy)
            if self.is_builder(policy):
                _check_takes(
                    f"the builder of policy {policy_id!r}", policy, "observation_space", "action_space"
                )
        self.check_ids(self.policies_to_train, "policies_to_train")
        self._check_callbacks()

    def place(self, index: int, num_workers: int, validates: bool, options: Options) -> Place:
        """That of a new worker. The set itself times a remote worker's steps, and runs its `worker_init`."""
        pool = {name: getattr(options, name) for name in _FOR_POOLS}
        if index:
            pool["worker_environ"] = options.environ_of(index)
        else:
            pool["step_timeout"] = options.step_timeout
        if options.worker_init is not None and (self.env_processes or not index):
            pool["worker_init"] = functools.partial(_init_as, options.worker_init, index)
        return Place(index, num_workers, 0, validates, pool)

    def check_ids(self, ids: Any, name: str) -> list[Hashable]:
        """These policy ids as a list; None stands for all."""
        if isinstance(ids, str):
            raise TypeError(f"{name} must be a list of policy ids, such as [{ids!r}]")
        ids = list(self.policies if ids is None else ids)
        if unknown := [each for each in ids if each not in self.policies]:
            raise ValueError(f"{name} names the policy {unknown[0]!r}, but the ids are {list(self.policies)}")
        return list(dict.fromkeys(ids))

    def is_builder(self, policy: Any) -> bool:
        """Whether this is a class, or else a function that needs two arguments where no policy does."""
        if isinstance(policy, type):
            return True
        if self.context:
            return isinstance(policy, functools.partial) and self.is_builder(policy.func)
        if not (
            inspect.isfunction(policy) or inspect.ismethod(policy) or isinstance(policy, functools.partial)
        ):
            return False
        parameters = inspect.signature(policy).parameters.values()
        return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2

    def has_policy_for(self, agent: Hashable) -> bool:
        return self.policy_mapping_fn is not None or len(self.policies) == 1 or agent in self.policies

    def policy_of(self, agent: Hashable) -> Hashable:
        """The agent's policy wherever `episode_mapping_fn` chooses no other."""
        if self.policy_mapping_fn is not None:
            return self.check_ids([self.policy_mapping_fn(agent)], f"policy_mapping_fn({agent!r})")[0]
        if len(ids := list(self.policies)) == 1:
            return ids[0]
        if agent not in self.policies:
            also = ", or have episode_mapping_fn name every agent" if self.episode_mapping_fn else ""
            raise ValueError(f"which of {ids} is to play agent {agent!r}? Pass policy_mapping_fn{also}")
        return agent

    def make_callbacks(self) -> dict[str, Callable[..., Any]]:
        given = self.callbacks() if isinstance(self.callbacks, type) else self.callbacks
        if isinstance(given, Mapping):
            return dict(given)
        return {name: getattr(given, name) for name in CALLBACKS if hasattr(given, name)}

    def _check_callbacks(self) -> None:
        given = self.callbacks
        if given is None:
            return
        ours = [name for name in dir(given) if name.startswith(("on_", "postprocess_"))]
        names = list(given) if isinstance(given, Mapping) else ours
        if set(names) - set(CALLBACKS) or not (names or isinstance(given, Mapping)):
            raise ValueError(f"callbacks may have {', '.join(CALLBACKS)}, but has {names or 'none of them'}")


def parse_options(options: Mapping[str, Any], backend: str) -> Options:
    check_choice("backend", backend, "local", "ray")
    if refused := [name for name in _NOT_FOR_SETS if name in options]:
        raise TypeError(f"a WorkerSet does not take the option {refused[0]!r}")
    return Options.parse({"max_restarts": sys.maxsize, **options} if backend == "ray" else options)


def _init_as(worker_init: Callable[[int], object], index: int, process: int) -> None:
    """The env processes of a worker count as that worker."""
    worker_init(index)


def alike(one: Iterable[Any], other: Iterable[Any]) -> bool:
    """Whether the values of these spaces have the same nesting, shapes and dtypes."""
    pairs = zip(one, other, strict=True)
    return all(Tree(shape_of(a), "").matches(Tree(shape_of(b), "")) for a, b in pairs)


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def _check_takes(name: str, function: Any, *arguments: str) -> None:
    """So that the error says what is wanted, and comes before any worker starts."""
    if function is None:
        return
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except ValueError:  # Some built-in functions do not tell.
        return
    except TypeError as error:
        raise TypeError(
            f"{name} must take ({', '.join(arguments)}), but {function!r} does not: {error}"
        ) from None
