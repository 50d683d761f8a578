"""A rollout that is being collected, whoever steps its envs and in whatever order.

The envs write observations, rewards and flags into the ring. The builder keeps all else: what the policy
returned, and what an env's next step would overwrite. Whatever it stores for a step can be stored again with
the same result, so after an interrupt or an error a turn is simply taken again.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmvec.buffers.records import ALL
from shmvec.buffers.ring import Slot
from shmvec.buffers.tree import Array
from shmvec.envs.multi_agent import OUTCOME
from shmvec.policy.randomness import derive_seed
from shmvec.rollouts.agents import without_outcome
from shmvec.rollouts.arrays import Cell, Path
from shmvec.rollouts.data import PolicyContext, Rollout
from shmvec.rollouts.finals import read_finals
from shmvec.rollouts.infos import InfoArrays
from shmvec.rollouts.inputs import Settings, Source, Start
from shmvec.rollouts.observations import Observations
from shmvec.rollouts.outputs import PolicyOutputs
from shmvec.rollouts.turns import Turn

if TYPE_CHECKING:
    from shmvec.rollouts.scaling import Scaling


class Part(NamedTuple):
    """What a builder in a worker has kept. It numbers the worker's n envs from 0."""

    actions: dict[Path, Array]
    extras: dict[Path, Array]
    infos: dict[Path, Array]
    pickled_obs: dict[int, Array]
    restarted: Array
    finals: dict[tuple[int, int], tuple[Array, list[Array]]]
    last_infos: dict[tuple[int, int], dict[Any, Any]]


