"""A rollout that is being collected.

The groups take turns: turn `t * groups + g` receives group g's step t-1, calls the policy, and sends its
step t. Whatever a turn stores before it sends can be stored again with the same result, and sending is
one atomic commit. So after an interrupt or an error, the turn is simply taken again.
"""

import contextlib
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmvec.buffers.columns import array_leaves
from shmvec.buffers.tree import Array, Leaf
from shmvec.errors import MismatchError, ShmvecError
from shmvec.rollouts.data import Episodes, PolicyContext, PolicyOutputs, Rollout
from shmvec.rollouts.rings import RolloutRing
from shmvec.rollouts.turns import Group, Turn
from shmvec.stepping.results import ALL
from shmvec.stepping.stepper import Stepper, StepTicket

if TYPE_CHECKING:
    from shmvec.rollouts.normalizer import Scaling


class Start(NamedTuple):
    """Where the envs stand between two rollouts. Nothing in it is shared with the caller."""

    obs: list[Array]  #: [N, ...] for each leaf, raw.
    episodes: Episodes  #: The running ones, [N].
    discounted: Array  #: float64 [N]: their discounted returns, for the normaliser.
    was_reset: bool  #: If so, the normaliser has not counted `obs` yet.

    @classmethod
    def after_reset(cls, stepper: Stepper, obs: Any) -> "Start":
        count, columns = stepper.num_envs, array_leaves(stepper.obs_tree, obs)
        return cls(columns, Episodes(np.zeros(count), np.zeros(count, np.int64)), np.zeros(count), True)


