"""The worker's side of ParameterEvaluator."""

from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.tree import Array, Tree
from shmvec.envs.block import as_reward
from shmvec.episodes.infos import own_info
from shmvec.episodes.play import Trees, own_obs, play, seeded_reset, with_env
from shmvec.episodes.tasks import heartbeat
from shmvec.episodes.vectors import with_vector
from shmvec.errors import ShmvecError
from shmvec.ipc.descriptors import Descriptor
from shmvec.policy.randomness import Streams
from shmvec.policy.shared import SharedValue
from shmvec.policy.sync import Update, fresh_copy
from shmvec.workers.session import Session


class Plan(NamedTuple):
    """What all evaluations of one call have in common."""

    trees: Trees
    seed: int
    first: int  #: The number of the call's first evaluation.
    common_random_numbers: bool
    snapshot: Update | None
    max_steps: int | None

    @property
    def descriptors(self) -> list[Descriptor]:
        return [] if self.snapshot is None else [self.snapshot.stored]

    def streams(self, index: int) -> Streams:
        return Streams(self.seed, self.first + (0 if self.common_random_numbers else index))

    def name(self, index: int) -> str:
        return f"the evaluation of vector {index}"


class Score(NamedTuple):
    obs: Any
    reward: float
    done: bool
    info: dict[Any, Any]


def evaluate(session: Session, index: int, plan: Plan) -> Score:
    """Score one of the vectors, whose descriptor follows those of the plan."""
    vector = SharedValue(session.descriptors[len(plan.descriptors)]).view()[index, ...]
    session.state.pop((show_context, 0), None)  # If `dist.sample` is the caller, `resume` must reset again.

    def score(env: Any) -> Score:
        return _score(session, env, seeded_reset(env, plan.streams(index))[0], vector, index, plan)

    return with_env(session, 0, plan.name(index), score)


def show_context(session: Session, row: int, plan: Plan, index: int) -> Any:
    """Reset an env, which then waits for `resume`, and return its observation."""

    def show(env: Any) -> Any:
        obs = session.state[show_context, row] = seeded_reset(env, plan.streams(index))[0]
        return own_obs(plan.trees.obs, obs)

    return with_env(session, row, plan.name(index), show)


def resume(session: Session, row: int, plan: Plan, index: int, vector: Array, context: Any) -> Score:
    """Score a vector from the context that it was drawn for."""

    def score(env: Any) -> Score:
        if (show_context, row) in session.state:
            obs = session.state.pop((show_context, row))
        else:  # The worker that reset the env has been replaced, or the env has been used since.
            obs, _ = seeded_reset(env, plan.streams(index))
            if not _same(plan.trees.obs, own_obs(plan.trees.obs, obs), context):
                raise ShmvecError(
                    "a restart or another call lost this vector's context, and the same seed gave another; "
                    "let the env's reset depend on its seed alone"
                )
        return _score(session, env, obs, vector, index, plan)

    return with_env(session, row, plan.name(index), score)


def _score(session: Session, env: Any, obs: Any, vector: Array, index: int, plan: Plan) -> Score:
    # The global generators are seeded anew: since its reset, the env's neighbours may have drawn from them.
    streams, trees, beat = plan.streams(index), plan.trees, heartbeat(session)
    if plan.snapshot is None:
        streams.seed_surroundings(env, "step")
        obs, reward, terminated, truncated, info = env.step(vector.copy()[()])
        beat()
        return Score(
            own_obs(trees.obs, obs), as_reward(reward), bool(terminated or truncated), own_info(info)
        )
    with fresh_copy(session, plan.snapshot, streams) as policy:
        streams.seed_surroundings(env, "step")
        act = with_vector(policy, vector.copy())
        played = play(env, act, obs, trees, beat, max_steps=plan.max_steps, record=False)
    info = {"episode_length": len(played.rewards)} | own_info(played.info)
    return Score(own_obs(trees.obs, played.obs[-1]), float(np.sum(played.rewards)), True, info)


def _same(tree: Tree, one: Any, other: Any) -> bool:
    parts = ((leaf, leaf.pick(one), leaf.pick(other)) for leaf in tree.leaves)
    return all(
        repr(a) == repr(b) if leaf.dtype is None else a.tobytes() == b.tobytes() for leaf, a, b in parts
    )