class RolloutBuilder:
    def __init__(
        self, settings: Settings, source: Source, ring: Slot, start: Start, scaling: "Scaling | None"
    ) -> None:
        """`ring` has views [T + 1, N, ...]. Row t holds observation t, and the outcome of step t - 1."""
        self.settings, self.start, self.scaling = settings, start, scaling
        self._source, self._ring = source, ring
        self.shape = shape = len(ring.rewards) - 1, ring.rewards.shape[1]
        # No step leads to row 0. With these flags, one in any row says that its observation is a first.
        ring.terminated[0], ring.truncated[0] = start.episodes.lengths == 0, False
        self.observations = Observations(settings, ring.obs, shape, start, scaling)
        self.outputs = PolicyOutputs(settings.actions, shape, settings.device)
        self._info_keys = (*settings.info_keys, OUTCOME) if settings.agents else settings.info_keys
        self._infos = InfoArrays(self._info_keys, shape, start.info_forms)
        self._restarted = np.zeros(shape, bool)
        #: By step and first env: the envs that were truncated, and each leaf of their final observations.
        self._finals: dict[tuple[int, int], tuple[Array, list[Array]]] = {}
        self._last_infos: dict[tuple[int, int], dict[Any, Any]] = {}  # By step and env, unless empty.
        self._only_ends_matter = not (self._info_keys or self.observations.pickled or scaling)
        self._schemas, self._schemas_seen, self._every_end_matters = source.schemas, -1, True

    def receive(self, turn: Turn) -> None:
        """Copy out what the group's last step left, which its next one would overwrite."""
        if len(self._schemas) != self._schemas_seen:
            self._look_for_infos()
        ends = 1 in turn.truncated.tobytes() or (self._every_end_matters and 1 in turn.terminated.tobytes())
        if ends:
            self._end_episodes(turn)
        if self._only_ends_matter:
            return
        if self._info_keys:
            self._keep_infos(turn, ends)
        raw = self.observations.raw
        for index in self.observations.pickled:
            raw[index][turn.cell] = self._source.pickled_obs[index][turn.group.envs]
        if self.scaling:
            self.scaling.count(turn.t, [column[turn.cell] for column in raw], turn.group.env_ids)

    def observe(self, turn: Turn) -> Any:
        """A copy of the group's observations, for the policy to keep."""
        return self.observations.show(turn.cell, turn.t, turn.group.env_ids)

    def context(self, cell: Cell, env_ids: Array, infos: dict[Any, Any] | None = None) -> PolicyContext:
        """By default, with the infos that last came."""
        if infos is None:
            infos = self._source.info.merged(ALL if type(cell) is int else env_ids)
        is_first = self._ring.terminated[cell] | self._ring.truncated[cell]
        infos = without_outcome(infos) if self.settings.agents else infos
        return PolicyContext(env_ids + self._source.first_env, is_first, infos)

    def part(self) -> Part:
        outputs, observations = self.outputs, self.observations
        arrays = dict(outputs.actions), dict(outputs.extras), dict(self._infos.arrays)
        pickled = {index: observations.raw[index] for index in observations.pickled}
        return Part(*arrays, pickled, self._restarted, self._finals, self._last_infos)

    def absorb(self, parts: list[tuple[slice, Part]]) -> None:
        """Take in all envs' steps, which workers have built with the statistics as they stood."""
        observations, outputs = self.observations, self.outputs
        for envs, part in parts:
            if part.extras.keys() != parts[0][1].extras.keys():
                raise ValueError(
                    "the policy returned other extras in one worker than in another; return the same each "
                    "time, and call reset to drop the unfinished rollout"
                )
            outputs.actions.put_columns(part.actions, envs)
            outputs.extras.put_columns(part.extras, envs)
            self._infos.arrays.put_columns(part.infos, envs)
            for index, column in part.pickled_obs.items():
                observations.raw[index][:, envs] = column
            if self._source.may_have_restarts():  # A worker cannot tell an env's own "restarted" from ours.
                self._restarted[:, envs] = part.restarted
            first = envs.start
            self._finals |= {(t, first): (ids + first, obs) for (t, _), (ids, obs) in part.finals.items()}
            self._last_infos |= {(t, first + env): info for (t, env), info in part.last_infos.items()}
        if self.scaling:
            observations.convert_all()
            for t in range(1, self.shape[0] + 1):
                self.scaling.count(t, [column[t] for column in observations.raw], observations.env_ids)

    def finish(self, lend: Callable[[int], Array]) -> tuple[Rollout, Start]:
        """Once every step has been received. `lend(leaf)` gives observations [T, N, ...] from the ring."""
        ring, observations, agents = self._ring, self.observations, self.settings.agents
        is_first, restarted, alive = ring.terminated | ring.truncated, self._restarted, None
        (infos, info_forms), ended = self._infos.finish(1 in is_first[1:].tobytes()), is_first[1:]
        next_infos = self._source.info.merged(ALL)
        next_infos = deepcopy(next_infos) if self._source.info.pickled else next_infos
        steps, env_ids = ends = _index_of(ended)
        whole = ~restarted[ends] if 1 in restarted.tobytes() else ALL
        steps, env_ids = steps[whole], env_ids[whole]
        last_infos = [
            self._last_infos.get(at) or {}
            for at in (zip(steps.tolist(), env_ids.tolist(), strict=True) if self._last_infos else ())
        ]
        # Copies, so that rewards kept for a log do not keep the observations too.
        raw = self._source.read_rewards(ring.rewards[1:])
        terminated, truncated = ring.terminated[1:].copy(), ring.truncated[1:].copy()
        cut = truncated & ~terminated
        if agents:
            alive = agents.alive(observations.raw)
            raw, terminated, truncated = agents.outcomes(infos, alive & restarted[..., None])
            cut |= (truncated & ~terminated).any(axis=2)
            ended = ended[..., None] | terminated | truncated
            infos, next_infos, *last_infos = map(without_outcome, (infos, next_infos, *last_infos))
        start = self.start.for_rewards(raw.shape[1:])
        done, running = start.episodes.advanced(raw, ends)
        final_index = _index_of(cut)
        final_obs = self._final_obs(*final_index, is_first)
        next_obs, last, earlier = observations.last(is_first)
        rewards, discounted = raw.copy(), start.discounted
        if self.scaling:
            rewards, discounted = self.scaling.finish(rewards, ended, discounted, alive)
        by_agent: Callable[[Array], Any] = agents.split if agents else lambda array: array
        rollout = Rollout(
            obs=observations.hand_out(lend),
            actions=self.outputs.nested_actions(),
            rewards=by_agent(rewards),
            terminated=by_agent(terminated),
            truncated=by_agent(truncated),
            restarted=restarted,
            extras=self.outputs.extras.nested(),
            next_obs=next_obs,
            final_obs=observations.as_seen(final_obs),
            final_index=final_index,
            raw_rewards=by_agent(raw),
            episode_returns=by_agent(done.returns[whole]),
            episode_lengths=done.lengths[whole],
            episode_index=(steps, env_ids),
            is_first=is_first[:-1],
            infos=infos,
            next_infos=next_infos,
            _last_infos=last_infos,
            _history=observations.history(is_first[:-1]),
        )
        return rollout, Start(
            last, earlier, running, discounted, False, info_forms, derive_seed(self.start.seed)
        )

    def _look_for_infos(self) -> None:
        """Until an env gives an info, which compiled ones never do, a termination leaves nothing to keep."""
        kinds = [schema.form[0] for schema in self._schemas.values()]
        self._every_end_matters = "dict" in kinds or "odd" in kinds or bool(self.settings.frame_stack)
        self._schemas_seen = len(kinds)

    def _end_episodes(self, turn: Turn) -> None:
        source, t, group = self._source, turn.t - 1, turn.group
        if self._every_end_matters:
            env_ids = group.env_ids[turn.terminated | turn.truncated]
            self.observations.begin_episodes(turn.t, env_ids)
            for env, info in zip(env_ids.tolist(), source.final_info.values(env_ids), strict=True):
                if info.get("restarted") is True and source.may_have_restarts():
                    self._restarted[t, env] = self._ring.truncated[turn.t, env]
                if info:
                    self._last_infos[t, env] = info
        if 1 in turn.truncated.tobytes():
            env_ids = group.env_ids[turn.truncated > turn.terminated]
            if len(env_ids):
                self._finals[t, group.envs.start] = env_ids, read_finals(source, self.settings.obs, env_ids)

    def _keep_infos(self, turn: Turn, ends: bool) -> None:
        source, t, group = self._source, turn.t - 1, turn.group
        if not ends:
            self._infos.store(
                (t, group.envs), source.info.merged(ALL if turn.selection is None else group.env_ids)
            )
            return
        ended = turn.terminated | turn.truncated
        for table, env_ids in (source.info, group.env_ids[~ended]), (source.final_info, group.env_ids[ended]):
            self._infos.store((t, env_ids), table.merged(env_ids))

    def _final_obs(self, t: Array, env: Array, is_first: Array) -> list[Array]:
        """Raw [K, ...] for each leaf, for steps that were truncated."""
        observations, count = self.observations, self.shape[1]
        if self.settings.agents:  # An agent that is truncated while others play on finds its last there.
            finals = observations.at(t + 1, env, is_first)
        else:
            finals = [np.empty((len(t), *column.shape[2:]), column.dtype) for column in observations.raw]
        order = t * count + env
        for (step, _), (env_ids, leaves) in self._finals.items():
            rows = order.searchsorted(step * count + env_ids)
            for column, leaf in zip(finals, leaves, strict=True):
                column[rows] = leaf
        if self.settings.frame_stack:
            pairs = zip(observations.at(t, env, is_first), finals, strict=True)
            finals = [np.concatenate([before[:, 1:], frame[:, None]], axis=1) for before, frame in pairs]
        if len(t) and (lost := self._restarted[t, env]).any():
            # Bootstrap the lost episode from its last observation, not from the new episode's first.
            for column, before in zip(finals, observations.at(t[lost], env[lost], is_first), strict=True):
                column[lost] = before
        return finals


def _index_of(mask: Array) -> tuple[Array, Array]:
    """As `nonzero`, whose results are strided."""
    return np.divmod(mask.ravel().nonzero()[0], mask.shape[1])
