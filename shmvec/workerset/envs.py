"""A worker's envs: a stepper whose results are split by agent. A single-agent env has the one agent None."""

import copy
import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from shmvec.buffers.columns import array_leaves, map_leaves, put_rows, take_rows
from shmvec.buffers.records import Rows
from shmvec.buffers.tree import Array, Tree
from shmvec.envs.adapters import adapt, lookup
from shmvec.envs.index import build_as
from shmvec.envs.multi_agent import ALIVE, TERMINATED, TRUNCATED, JointEnv
from shmvec.errors import MismatchError
from shmvec.stepping.results import Finals, Tables
from shmvec.stepping.stepper import Stepper
from shmvec.workerset.settings import EnvContext, Place, Settings, Spaces


class View(NamedTuple):
    """An agent's next observations in n envs."""

    obs: Any  #: [n, ...]
    alive: Array  #: bool [n]: whether it is to act.
    infos: list[dict[Any, Any]] | None  #: Those that came with `obs`, if the policies take a context.

    def take(self, positions: Array) -> "View":
        infos = None if self.infos is None else [self.infos[position] for position in positions.tolist()]
        return View(take_rows(self.obs, positions), self.alive[positions], infos)


class Outcome(NamedTuple):
    """An agent's results from a step of n envs. A row is valid only where the agent acted."""

    obs: Any  #: [n, ...], never that of a reset.
    rewards: Array
    terminated: Array
    truncated: Array
    infos: list[dict[Any, Any]]


class Step(NamedTuple):
    outcomes: dict[Hashable, Outcome]
    views: dict[Hashable, View]  #: Of the next episode, where one has ended.
    ended: list[int]  #: The positions of those.
    infos: list[dict[Any, Any]]


class WorkerEnvs:
    def __init__(self, settings: Settings, place: Place, rebuilds: int) -> None:
        self.count, self._context = settings.envs_per_worker, settings.context
        # Only what builds an env, as it may have to cross to another process.
        recipe = _Recipe(
            settings.env_creator,
            dict(settings.env_config),
            settings.validate_env if place.validates and not rebuilds else None,
            settings.max_steps,
            settings.video_folder and os.path.join(settings.video_folder, _video_name(place, rebuilds)),
            settings.video_every,
            self.count,
        )
        factories = [
            functools.partial(recipe.build, place.index, row, place.num_workers) for row in range(self.count)
        ]
        options = {**place.pool_options, "num_workers": settings.env_processes}
        self.stepper = Stepper(factories, options, read_infos=_read_infos, equal_spaces=("action_space",))
        spec: Any = self.stepper.specs[0]
        self._agents: list[Hashable] | None = spec.metadata["shmvec.agents"]
        self.spaces: Spaces = (
            {None: (spec.observation_space, spec.action_space)}
            if self._agents is None
            else {a: (spec.observation_space["agents"][a], spec.action_space[a]) for a in self._agents}
        )

    def reset(self, seeds: list[int]) -> dict[Hashable, View]:
        obs, *_, (infos, _) = self.stepper.reset(seeds)
        return self._views(_arrays(self.stepper.obs_tree, obs), infos)

    def step(self, rows: Array, actions: dict[Hashable, Any]) -> Step:
        """Step the envs `rows`. Each agent has an action for each, which counts only where it is alive."""
        stepper, tree = self.stepper, self.stepper.obs_tree
        selection = None if len(rows) == self.count else stepper.select(rows)
        result = stepper.step(actions[None] if self._agents is None else actions, selection)
        obs, rewards, terminated, truncated, (infos, finals) = result
        reached = obs = _arrays(tree, obs)
        views = self._views(obs, infos)
        if finals is not None:
            reached = map_leaves(np.copy, obs)
            put_rows(reached, finals.positions, _arrays(tree, _stack_finals(tree, rows, finals)))
            for position, info in zip(finals.positions, finals.infos, strict=True):
                infos[position] = info
        if self._agents is None:
            outcomes: dict[Hashable, Outcome] = {
                None: Outcome(reached, rewards, terminated, truncated, infos)
            }
        else:
            outcomes = {a: _outcome(a, k, reached, truncated, infos) for k, a in enumerate(self._agents)}
        return Step(outcomes, views, [] if finals is None else finals.positions, infos)

    def apply(self, function: Callable[..., Any], with_context: bool) -> list[Any]:
        return self.stepper.calls.apply(_apply, [(function, with_context)] * self.count)

    def _views(self, obs: Any, infos: list[dict[Any, Any]]) -> dict[Hashable, View]:
        # A copy, since fragments and callbacks get the same infos and may change them.
        kept = [copy.deepcopy(info) if info else {} for info in infos] if self._context else None
        if self._agents is None:
            return {None: View(obs, np.ones(len(infos), bool), kept)}
        return {
            a: View(obs["agents"][a], obs["flags"][:, ALIVE, k], kept and [info.get(a, {}) for info in kept])
            for k, a in enumerate(self._agents)
        }


