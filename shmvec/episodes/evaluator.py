"""Scores parameter vectors for black-box search."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from shmvec.buffers.actions import as_array
from shmvec.buffers.tree import Array
from shmvec.episodes.scoring import Plan, Score, evaluate, resume, show_context
from shmvec.episodes.tasks import finish_tasks, map_tasks, start_task
from shmvec.episodes.trials import MOST_TRIALS, TrialRunner, counts_on_return
from shmvec.episodes.vectors import vector_size
from shmvec.errors import UsageError
from shmvec.policy.shared import share
from shmvec.workers.gate import exclusive
from shmvec.workers.options import PoolOptions, check_integer

Infos = list[dict[Any, Any]]


class ParameterEvaluator(TrialRunner):
    """Scores parameter vectors, each on a freshly reset env in whichever worker is idle.

    Evaluation k, counted across calls, depends only on its vector, the seed and k. A call that fails counts
    no evaluations. The policy is copied at each call, as for `EpisodeSampler`, and yours is never written to.
    A vector becomes its weights in the first of these ways that fits:

    - A function of two arguments is called as `policy(params, obs)`.
    - An object with `get_weights` and `set_weights` gets the vector cut like the array, list or dict that
      `get_weights` returns.
    - A torch module, or a policy that holds some, has its parameters filled in the order of
      `torch.nn.utils.parameters_to_vector`. Buffers stay.
    - Any other callable has its writable float arrays filled, in the order of its attributes. A view of
      another of them is not counted again. If it has none, its float JAX arrays are filled.

    Args:
        env_fn: Builds one env.
        seed: An integer from 0. None draws one, which the attribute then holds.
        policy: With None, a vector is the action of a single step, and the env gets its own copy in your
            dtype. Otherwise it is this policy's weights for a whole episode.
        common_random_numbers: Give all evaluations of one call the same seeds, so that their scores differ
            only by the vectors. The next call gets other seeds.
        max_steps: Truncates an episode after this many steps. It needs a `policy`.
        num_envs: The most vectors in a wave of `sample_contextual`; by default one for each worker. A wave
            waits for its slowest worker, so more help when evaluation times vary. Set it too if `dist` is
            sensitive to how contexts are batched, and results must not depend on the worker count.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.

    Attributes:
        observation_space, action_space: Those of one env.
    """

    def __init__(
        self,
        env_fn: Callable[[], Any],
        *,
        seed: int | None = 0,
        policy: Callable[..., Any] | None = None,
        common_random_numbers: bool = False,
        max_steps: int | None = None,
        num_envs: int | None = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        if policy is None and max_steps is not None:
            raise ValueError("max_steps needs a policy: without one, each evaluation is a single step")
        if callable(policy):
            vector_size(policy)
        super().__init__(env_fn, policy, seed, max_steps, num_envs, options)
        self.policy, self._common = policy, bool(common_random_numbers)

    @property
    def num_params(self) -> int | None:
        """The length d of a vector; None for a function `policy(params, obs)`, which takes any length."""
        shape = self._vector_shape()
        return None if shape is None else int(np.prod(shape))

    @counts_on_return
    @exclusive
    def __call__(self, params: ArrayLike) -> tuple[Any, Array, Array, Infos]:
        """Score vectors. The results are in their order, and are the caller's to keep and to change.

        Args:
            params: Real numbers [n, d], or one vector [d], which counts as n = 1. n may be 0.

        Returns:
            obs: [n, ...]: the last observation of each evaluation, never that of a reset.
            rewards: float64 [n]: the step's reward, or with a policy the episode's return.
            dones: bool [n]: terminated or truncated; always true with a policy.
            infos: A list of n dicts, each of the last step. With a policy they have "episode_length" too.
        """
        vectors = self._as_vectors(params, "params")
        plan = self._plan()
        descriptors = [*plan.descriptors, share(vectors, "the parameter vectors")]
        with self._own_streams:
            scores = map_tasks(self._stepper.group, evaluate, len(vectors), plan, descriptors=descriptors)
        self._done += len(scores)
        return self._trees.obs.stack([score.obs for score in scores]), *_outcomes(scores)

    @counts_on_return
    @exclusive
    def sample_contextual(self, dist: Any, n: int) -> tuple[Array, Any, Array, Array, Infos]:
        """Score vectors that depend on the reset observations, in waves of up to `num_envs`.

        After Ctrl-C, the workers first finish their wave. An env that is restarted between its reset and its
        step is reset with the same seed; if that gives another context, the call raises `ShmvecError`.

        Args:
            dist: `dist.sample(contexts)` is called in this process, once for each wave, with the observations
                [k, ...] of its resets. It returns `(params, contexts)`, with k rows each.
            n: How many vectors to score; at least 1.

        Returns:
            `params` [n, d] and `contexts` [n, ...] as `dist` returned them, then `rewards, dones, infos` as
                from a plain call.
        """
        n = check_integer("n", n, 1, MOST_TRIALS)
        if not callable(getattr(dist, "sample", None)):
            raise TypeError(f"dist must have a method sample(contexts), but is a {type(dist).__name__}")
        plan, splits = self._plan(), self._stepper.splits
        # Round the workers, so that a short wave is spread over them too.
        places = sorted((row, worker) for worker, envs in enumerate(splits) for row in range(len(envs)))
        params, contexts, scores = [], [], []
        for start in range(0, n, len(places)):
            wave = range(start, min(start + len(places), n))
            seen = self._run_wave(show_context, plan, places, [(index,) for index in wave])
            vectors, returned = self._draw(dist, seen)
            scores += self._run_wave(resume, plan, places, list(zip(wave, vectors, seen, strict=True)))
            params.append(vectors)
            contexts.append(returned)
        self._done += n
        joined = [
            np.concatenate(waves) if leaf.dtype is not None else tuple(itertools.chain(*waves))
            for leaf, *waves in zip(self._trees.obs.leaves, *contexts, strict=True)
        ]
        return np.concatenate(params), self._trees.obs.nest(joined), *_outcomes(scores)

    def _plan(self) -> Plan:
        snapshot = None if self.policy is None else self._sender.snapshot(self.policy)
        return Plan(self._trees, self.seed, self._done, self._common, snapshot, self._max_steps)

    def _run_wave(
        self, task: Callable[..., Any], plan: Plan, places: Sequence[tuple[int, int]], each: Sequence[Any]
    ) -> list[Any]:
        with self._own_streams:
            tickets = [
                start_task(self._stepper.group, worker, task, row, plan, *args, descriptors=plan.descriptors)
                for (row, worker), args in zip(places, each, strict=False)
            ]
            return finish_tasks(self._stepper.group, tickets)

    def _draw(self, dist: Any, seen: Sequence[Any]) -> tuple[Array, list[Any]]:
        """Copies of one wave's vectors, and of each leaf of its contexts."""
        tree = self._trees.obs
        drawn = dist.sample(tree.stack(seen))
        if not (isinstance(drawn, tuple | list) and len(drawn) == 2):
            raise TypeError(f"dist.sample must return (params, contexts), not a {type(drawn).__name__}")
        vectors = np.array(self._as_vectors(drawn[0], "the params from dist.sample"))
        parts = [
            tuple(leaf.pick(drawn[1])) if leaf.dtype is None else as_array(leaf.pick(drawn[1])).copy()
            for leaf in tree.leaves
        ]
        counts = {len(part) if isinstance(part, tuple) or part.ndim else 0 for part in parts}
        if counts | {len(vectors)} != {len(seen)}:
            raise ValueError(
                f"dist.sample got {len(seen)} contexts, but returned {len(vectors)} vectors and "
                f"{min(counts)} contexts; it must return one of each for each"
            )
        return vectors, parts

    def _vector_shape(self) -> tuple[int, ...] | None:
        if self.policy is not None:
            return None if (size := vector_size(self.policy)) is None else (size,)
        tree = self._trees.actions
        if not tree.is_leaf or tree.leaves[0].dtype is None:
            raise UsageError(
                f"a vector cannot be an action of {self.action_space}; flatten it, or pass policy="
            )
        return tree.leaves[0].shape

    def _as_vectors(self, params: Any, name: str) -> Array:
        """Contiguous, [n, ...], and in the caller's dtype."""
        shape = self._vector_shape()
        try:
            vectors = as_array(params)
        except ValueError:
            raise ValueError(f"{name} must be vectors of one length, but is ragged") from None
        if vectors.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, not {vectors.dtype} values")
        if vectors.shape == (0,):
            return vectors.reshape(0, *shape or ())
        given = vectors.shape
        if vectors.ndim == (1 if shape is None else len(shape)):
            vectors = vectors[None]
        if vectors.ndim < 2 if shape is None else vectors.shape[1:] != shape or not vectors.ndim:
            owner = "the env's action has" if self.policy is None else "the policy's weights make"
            expected = "a vector has one dimension" if shape is None else f"{owner} shape {shape}"
            raise ValueError(f"{name} has shape {given}, but {expected}; pass one vector, or one in each row")
        check_integer(f"the number of {name}", len(vectors), 0, MOST_TRIALS)
        return np.ascontiguousarray(vectors)


def _outcomes(scores: Sequence[Score]) -> tuple[Array, Array, Infos]:
    rewards = np.array([score.reward for score in scores], np.float64)
    return rewards, np.array([score.done for score in scores], bool), [score.info for score in scores]
