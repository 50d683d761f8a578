"""What EpisodeSampler and ParameterEvaluator share: copies of one env, and numbered, seeded trials."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from gymnasium import Space

from shmvec.episodes.play import Trees
from shmvec.errors import UsageError
from shmvec.ipc import linux
from shmvec.policy.randomness import GlobalStreams, check_seed
from shmvec.policy.sync import Sender
from shmvec.stepping.pool import EnvOwner
from shmvec.stepping.stepper import Stepper
from shmvec.workers.options import Options, check_integer

P = ParamSpec("P")
T = TypeVar("T")
Runner = TypeVar("Runner")

MOST_TRIALS = 10_000_000  # In one call. Their results would not fit in memory long before there were more.


def counts_on_return(method: Callable[Concatenate[Runner, P], T]) -> Callable[Concatenate[Runner, P], T]:
    """Take back the trials that a method has counted if an interrupt keeps it from returning them."""

    @functools.wraps(method)
    def counting(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        before = self._done
        try:
            result = method(self, *args, **kwargs)
        except UsageError:  # It has changed nothing, and another thread may be counting.
            raise
        except BaseException:
            self._done = before
            raise
        return result

    return counting


class TrialRunner(EnvOwner):
    observation_space: Space[Any]  #: Of one env.
    action_space: Space[Any]  #: Of one env.

    def __init__(
        self,
        env_fn: Callable[[], Any],
        policy: Any,
        seed: int | None,
        max_steps: int | None,
        num_envs: int | None,
        options: Mapping[str, Any],
    ) -> None:
        if not callable(env_fn):
            raise TypeError(
                f"env_fn must be a function that builds an env, since each worker needs its own, but is a "
                f'{type(env_fn).__name__}; pass one such as `lambda: gymnasium.make("CartPole-v1")`'
            )
        self.seed = check_seed(seed)
        self._max_steps = None if max_steps is None else check_integer("max_steps", max_steps, 1)
        self._done = 0  # Trials so far. A call that fails counts none.
        workers = Options.parse(options).num_workers
        if num_envs is None:
            num_envs = linux.usable_cores() if workers is None else max(workers, 1)
        self._sender = Sender()
        libraries = [] if policy is None else self._sender.snapshot(policy).libraries
        # Workers import these as they start, so that `step_timeout` does not count it.
        libraries = [*libraries, "shmvec.episodes.sampler", "shmvec.episodes.scoring"]
        factory = functools.partial(env_fn)  # So that a compiled env is built as a single one.
        count = check_integer("num_envs", num_envs, 1)
        self._stepper = stepper = Stepper([factory] * count, options, libraries=libraries)
        self._gate = stepper.gate
        self._trees = Trees(stepper.obs_tree, stepper.action_tree)
        self.observation_space, self.action_space = stepper.specs[0][:2]
        # Trials seed the global generators of the process that they run in, which may be this one.
        inline = len(self.worker_pids) < len(stepper.splits)
        self._own_streams = GlobalStreams(0) if inline else contextlib.nullcontext()
