"""Whole episodes, played by a fixed policy inside the workers."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import numpy as np

from shmvec.buffers.tree import Tree
from shmvec.envs.rewards import clipped, reward_bound
from shmvec.episodes.episode import Episode
from shmvec.episodes.exploration import (
    OUNoise,
    check_discrete,
    check_epsilon,
    check_noise,
    is_continuous,
    noisy_actions,
    random_actions,
)
from shmvec.episodes.infos import sendable_info
from shmvec.episodes.play import Trees, context_of, play, seeded_reset, stack_actions, stack_obs, with_env
from shmvec.episodes.tasks import heartbeat, map_tasks
from shmvec.episodes.trials import MOST_TRIALS, TrialRunner, counts_on_return
from shmvec.policy.context import check_takes_context
from shmvec.policy.randomness import Streams
from shmvec.policy.sync import Update, fresh_copy
from shmvec.policy.torch_policies import as_policy
from shmvec.workers.gate import exclusive
from shmvec.workers.options import PoolOptions, check_integer
from shmvec.workers.session import Session


class EpisodeSampler(TrialRunner):
    """Plays whole episodes with a policy that runs in the workers, which last between calls.

    Each episode starts from a copy of the policy as it is at the call, so training it in place needs no sync,
    and what it changes during an episode is dropped. Episode k, counted across calls, depends only on the
    policy, the seed and k. A call that fails counts no episodes. There is one env in each worker, and any of
    them may play any episode, so `call` and `set_attr` should change all of them alike.

    The copy is written once to shared memory, and holds all that the policy refers to:

    - Arrays and tensors that share memory, such as a flat vector and each layer's view of it, still do.
    - Tensors arrive on the CPU, without gradients. A module keeps its train or eval mode.
    - JAX arrays, pytrees and `jax.jit` functions are copied. A JAX key is not reseeded, so every episode
      would draw the same from it, and a `RuntimeWarning` names it.
    - A function from `torch.compile` runs uncompiled, which can round differently. A module from it stays
      compiled, as does a decorated function that workers can import.
    - Workers use their own import of a library's globals, and of a global that is read only by a computed
      name or by a numba function.
    - They also use their own import of a global that cannot be pickled, such as a lock. If it holds tensors
      or writable arrays, that is a `TypeError`; if it holds other values, a `RuntimeWarning`. Both name it.
    - A function of yours under `functools.cache` has its own cache in each worker. Trainable torch weights in
      your cache are a `TypeError`, and arrays in it that change between calls a `RuntimeWarning`.

    Workers import the policy's libraries under `start_timeout`. What JAX or torch compiles during an episode
    counts against `step_timeout`.

    Args:
        env_fn: Builds one env. It is called once in each worker.
        policy: A function, callable object or torch module, from one observation to one action, which may
            be a tensor. The action's shape is checked, and its bounds are not. A module gets the observation
            as for `torch_policy`, but with no batch axis. All that the policy refers to must be picklable.
            Assign to the attribute to replace it.
        seed: An integer from 0. None draws one, which the attribute then holds.
        max_steps: Truncates an episode after this many steps; None for no limit.
        clip_rewards: True clips each reward to [-1, 1], and a number c to [-c, c].
        noise: An `OUNoise` to add to the actions, whose space must be a Box of floats.
        context: Whether the call is `policy(obs, ctx)`, with a `PolicyContext` that has no batch axis:
            `infos` is a copy of the dict that came with the observation, `is_first` a bool, and `env_ids` 0.
            A torch module gets `ctx` as it is. What `torch_policy` returns takes no context, and is refused.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.

    Attributes:
        observation_space, action_space: Those of one env.
    """

    def __init__(
        self,
        env_fn: Callable[[], Any],
        policy: Callable[..., Any],
        *,
        seed: int | None = 0,
        max_steps: int | None = None,
        clip_rewards: bool | float = False,
        noise: OUNoise | None = None,
        context: bool = False,
        **options: Unpack[PoolOptions],
    ) -> None:
        if policy is None:
            raise TypeError("policy must be a function from one observation to an action, not None")
        if not isinstance(noise, OUNoise | None):
            raise TypeError(f"noise must be None or a shmvec.OUNoise(mu, theta, sigma), not {noise!r}")
        self._reward_bound, self._context = reward_bound(clip_rewards), bool(context)
        super().__init__(env_fn, policy, seed, max_steps, None, options)
        self.policy, self._noise = policy, noise
        if noise is not None:
            try:
                check_noise(noise, self.action_space)
            except ValueError:
                self.close()
                raise

    @counts_on_return
    @exclusive
    def sample(self, n: int, epsilon: float | None = None) -> list[Episode]:
        """Play the next episodes, and return them in order.

        Args:
            n: How many, from 0 to 10,000,000.
            epsilon: From 0 to 1; None is 0. Each episode draws a rate uniformly from a third of it to three
                times it. At that rate a uniformly random action, which obeys no mask, replaces the policy's.
                The policy still sees every observation. Actions must be Discrete, MultiDiscrete, MultiBinary
                or nestings of those.
        """
        n = check_integer("n", n, 0, MOST_TRIALS)
        if rate := check_epsilon(epsilon):
            check_discrete(self._trees.actions)
        if self._context:
            check_takes_context(self.policy)
        snapshot = self._sender.snapshot(self.policy)
        plan = _Plan(
            snapshot, self._trees, self._max_steps, self._reward_bound, self._noise, rate, self._context
        )
        with self._own_streams:
            episodes = map_tasks(
                self._stepper.group, _play, n, self.seed, self._done, plan, descriptors=[snapshot.stored]
            )
        self._done += n
        return episodes

    @counts_on_return
    def play_n_episodes(
        self, n: int, exploration_epsilon: float | None = None
    ) -> tuple[list[list[Any]], list[list[Any]], list[list[float]]]:
        """As `sample`, but with the episodes as lists.

        Args:
            n: How many episodes.
            exploration_epsilon: The `epsilon` of `sample`, but ignored if all actions are continuous.

        Returns:
            `states, actions, rewards`. Each has a list of T entries for each episode. `states` holds the
                observation before each action, so the last observation is left out.
        """
        epsilon = check_epsilon(exploration_epsilon)
        episodes = self.sample(n, None if is_continuous(self._trees.actions) else epsilon)
        return (
            [_steps(self._trees.obs, episode.obs, len(episode)) for episode in episodes],
            [_steps(self._trees.actions, episode.actions, len(episode)) for episode in episodes],
            [episode.rewards.tolist() for episode in episodes],
        )


def _steps(tree: Tree, batch: Any, count: int) -> list[Any]:
    return list(itertools.islice(tree.unstack([leaf.pick(batch) for leaf in tree.leaves]), count))


class _Plan(NamedTuple):
    snapshot: Update
    trees: Trees
    max_steps: int | None
    reward_bound: float | None
    noise: OUNoise | None
    epsilon: float
    context: bool


def _play(session: Session, index: int, seed: int, first: int, plan: _Plan) -> Episode:
    streams, trees = Streams(seed, first + index), plan.trees

    def episode(env: Any) -> Episode:
        explore, rate = None, 0.0
        if plan.epsilon:
            explore, rate = random_actions(env.action_space, plan.epsilon, streams.seed_of("exploration"))
        elif plan.noise is not None:
            explore = noisy_actions(env.action_space, plan.noise, streams.seed_of("exploration"))
        with fresh_copy(session, plan.snapshot, streams) as policy:
            (obs, info), beat = seeded_reset(env, streams), heartbeat(session)
            act, context = (
                (policy, context_of(info, is_first=True)) if plan.context else (as_policy(policy), None)
            )
            played = play(
                env, act, obs, trees, beat, max_steps=plan.max_steps, explore=explore, context=context
            )
        return Episode(
            stack_obs(trees.obs, played.obs),
            stack_actions(trees.actions, played.actions),
            clipped(np.array(played.rewards), plan.reward_bound),
            played.terminated,
            played.truncated,
            rate,
            streams.env_seed,
            sendable_info(played.info),
        )

    return with_env(session, 0, f"episode {streams.number}", episode)
