"""The sampling loop of a worker: it steps the envs, and gathers the steps of one sample at a time."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from shmvec.buffers.columns import blank, join, put_rows, take_rows
from shmvec.buffers.infos import merge_infos
from shmvec.buffers.tree import Array, Tree, shape_of
from shmvec.datasets.fragment import Fragment
from shmvec.envs.rewards import clipped
from shmvec.rollouts.data import PolicyContext
from shmvec.workerset.acting import act, fit_actions
from shmvec.workerset.agent_buffer import AgentBuffer
from shmvec.workerset.envs import Outcome, View, WorkerEnvs
from shmvec.workerset.lineup import Lineup
from shmvec.workerset.metrics import EpisodeRecord, Metrics
from shmvec.workerset.settings import Settings
from shmvec.workerset.state_watch import StateWatch

#: An agent's part in a step: its positions among the stepping envs, observations, actions and extras.
Move = tuple[Array, Any, Any, dict[str, Any]]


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
        lineup: Lineup,
        metrics: Metrics,
        callbacks: dict[str, Callable[..., Any]],
    ) -> None:
        self._settings, self._envs, self._lineup = settings, envs, lineup
        self._metrics, self._callbacks = metrics, callbacks
        self._action_trees = {agent: Tree(shape_of(pair[1]), "action") for agent, pair in envs.spaces.items()}
        self._state_watch = StateWatch()
        # By env: a reset's observations, until `episode_mapping_fn` has said whose they are.
        self._unassigned: dict[int, dict[Hashable, View]] = {}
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
        for buffer in self._lineup.buffers:
            buffer.truncate()
        self._episode_ids = np.array(seeds, np.int64) << 32
        self._episodes.clear()
        self._lengths[:] = 0
        self._receive(np.arange(self._envs.count), views, list(range(self._envs.count)))
        self.needs_reset = self.is_torn = False

    def take_sample(self, worker_index: int) -> tuple[list[Fragment], int]:
        """The fragments, by env, agent and policy, and how many env steps they took."""
        self.is_torn, steps = True, self._steps
        found = [
            fragment for buffer in self._lineup.buffers for fragment in buffer.take_fragments(worker_index)
        ]
        self._rows, self._rounds, self._steps, self.is_torn = np.arange(self._envs.count), 0, 0, False
        return sorted(found, key=lambda fragment: fragment.vector_index), steps

    def step(self, worker: SamplingWorker) -> None:
        rows = self._rows
        if len(self._episodes) < self._envs.count:
            self._begin_episodes(worker, rows)
        moves: dict[AgentBuffer, Move] = {}
        self.needs_reset = self._settings.context  # Asking again would advance a recurrent state twice.
        for buffers in self._lineup.by_policy.values():
            moves |= self._call_policy(worker, buffers, rows)
        actions = self._env_actions(moves, len(rows))
        self.needs_reset = True
        step = self._envs.step(rows, actions)
        self.is_torn = True
        for buffer, move in moves.items():
            version = worker.weights_versions[buffer.policy_id]
            self._record(buffer, rows, move, step.outcomes[buffer.agent_id], version)
        self._lengths[rows] += 1
        self._receive(rows, step.views, step.ended)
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

    def _call_policy(
        self, worker: SamplingWorker, buffers: list[AgentBuffer], rows: Array
    ) -> dict[AgentBuffer, Move]:
        """One call of the policy, for all its agents in all these envs."""
        acting = {buffer: where for buffer in buffers if len(where := buffer.alive[rows].nonzero()[0])}
        if not acting:
            return {}
        seen = [take_rows(buffer.obs, rows[where]) for buffer, where in acting.items()]
        tree, count = self._action_trees[buffers[0].agent_id], sum(map(len, acting.values()))
        policy = worker.policies[policy_id := buffers[0].policy_id]
        context = self._context(acting, rows) if self._settings.context else None
        if context is not None and worker.worker_index:  # No sync writes to the local worker.
            call = functools.partial(act, policy, policy_id, tree, join(seen), count, context)
            answer = self._state_watch.run(policy, policy_id, call)
        else:
            answer = act(policy, policy_id, tree, join(seen), count, context)
        moves, start = {}, 0
        for (buffer, where), obs in zip(acting.items(), seen, strict=True):
            actions, extras = take_rows(answer, slice(start, start := start + len(where)))
            moves[buffer] = where, obs, actions, extras
        return moves

    def _context(self, acting: dict[AgentBuffer, Array], rows: Array) -> PolicyContext:
        """Each agent of each env counts as an env, so that no two rows share a recurrent state."""
        agents, env_ids, is_first, infos = self._lineup.agents, [], [], []
        for buffer, where in acting.items():
            envs = rows[where]
            env_ids.append(envs * len(agents) + agents[buffer.agent_id])
            is_first.append(buffer.t[envs] == 0)
            infos += [buffer.obs_infos[env] for env in envs.tolist()]
        return PolicyContext(join(env_ids), join(is_first), merge_infos(dict(enumerate(infos)), len(infos)))

    def _env_actions(self, moves: dict[AgentBuffer, Move], count: int) -> dict[Hashable, Any]:
        """For each agent, an action for each stepping env; zeros where it does not act."""
        settings, trees, by_agent = self._settings, self._action_trees, {}
        for buffer, (where, _, actions, _) in moves.items():
            agent = buffer.agent_id
            if settings.rescale_actions or settings.clip_actions:
                space = self._envs.spaces[agent][1]
                actions = fit_actions(space, actions, settings.rescale_actions, settings.clip_actions)
            if len(where) == count:
                by_agent[agent] = actions
            else:
                put_rows(by_agent.setdefault(agent, blank(trees[agent], count)), where, actions)
        if len(by_agent) < len(trees):
            by_agent |= {agent: blank(tree, count) for agent, tree in trees.items() if agent not in by_agent}
        return by_agent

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

    def _receive(self, rows: Array, views: dict[Hashable, View], first: list[int]) -> None:
        """Take in the next observations of these envs. Those at the positions `first` are from resets."""
        if first and self._settings.episode_mapping_fn:
            for position in first:
                self._unassigned[rows.item(position)] = _take(views, np.array([position]))
            others = np.delete(np.arange(len(rows)), first)
            rows, views = rows[others], _take(views, others)
        self._observe(rows, views)

    def _observe(self, rows: Array, views: dict[Hashable, View]) -> None:
        for buffer in self._lineup.buffers:
            view = views[buffer.agent_id]
            alive = view.alive & buffer.plays[rows] if self._settings.episode_mapping_fn else view.alive
            if len(where := alive.nonzero()[0]):
                obs, _, infos = view if len(where) == len(rows) else view.take(where)
                buffer.observe(rows[where], self._filter(buffer, obs, rows[where]))
                if infos is not None:
                    buffer.obs_infos.update(zip(rows[where].tolist(), infos, strict=True))

    def _filter(self, buffer: AgentBuffer, obs: Any, envs: Array | None = None) -> Any:
        """Given the `envs` that `obs` comes from, the filter learns from it."""
        if self._settings.observation_filter is None:
            return obs
        return self._metrics.filters.normalize(
            buffer.policy_id, self._envs.spaces[buffer.agent_id][0], obs, envs
        )

    def _begin_episodes(self, worker: SamplingWorker, rows: Array) -> None:
        for row in [row for row in rows.tolist() if row not in self._episodes]:
            episode = EpisodeRecord(self._episode_ids.item(row), worker.worker_index, row)
            if choose := self._settings.episode_mapping_fn:
                chosen = choose(worker, episode)
                self.is_torn = True
                episode.policy_mapping = self._lineup.assign(row, chosen)
                self._observe(np.array([row]), self._unassigned.pop(row))
            self._episodes[row], self.is_torn = episode, False
            if on_start := self._callbacks.get("on_episode_start"):
                on_start(worker, episode)

    def _update(self, row: int, info: dict[Any, Any]) -> EpisodeRecord:
        episode = self._episodes[row]
        episode.length, episode.info = self._lengths.item(row), info
        episode.agent_rewards = {
            buffer.agent_id: buffer.returns.item(row)
            for buffer in self._lineup.buffers
            if buffer.plays.item(row)
        }
        return episode

    def _end_episode(self, worker: SamplingWorker, row: int, info: dict[Any, Any]) -> None:
        episode = self._update(row, info)
        if on_end := self._callbacks.get("on_episode_end"):
            on_end(worker, episode)
        self._metrics.episodes.append(self._episodes.pop(row))
        self._episode_ids[row] += 1
        self._lengths[row] = 0
        for buffer in self._lineup.buffers:
            buffer.returns[row] = 0


def _take(views: dict[Hashable, View], positions: Array) -> dict[Hashable, View]:
    return {agent: view.take(positions) for agent, view in views.items()}
