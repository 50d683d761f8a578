"""The observation filter of each policy, whose statistics are merged across workers."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces

from shmvec.buffers.columns import blank
from shmvec.buffers.tree import Array, Tree, shape_of

if TYPE_CHECKING:
    from shmvec.compiled.stats import RunningStats

CLIP = 10.0  #: In standard deviations.

#: By policy id and the name of a leaf.
Statistics = dict[tuple[Hashable, str], "RunningStats"]


class Filters:
    def __init__(self) -> None:
        self.statistics: Statistics = {}
        self._fresh: Statistics = {}  #: What has been learnt here since the last `take_news`.

    def take_news(self) -> "Filters":
        news = Filters()
        news.statistics, self._fresh = self._fresh, {}
        return news

    def merged(self, news: "Filters") -> Statistics:
        """The statistics of both. Neither is changed."""
        statistics = dict(self.statistics)
        for key, fresh in news.statistics.items():
            _add(statistics, key, fresh)
        return statistics

    def normalize(
        self, policy_id: Hashable, space: Space[Any], obs: Any, envs: Array | None = None, name: str = "obs"
    ) -> Any:
        """`obs` of `space`, with each Box standardised.

        Given `envs`, the env of each row, `obs` first joins the statistics.
        """
        if isinstance(space, spaces.Dict):
            parts = space.spaces.items()
            return {k: self.normalize(policy_id, part, obs[k], envs, f"{name}[{k!r}]") for k, part in parts}
        if isinstance(space, spaces.Tuple):
            return tuple(
                self.normalize(policy_id, part, obs[i], envs, f"{name}[{i}]") for i, part in enumerate(space)
            )
        return (
            self._normalize_box((policy_id, name), space, obs, envs) if isinstance(space, spaces.Box) else obs
        )

    def _normalize_box(
        self, key: tuple[Hashable, str], space: spaces.Box, obs: Any, envs: Array | None
    ) -> Array:
        from shmvec.compiled.stats import NotFiniteError, RunningStats  # Here, as numba is slow to load.

        empty = RunningStats.empty(space.shape)
        if envs is not None:
            try:
                batch = empty.updated(obs)
            except NotFiniteError as error:
                raise ValueError(f"env {envs[error.row]}: {key[1]}: {error}") from None
            _add(self.statistics, key, batch)
            _add(self._fresh, key, batch)
        return self.statistics.get(key, empty).normalize(obs, CLIP, _dtype(space))

    def export(self) -> dict[Hashable, dict[str, dict[str, Any]]]:
        state: dict[Hashable, dict[str, dict[str, Any]]] = {}
        for (policy_id, name), stats in self.statistics.items():
            state.setdefault(policy_id, {})[name] = dataclasses.asdict(stats)
        return state

    def restore(
        self, state: Mapping[Hashable, Mapping[str, Mapping[str, Any]]], seen: Mapping[Hashable, Space[Any]]
    ) -> None:
        """`seen` has the observation space of each policy. A state that does not fit changes nothing."""
        from shmvec.compiled.stats import RunningStats

        for policy_id, leaves in state.items():
            found = {name: np.shape(stats["mean"]) for name, stats in leaves.items()}
            if found != (wanted := dict(_box_shapes(seen.get(policy_id), "obs"))):
                raise ValueError(
                    f"the filter of policy {policy_id!r} is for the shapes {found}, but it observes {wanted}"
                )
        self.statistics = {
            (policy_id, name): RunningStats(
                int(stats["count"]),
                np.array(stats["mean"], np.float64),
                np.array(stats["squares"], np.float64),
            )
            for policy_id, leaves in state.items()
            for name, stats in leaves.items()
        }


def compile_filter(space: Space[Any]) -> None:
    """Load numba and compile the kernels for this space, which can take seconds."""
    scratch, obs = Filters(), blank(Tree(shape_of(space), "obs"), 1)
    for _ in range(2):  # The second batch is merged with the first.
        scratch.normalize(None, space, obs, np.zeros(1, int))


def filtered_space(space: Space[Any]) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, filtered_space(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([filtered_space(part) for part in space.spaces])
    return spaces.Box(-CLIP, CLIP, space.shape, _dtype(space)) if isinstance(space, spaces.Box) else space


def _box_shapes(space: Space[Any] | None, name: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(space, spaces.Box):
        yield name, space.shape
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _box_shapes(part, f"{name}[{key!r}]")


def _dtype(space: spaces.Box) -> Any:
    return np.float64 if space.dtype == np.float64 else np.float32


def _add(statistics: Statistics, key: tuple[Hashable, str], more: "RunningStats") -> None:
    statistics[key] = statistics[key].merged(more) if key in statistics else more
