"""A normaliser at work on one rollout. Importing this loads numba."""

import copy
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import Space

from shmvec.buffers.tree import Array, Leaf, Tree
from shmvec.compiled.stats import EPSILON, NotFiniteError, RunningStats
from shmvec.rollouts.normalizer import Normalizer, Statistics

_MASK_NAMES = re.compile("mask|legal|avail", re.IGNORECASE)


class Scaling:
    """The normaliser itself changes only once the rollout is complete."""

    def __init__(self, normalizer: Normalizer, tree: Tree, alive: Mapping[int, int]) -> None:
        """`alive` maps each leaf of an agent's observation to the leaf that tells whether it is alive."""
        if not isinstance(normalizer, Normalizer):
            raise TypeError(f"normalizer must be a shmvec.Normalizer or None, not {normalizer!r}")
        self._normalizer, self._alive = normalizer, alive
        self._clip, self._frozen = normalizer.clip or math.inf, normalizer.frozen
        #: Those that are normalised, by their index in the tree.
        self.leaves = _chosen_leaves(tree, normalizer.keys) if normalizer.observations else {}
        known, self._returns = normalizer._statistics
        shapes = {leaf.path: leaf.shape for leaf in self.leaves.values()}
        if known and (known_shapes := {path: stats.mean.shape for path, stats in known.items()}) != shapes:
            raise ValueError(
                f"the normaliser is for {_describe(known_shapes)}, but the envs have {_describe(shapes)}; "
                "use a new one"
            )
        stats = {i: known.get(leaf.path, RunningStats.empty(leaf.shape)) for i, leaf in self.leaves.items()}
        self.is_new = not known  #: Whether it has seen no observation yet.
        # By a group's first env, the last step counted; and the result. One store changes both.
        self._counted: tuple[dict[int, int], dict[int, RunningStats]] = {}, stats

    def frozen(self) -> Self:
        """A copy that applies the present statistics, and counts nothing."""
        copied = copy.copy(self)
        copied._frozen = True
        return copied

    def warn_of_masks(self, space: Space[Any], obs: Sequence[Array]) -> None:
        """`obs` has a column [N, ...] for each leaf."""
        names = [leaf.name for i, leaf in self.leaves.items() if _looks_like_mask(leaf, space, obs[i])]
        if names and self._normalizer.keys is None:
            warnings.warn(
                f"{names[0]} looks like a mask, and normalising turns its zeros into other numbers; name the "
                "parts to normalise with Normalizer(keys=[...])",
                RuntimeWarning,
                stacklevel=8,
            )

    def count(self, t: int, columns: Sequence[Array], env_ids: Array) -> None:
        """Add a group's observations of step t, a column [n, ...] for each leaf, unless they are in."""
        (last, stats), group = self._counted, env_ids.item(0)
        if self._frozen or last.get(group, -1) >= t:
            return
        updated = {}
        for index, leaf in self.leaves.items():
            rows = columns[self._alive[index]] if index in self._alive else slice(None)
            try:
                updated[index] = stats[index].updated(columns[index][rows])
            except NotFiniteError as error:
                raise _not_finite_error(env_ids[rows][error.row], leaf.name, error) from None
        self._counted = last | {group: t}, updated

    def scale(self, index: int, batch: Array) -> Array:
        return self._counted[1][index].normalize(batch, self._clip)

    def finish(
        self, rewards: Array, ended: Array, discounted: Array, alive: Array | None
    ) -> tuple[Array, Array]:
        """Scale a rollout's rewards [T, N], all alike, and hand the statistics to the normaliser.

        `discounted` [N] are the returns of the running episodes before it. Those after it come second.
        With A agents, all have a last axis of A, and only the steps in which an agent was `alive` count.
        Vector rewards have more axes than `ended`. Their entries share the scale, and so keep their ratios.
        """
        normalizer, stats = self._normalizer, self._returns
        if normalizer.rewards:
            ended = np.expand_dims(ended, tuple(range(ended.ndim, rewards.ndim)))
            returns, kept = np.empty(rewards.shape), np.where(ended, 0.0, normalizer.gamma)
            if not (finite := np.isfinite(rewards)).all():
                at = tuple(np.argwhere(~finite)[0])
                raise _not_finite_error(at[1], "the reward", f"it is {rewards[at]}, which cannot be scaled")
            for t in range(len(rewards)):
                discounted = np.add(discounted, rewards[t], out=returns[t]) * kept[t]
            if not self._frozen:
                try:
                    stats = stats.updated(returns if alive is None else returns[alive])
                except NotFiniteError as error:
                    env = (np.ones(returns.shape) if alive is None else alive).nonzero()[1][error.row]
                    raise _not_finite_error(env, "the discounted return", error) from None
            rewards = np.clip(rewards / math.sqrt(stats.var + EPSILON), -self._clip, self._clip)
        if not self._frozen:
            obs = {leaf.path: self._counted[1][index] for index, leaf in self.leaves.items()}
            normalizer._statistics = Statistics(obs, stats)
        return rewards, discounted


def _chosen_leaves(tree: Tree, keys: Sequence[Any] | None) -> dict[int, Leaf]:
    floats = {
        i: leaf for i, leaf in enumerate(tree.leaves) if leaf.dtype is not None and leaf.dtype.kind == "f"
    }
    if not floats:
        raise ValueError(
            "only floating-point observations are normalised, and this space has none; "
            "use Normalizer(observations=False)"
        )
    chosen: set[int] = set()
    for key in keys or [()]:
        path = key if isinstance(key, tuple) else (key,)
        if not (found := {index for index, leaf in floats.items() if leaf.path[: len(path)] == path}):
            raise ValueError(
                f"the normaliser's key {key!r} leads to no floating-point observation; those are "
                + ", ".join(leaf.name for leaf in floats.values())
            )
        chosen |= found
    return {index: floats[index] for index in sorted(chosen)}


def _looks_like_mask(leaf: Leaf, space: Any, values: Array) -> bool:
    """It is named like one, or is a part that runs from 0 to 1 and holds both of those and nothing else."""
    if _MASK_NAMES.search(leaf.name):
        return True
    box = leaf.pick(space)
    is_unit = bool(leaf.path) and (box.low == 0).all() and (box.high == 1).all()
    return is_unit and np.unique(values).tolist() == [0, 1]


def _not_finite_error(env: Any, name: str, why: object) -> ValueError:
    return ValueError(f"env {env}: {name}: {why}; call reset to drop the unfinished rollout")


def _describe(shapes: Mapping[tuple[Any, ...], tuple[int, ...]]) -> str:
    names = {"".join(f"[{key!r}]" for key in path): shape for path, shape in shapes.items()}
    return " and ".join(f"observation{name} of shape {shape}" for name, shape in names.items()) or "none"