class RolloutBuilder:
    def __init__(
        self,
        stepper: Stepper,
        groups: list[Group],
        ring: RolloutRing,
        start: Start,
        scaling: "Scaling | None",
    ) -> None:
        self._stepper, self._groups, self._ring = stepper, groups, ring
        self._start, self._scaling = start, scaling
        arena, leaves = ring.ring.arena, stepper.obs_tree.leaves
        horizon, count = shape = ring.ring.depth - 1, stepper.num_envs
        self._pickled = [index for index, leaf in enumerate(leaves) if leaf.dtype is None]
        #: [T + 1, N, ...] for each leaf, raw.
        self._obs = [
            np.empty((horizon + 1, count), object) if index in self._pickled else arena[index]
            for index in range(len(leaves))
        ]
        #: [T, N, ...] for each normalised leaf: what the policy saw.
        self._normalized = {
            index: np.empty((*shape, *leaves[index].shape), np.float32)
            for index in (scaling.leaves if scaling else ())
        }
        #: Whether the observations are one array that the policy sees as it is.
        self._is_array = stepper.obs_tree.is_leaf and not self._pickled and not scaling
        self._rewards, self._terminated, self._truncated = (
            arena[name][1:] for name in ("rewards", "terminated", "truncated")
        )
        self._restarted = np.zeros(shape, bool)
        #: By step and group: the envs that were truncated, and each leaf of their final observations.
        self._finals: dict[tuple[int, int], tuple[Array, list[Array]]] = {}
        self._outputs = PolicyOutputs(stepper.action_tree, shape)
        self._sent: list[StepTicket] = []  # For each turn taken.
        for column, first in zip(self._obs, start.obs, strict=True):
            column[0] = first
        if scaling and (start.was_reset or scaling.is_new):
            scaling.count(0, start.obs, np.arange(count))

    def turns_left(self) -> list[Turn]:
        """Forget a turn that an interrupt cut short before its commit."""
        self._stepper.group.resume()
        if self._sent and not self._sent[-1].sent:
            self._sent.pop()
        return self._ring.turns[len(self._sent) : -len(self._groups)]

    def observe(self, turn: Turn) -> Any:
        """Receive the group's last step. Returns a copy of its observations, for the policy to keep."""
        self._receive(turn)
        if self._is_array:
            return turn.obs.copy()
        columns: list[Any] = []
        for index, column in enumerate(self._obs):
            rows = column[turn.cell]
            if index in self._normalized:
                columns.append(seen := self._scaled(index, rows))
                self._normalized[index][turn.cell] = seen
            else:
                columns.append(tuple(deepcopy(rows)) if index in self._pickled else rows.copy())
        return self._stepper.obs_tree.nest(columns)

    def context(self, turn: Turn) -> PolicyContext:
        t, (envs, env_ids, selection) = turn.t, turn.group
        if t:
            is_first = self._terminated[t - 1, envs] | self._truncated[t - 1, envs]
        else:
            is_first = self._start.episodes.lengths[envs] == 0
        infos = self._stepper.reader.tables.info.merged(ALL if selection is None else env_ids)
        return PolicyContext(env_ids.copy(), is_first, infos)

    def send(self, turn: Turn, output: Any) -> None:
        """Check and keep what the policy returned, and start the group's step."""
        stepper, usual = self._stepper, self._outputs.usual
        if usual is not None and type(output) is np.ndarray and output.dtype is usual.dtype and turn.number:
            ticket = stepper.prepare_step(output, turn.selection, turn.place)
            usual[turn.cell] = output
        else:
            columns, extras = self._outputs.split(output)
            ticket = stepper.prepare_step(stepper.action_tree.nest(columns), turn.selection, turn.place)
            self._outputs.store(turn.t, turn.group.envs, columns, extras)
        self._sent.append(ticket)
        stepper.group.send(ticket)

    def finish(self) -> tuple[Rollout, Start]:
        for turn in self._ring.turns[-len(self._groups) :]:
            self._receive(turn)
        nest, restarted = self._stepper.obs_tree.nest, self._restarted
        raw, ended = self._rewards.copy(), self._terminated | self._truncated
        steps, env_ids = ends = _index_of(ended)
        done, running = self._start.episodes.advanced(raw, ends)
        whole = ~restarted[ends]
        last = [deepcopy(column[-1]) for column in self._obs]
        final_obs, final_index = self._stack_finals()
        rewards, discounted = raw.copy(), self._start.discounted
        if self._scaling:
            rewards, discounted = self._scaling.finish(rewards, ended, discounted)
        rollout = Rollout(
            obs=nest([self._hand_out(index) for index in range(len(last))]),
            actions=self._outputs.actions(),
            # Copies, so that rewards kept for a log do not keep the observations too.
            rewards=rewards,
            terminated=self._terminated.copy(),
            truncated=self._truncated.copy(),
            restarted=restarted,
            extras=self._outputs.extras,
            next_obs=self._for_policy(deepcopy(last)),
            final_obs=self._for_policy(final_obs),
            final_index=final_index,
            raw_rewards=raw,
            episode_returns=done.returns[whole],
            episode_lengths=done.lengths[whole],
            episode_index=(steps[whole], env_ids[whole]),
        )
        return rollout, Start(last, running, discounted, False)

    def _receive(self, turn: Turn) -> None:
        """Wait for the group's last step, and copy out what its next one would overwrite."""
        if not turn.t:
            return
        stepper, ticket = self._stepper, self._sent[turn.previous]
        stepper.group.wait(ticket)
        if ticket.replies is not None:
            stepper.take_in(ticket)
        if ticket.failed:  # `take_in` raises that only once, and the rows are half written.
            raise ShmvecError("an interrupt cut a step of this rollout short; reset the envs")
        if 1 in turn.truncated.tobytes():
            self._keep_finals(turn.t - 1, turn.group)
        if self._is_array:
            return
        for index in self._pickled:
            self._obs[index][turn.cell] = stepper.reader.pickled_obs[index][turn.group.envs]
        if self._scaling:
            self._scaling.count(turn.number, [column[turn.cell] for column in self._obs], turn.group.env_ids)

    def _keep_finals(self, t: int, group: Group) -> None:
        stepper, tables = self._stepper, self._stepper.reader.tables
        env_ids = group.env_ids[self._truncated[t, group.envs] & ~self._terminated[t, group.envs]]
        if not len(env_ids):
            return
        tree, any_restarts = stepper.obs_tree, stepper.group.restarts()
        if tree.is_leaf and not any_restarts:
            batch, (leaf,) = tables.final_obs.arrays(env_ids), tree.leaves
            if batch is not None and _fits(batch, leaf):  # Thousands of compiled envs can end at once.
                self._finals[t, group.envs.start] = env_ids, [batch]
                return
        values = tables.final_obs.values(env_ids)
        if any_restarts:
            for row, info in enumerate(tables.final_info.values(env_ids)):
                if info.get("restarted") is True:
                    # Bootstrap the lost episode from its last observation, not from the new episode's first.
                    values[row] = tree.nest([column[t, env_ids[row]] for column in self._obs])
                    self._restarted[t, env_ids[row]] = True
        self._finals[t, group.envs.start] = env_ids, [_stacked(leaf, env_ids, values) for leaf in tree.leaves]

    def _stack_finals(self) -> tuple[list[Array], tuple[Array, Array]]:
        count, order = self._stepper.num_envs, np.flatnonzero(self._truncated & ~self._terminated)
        columns = [np.empty((len(order), *column.shape[2:]), column.dtype) for column in self._obs]
        for (t, _), (env_ids, parts) in self._finals.items():
            rows = order.searchsorted(t * count + env_ids)
            for column, part in zip(columns, parts, strict=True):
                column[rows] = part
        return columns, np.divmod(order, count)

    def _hand_out(self, index: int) -> Array:
        if index in self._normalized:
            return self._normalized[index]
        return self._obs[index][:-1] if index in self._pickled else self._ring.hand_out(index)

    def _for_policy(self, columns: list[Array]) -> Any:
        scaled = [
            self._scaled(i, column) if i in self._normalized else column for i, column in enumerate(columns)
        ]
        return self._stepper.obs_tree.nest(scaled)

    def _scaled(self, index: int, rows: Array) -> Array:
        assert self._scaling is not None
        return self._scaling.scale(index, rows)


def _fits(batch: Array, leaf: Leaf) -> bool:
    return leaf.dtype is not None and batch.dtype == leaf.dtype and batch.shape[1:] == leaf.shape


def _stacked(leaf: Leaf, env_ids: Array, observations: list[Any]) -> Array:
    """A leaf of final observations, which come as the envs returned them, in its space's dtype."""
    if not leaf.path and leaf.dtype is not None:
        with contextlib.suppress(ValueError):  # They are ragged, which the loop below reports.
            if _fits(batch := np.array(observations), leaf):
                return batch
    column = np.empty((len(env_ids), *leaf.shape), object if leaf.dtype is None else leaf.dtype)
    for row, obs in enumerate(observations):
        try:
            column[row] = leaf.pick(obs) if leaf.dtype is None else leaf.conform(leaf.pick(obs))
        except MismatchError as error:
            raise MismatchError(f"env {env_ids[row]}: the final {error}") from None
    return column


def _index_of(mask: Array) -> tuple[Array, Array]:
    """As `nonzero`, whose results are strided."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])