def _outcome(agent: Hashable, k: int, joint: Any, out_of_steps: Array, infos: list[Any]) -> Outcome:
    flags = joint["flags"][:, :, k]
    terminated = flags[:, TERMINATED]
    truncated = flags[:, TRUNCATED] | (~terminated & (out_of_steps | ~flags[:, ALIVE]))
    own = [info.get(agent, {}) for info in infos]
    return Outcome(joint["agents"][agent], joint["rewards"][:, k], terminated, truncated, own)


def _arrays(tree: Tree, obs: Any) -> Any:
    return tree.nest(array_leaves(tree, obs))


def _stack_finals(tree: Tree, rows: Array, finals: Finals) -> Any:
    try:
        return tree.stack(finals.obs)
    except MismatchError:
        for position, obs in zip(finals.positions, finals.obs, strict=True):
            try:
                tree.stack([obs])
            except MismatchError as error:
                raise MismatchError(f"env {rows[position]}: the final {error}") from None
        raise


def _read_infos(tables: Tables, rows: Rows, *flags: Array) -> tuple[list[Any], Finals | None]:
    return tables.info.values(rows), tables.finals(rows, *flags)


def _video_name(place: Place, rebuilds: int) -> str:
    return f"worker-{place.index}" + (
        f".{place.generation}.{rebuilds}" if place.generation or rebuilds else ""
    )


class _Recipe(NamedTuple):
    creator: Any
    config: dict[str, Any]
    validate: Callable[[Any], Any] | None
    max_steps: int | None
    video_folder: str | None
    video_every: int
    envs_per_worker: int

    def build(self, worker_index: int, vector_index: int, num_workers: int) -> "_Hosted":
        context = EnvContext(copy.deepcopy(self.config))
        vars(context).update(worker_index=worker_index, vector_index=vector_index, num_workers=num_workers)
        created = build_as(worker_index * self.envs_per_worker + vector_index, self.creator, context)
        # The space comes first, since Gymnasium 0.29's wrappers warn of each attribute that they lack.
        single = isinstance(lookup(created, "observation_space"), gymnasium.Space)
        joint = not single and lookup(created, "possible_agents") is not None
        env: Any = JointEnv(created) if joint else adapt(created)
        agents = env.possible_agents if joint else None
        try:
            if self.validate is not None and vector_index == 0:
                self.validate(created)
            if self.max_steps is not None:
                env = gymnasium.wrappers.TimeLimit(env, self.max_steps)
            if self.video_folder is not None and vector_index == 0:
                env = gymnasium.wrappers.RecordVideo(
                    env, self.video_folder, lambda k: k % self.video_every == 0, disable_logger=True
                )
        except BaseException:
            env.close()
            raise
        return _Hosted(env, created, context, agents)


class _Hosted(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Holds the env that the user's creator returned, so that it can be found under shmvec's wrappers."""

    def __init__(self, env: Any, created: Any, context: EnvContext, agents: list[Hashable] | None) -> None:
        super().__init__(env)
        self.created, self.context = created, context
        self.metadata = {"shmvec.agents": agents}


def _apply(hosted: _Hosted, function: Callable[..., Any], with_context: bool) -> Any:
    return function(hosted.created, hosted.context) if with_context else function(hosted.created)
