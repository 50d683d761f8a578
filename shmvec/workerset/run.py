"""The sampling loop of a worker: it steps the envs, and gathers the steps of one sample at a time."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from shmvec.buffers.columns import blank, join, put_rows, take_rows
from shmvec.buffers.tree import Array, Tree, shape_of
from shmvec.datasets.fragment import Fragment
from shmvec.envs.rewards import clipped
from shmvec.workerset.acting import act, fit_actions
from shmvec.workerset.agent_buffer import AgentBuffer
from shmvec.workerset.envs import Outcome, View, WorkerEnvs
from shmvec.workerset.metrics import EpisodeRecord, Metrics
from shmvec.workerset.settings import Settings

#: An agent's part in a step: its positions among the stepping envs, observations, actions and extras.
Move = tuple[Array, Any, Any, dict[str, Array]]


class SamplingWorker(Protocol):
    """What a run reads of the `Worker` that it samples for. Callbacks get the same object."""

    worker_index: int
    policies: dict[Hashable, Any]
    weights_versions: dict[Hashable, int]


class Run:
    def __init__(
        self,
        settings: Settings,
        envs: WorkerEnvs,
        buffers: list[AgentBuffer],
        metrics: Metrics,
        callbacks: dict[str, Callable[..., Any]],
    ) -> None:
        self._settings, self._envs, self._buffers = settings, envs, buffers
        self._metrics, self._callbacks = metrics, callbacks
        self._action_trees = {agent: Tree(shape_of(pair[1]), "action") for agent, pair in envs.spaces.items()}
        self._buffers_by_policy: dict[Hashable, list[AgentBuffer]] = {}
        for buffer in buffers:
            self._buffers_by_policy.setdefault(buffer.policy_id, []).append(buffer)
        self._episode_ids = np.zeros(envs.count, np.int64)
        self._episodes: dict[int, EpisodeRecord] = {}
        self._lengths = np.zeros(envs.count, np.int64)
        self._rows: Array = np.arange(envs.count)  # The envs that this sample still has to step.
        self._rounds = self._steps = 0
        # These two say what an interrupt that did not wait for the end of a step has left behind.
        self.needs_reset = True  #: The envs may not be where the buffers have them.
        self.is_torn = False  #: The buffers hold a part of a step.

    @property
    def has_sample(self) -> bool:
        return not len(self._rows)

    def reset(self, seeds: list[int]) -> None:
        """Begin new episodes. Those that are running count as truncated, and their steps stay."""
        views = self._envs.reset(seeds)
        self.is_torn = True
        for buffer in self._buffers:
            buffer.truncate()
        self._episode_ids = np.array(seeds, np.int64) << 32
        self._episodes.clear()
        self._lengths[:] = 0
        self._observe(np.arange(self._envs.count), views)
        self.needs_reset = self.is_torn = False

    def take_sample(self, worker_index: int) -> tuple[list[Fragment], int]:
        """The fragments, by env and then by agent, and how many env steps they took."""
        self.is_torn, steps = True, self._steps
        found = [fragment for buffer in self._buffers for fragment in buffer.take_fragments(worker_index)]
        self._rows, self._rounds, self._steps, self.is_torn = np.arange(self._envs.count), 0, 0, False
        return sorted(found, key=lambda fragment: fragment.vector_index), steps

    def step(self, worker: SamplingWorker) -> None:
        rows = self._rows
        if len(self._episodes) < self._envs.count:
            self._begin_episodes(worker, rows)
        moves: dict[AgentBuffer, Move] = {}
        for policy_id, buffers in self._buffers_by_policy.items():
            moves |= self._call_policy(worker.policies[policy_id], buffers, rows)
        actions = {
            buffer.agent_id: self._env_actions(buffer, moves.get(buffer), len(rows))
            for buffer in self._buffers
        }
        self.needs_reset = True
        step = self._envs.step(rows, actions)
        self.is_torn = True
        for buffer, move in moves.items():
            version = worker.weights_versions[buffer.policy_id]
            self._record(buffer, rows, move, step.outcomes[buffer.agent_id], version)
        self._lengths[rows] += 1
        self._observe(rows, step.views)
        self._rounds, self._steps = self._rounds + 1, self._steps + len(rows)
        if self._rounds >= self._settings.fragment_length:
            # An env waits at the start of an episode, so that no episode sees two versions.
            whole = self._settings.batch_mode == "complete_episodes"
            self._rows = np.delete(rows, step.ended) if whole else rows[:0]
        self.is_torn = False
        if on_step := self._callbacks.get("on_episode_step"):
            for row, info in zip(rows.tolist(), step.infos, strict=True):
                on_step(worker, self._update(row, info))
        for position in step.ended:
            self._end_episode(worker, rows.item(position), step.infos[position])
        self.needs_reset = False

    def _call_policy(self, policy: Any, buffers: list[AgentBuffer], rows: Array) -> dict[AgentBuffer, Move]:
        """One call of the policy, for all its agents in all these envs."""
        acting = {buffer: where for buffer in buffers if len(where := buffer.alive[rows].nonzero()[0])}
        if not acting:
            return {}
        seen = [take_rows(buffer.obs, rows[where]) for buffer, where in acting.items()]
        tree, count = self._action_trees[buffers[0].agent_id], sum(map(len, acting.values()))
        answer = act(policy, buffers[0].policy_id, tree, join(seen), count)
        moves, start = {}, 0
        for (buffer, where), obs in zip(acting.items(), seen, strict=True):
            actions, extras = take_rows(answer, slice(start, start := start + len(where)))
            moves[buffer] = where, obs, actions, extras
        return moves

    def _env_actions(self, buffer: AgentBuffer, move: Move | None, count: int) -> Any:
        settings, tree = self._settings, self._action_trees[buffer.agent_id]
        if move is None:
            return blank(tree, count)
        where, _, actions, _ = move
        if settings.rescale_actions or settings.clip_actions:
            space = self._envs.spaces[buffer.agent_id][1]
            actions = fit_actions(space, actions, settings.rescale_actions, settings.clip_actions)
        if len(where) == count:
            return actions
        put_rows(padded := blank(tree, count), where, actions)
        return padded

    def _record(self, buffer: AgentBuffer, rows: Array, move: Move, outcome: Outcome, version: int) -> None:
        where, obs, actions, extras = move
        rows, rewards = rows[where], outcome.rewards[where]
        terminated, truncated = outcome.terminated[where], outcome.truncated[where]
        buffer.returns[rows] += rewards
        buffer.record(
            rows,
            [outcome.infos[position] for position in where.tolist()],
            version,
            obs=obs,
            actions=actions,
            rewards=clipped(rewards, self._settings.reward_bound),
            terminated=terminated,
            truncated=truncated,
            extras=extras,
            episode_ids=self._episode_ids[rows],
        )
        if len(last := (terminated | truncated).nonzero()[0]):
            buffer.end(rows[last], self._filter(buffer, take_rows(outcome.obs, where[last])))

    def _observe(self, rows: Array, views: dict[Hashable, View]) -> None:
        for buffer in self._buffers:
            obs, alive = views[buffer.agent_id]
            if len(where := alive.nonzero()[0]):
                obs = obs if len(where) == len(rows) else take_rows(obs, where)
                buffer.observe(rows[where], self._filter(buffer, obs, rows[where]))

    def _filter(self, buffer: AgentBuffer, obs: Any, envs: Array | None = None) -> Any:
        """Given the `envs` that `obs` comes from, the filter learns from it."""
        if self._settings.observation_filter is None:
            return obs
        return self._metrics.filters.normalize(
            buffer.policy_id, self._envs.spaces[buffer.agent_id][0], obs, envs
        )

    def _begin_episodes(self, worker: SamplingWorker, rows: Array) -> None:
        for row in [row for row in rows.tolist() if row not in self._episodes]:
            episode = self._episodes[row] = EpisodeRecord(
                self._episode_ids.item(row), worker.worker_index, row
            )
            if on_start := self._callbacks.get("on_episode_start"):
                on_start(worker, episode)

    def _update(self, row: int, info: dict[Any, Any]) -> EpisodeRecord:
        episode = self._episodes[row]
        episode.length, episode.info = self._lengths.item(row), info
        episode.agent_rewards = {buffer.agent_id: buffer.returns.item(row) for buffer in self._buffers}
        return episode

    def _end_episode(self, worker: SamplingWorker, row: int, info: dict[Any, Any]) -> None:
        episode = self._update(row, info)
        if on_end := self._callbacks.get("on_episode_end"):
            on_end(worker, episode)
        self._metrics.episodes.append(self._episodes.pop(row))
        self._episode_ids[row] += 1
        self._lengths[row] = 0
        for buffer in self._buffers:
            buffer.returns[row] = 0
