"""One episode as a group in Minari's HDF5 layout, and back."""

import dataclasses
import operator
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from shmvec.buffers.columns import join, map_leaves, object_array, take_rows
from shmvec.buffers.tree import Tree
from shmvec.datasets import values
from shmvec.datasets.files import h5py
from shmvec.datasets.fragment import Fragment

_IDS = "policy_id", "agent_id", "worker_index", "vector_index"
_LEAVES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text


def check_space(space: Any, name: str) -> None:
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            check_space(part, f"{name}[{_check_key(key, name)!r}]")
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            check_space(part, f"{name}[{index}]")
    elif not isinstance(space, _LEAVES):
        raise TypeError(f"{name} is a {type(space).__name__}, which Minari cannot store; wrap the env")


def check_columns(tree: Tree, columns: Any, count: int) -> None:
    for leaf in tree.leaves:
        if (shape := np.shape(leaf.pick(columns))) != (count, *leaf.shape):
            raise ValueError(f"{leaf.name} has shape {shape}, but the dataset needs {(count, *leaf.shape)}")


def _check_key(key: Any, name: str) -> str:
    if not isinstance(key, str) or key in ("", ".") or "/" in key or "\0" in key:
        raise ValueError(f"{name} has the key {key!r}, but Minari stores only names without a slash")
    return key


def _check_extra(name: str, extra: Any) -> None:
    if isinstance(extra, dict):
        for key, part in extra.items():
            _check_extra(f"{name}[{_check_key(key, f'the extra {name!r}')!r}]", part)
    elif isinstance(extra, tuple):
        for index, part in enumerate(extra):
            _check_extra(f"{name}[{index}]", part)
    elif extra.dtype.kind not in "biufc":
        raise TypeError(f"the extra {name!r} holds {extra.dtype} values, but only numbers can be written")


def prepare(steps: Fragment, infos: bool) -> Fragment:
    """`steps` with their infos encoded. What cannot be stored is refused now, not when its episode ends."""
    values.encode([getattr(steps, name) for name in _IDS])
    for name, extra in steps.extras.items():
        _check_extra(_check_key(name, "extras"), extra)
    try:
        return dataclasses.replace(
            steps, infos=[values.encode(info) if infos else {} for info in steps.infos]
        )
    except TypeError as error:
        raise TypeError(
            f"an info cannot be written: {error}. Keep to numbers, strings, arrays and their "
            "containers, or leave infos out with infos=False (a WorkerSet's output_infos)"
        ) from None


def store(group: Any, number: int, episode: Fragment) -> None:
    """`episode` is an unbroken run of steps from `prepare`."""
    unfinished = not (episode.terminated[-1] or episode.truncated[-1])
    truncated = episode.truncated.copy()
    truncated[-1] |= unfinished  # Minari has every episode end in a flag.
    about = {name: getattr(episode, name) for name in _IDS}
    about |= {"episode_id": int(episode.episode_ids[0]), "first_t": int(episode.t[0])}
    group.attrs.update(id=number, total_steps=len(episode), shmvec=values.dumps(values.encode(about)))
    stored = {"versions": episode.versions, "extras": episode.extras}
    if any(episode.infos):
        stored["json"] = object_array([values.dumps(info) for info in episode.infos])
    content = {
        "observations": join([episode.obs, take_rows(episode.last_obs, [-1])]),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": episode.terminated,
        "truncations": truncated,
        "infos": stored,
    }
    _put(group, content)


def _put(group: Any, content: dict[str, Any]) -> None:
    for key, value in content.items():
        _check_key(key, group.name)
        if isinstance(value, tuple):
            value = {f"_index_{index}": part for index, part in enumerate(value)}
        if isinstance(value, dict):
            _put(group.create_group(key, track_order=True), value)
        else:
            group.create_dataset(
                key, data=value, dtype=h5py.string_dtype() if value.dtype == object else None
            )


def restore(found: dict[str, Any], about: str | None, observation_space: Any, action_space: Any) -> Fragment:
    """What Minari's storage read. `about` is the group's attribute "shmvec", if the dataset is ours."""
    count, stored = len(found["rewards"]), found["infos"] or {}
    obs, actions = (
        _columns(found["observations"], observation_space),
        _columns(found["actions"], action_space),
    )
    terminated, truncated = (np.array(found[key], bool) for key in ("terminations", "truncations"))
    truncated[-1] |= not terminated[-1]
    ids = {"episode_id": found["id"], "first_t": 0} if about is None else values.loads(about)
    if stored.keys() - {"json"} == {"versions", "extras"}:  # Ours, or Minari's copy of it.
        versions, extras = stored["versions"], {key: _with_tuples(x) for key, x in stored["extras"].items()}
        infos = [values.loads(text) for text in stored.get("json", ["{}"] * count)]
    else:
        versions, extras, columns = np.full(count, -1), {}, _with_tuples(_info_columns(stored, count))
        infos = [map_leaves(operator.itemgetter(t), columns) for t in range(count)]
    return Fragment(
        obs=take_rows(obs, slice(count)),
        actions=actions,
        rewards=np.array(found["rewards"], np.float64),
        terminated=terminated,
        truncated=truncated,
        last_rows=np.array([count - 1]),
        last_obs=take_rows(obs, [count]),
        extras=extras,
        infos=infos,
        episode_ids=np.full(count, ids.pop("episode_id")),
        t=ids.pop("first_t") + np.arange(count),
        versions=versions,
        **ids,
    )


def _with_tuples(stored: Any) -> Any:
    """Turns the groups that `_put` made of tuples back into tuples."""
    if not isinstance(stored, dict):
        return stored
    indices = [f"_index_{index}" for index in range(len(stored))]
    if stored and stored.keys() == set(indices):
        return tuple(_with_tuples(stored[index]) for index in indices)
    return {key: _with_tuples(part) for key, part in stored.items()}


def _columns(stored: Any, space: Any) -> Any:
    """With keys in the space's order. HDF5 sorts them, unless the writer asked it not to."""
    if isinstance(space, spaces.Dict):
        return {key: _columns(stored[key], part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_columns(*pair) for pair in zip(stored, space.spaces, strict=True))
    return object_array(stored) if isinstance(stored, list) else stored


def _info_columns(stored: dict[str, Any], count: int) -> dict[str, Any]:
    """Infos that Minari wrote, with a row for each step. Its collector stores the reset's info first."""
    columns: dict[str, Any] = {}
    for key, column in stored.items():
        if isinstance(column, dict):
            columns[key] = _info_columns(column, count)
        elif np.shape(column)[:1] in ((count,), (count + 1,)):
            columns[key] = _with_strings(np.asarray(column)[-count:])
        else:
            warnings.warn(f"the info {key!r} is left out, since it has no value for each step", stacklevel=1)
    return columns


def _with_strings(column: Any) -> Any:
    """h5py reads both strings and bytes as bytes. Their dtypes differ in the encoding."""
    text = h5py.check_string_dtype(column.dtype)
    return np.frompyfunc(bytes.decode, 1, 1)(column) if text and text.encoding == "utf-8" else column
