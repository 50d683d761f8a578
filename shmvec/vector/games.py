"""A stepper of PettingZoo parallel envs, and its results agent by agent.

MultiAgentVecEnv and its two views each present these in their own way. With N envs of A possible agents, a
*row* is one agent of one env: `env * A + position in possible_agents`.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.infos import merge_infos
from shmvec.buffers.records import Rows
from shmvec.buffers.tree import Array
from shmvec.envs import access
from shmvec.envs.block import NEXT_STEP, SAME_STEP
from shmvec.envs.multi_agent import (
    ALIVE,
    FINAL_STATE,
    OBSERVED,
    TERMINATED,
    TRUNCATED,
    JointEnv,
    give_final_state,
    is_cut,
    on_parallel_env,
)
from shmvec.errors import ShmvecError, UsageError
from shmvec.stepping.results import Finals, Result, Tables
from shmvec.stepping.stepper import Stepper, StepTicket
from shmvec.vector.prefetch import Prefetcher
from shmvec.workers.factories import check_factories
from shmvec.workers.supervisor import Supervision

Info = dict[Any, Any]


class Ending(NamedTuple):
    """A row's last step, in an env that was reset in that same step."""

    obs: Any
    info: Info
    observed: bool  #: If not, the agent had left or never came, and `obs` is zeros.


class Round(NamedTuple):
    """One step or reset of all envs. All of it is the caller's own."""

    obs: dict[Any, Any]  #: For each agent, [N, ...].
    rewards: Array  #: float64 [N, A]
    terminated: Array  #: bool [N, A]
    truncated: Array  #: bool [N, A]
    over: Array  #: bool [N]: whether the env's episode ended.
    infos: dict[int, Info]  #: By row; empty ones are left out.
    endings: dict[int, Ending]  #: By row.


class Games:
    def __init__(
        self, env_fns: Iterable[Callable[[], Any]], autoreset_mode: Any, options: Mapping[str, Any]
    ) -> None:
        if getattr(autoreset_mode, "value", autoreset_mode) not in (SAME_STEP, NEXT_STEP):
            raise ValueError(
                'autoreset_mode must be "SameStep" or "NextStep" for multi-agent envs, '
                f"not {autoreset_mode!r}"
            )
        if not isinstance(env_fns, Supervision):  # A server's envs are `JointEnv`s already.
            env_fns = [functools.partial(JointEnv.build, factory) for factory in check_factories(env_fns)]
        self.stepper = stepper = Stepper(
            env_fns, options, autoreset_mode=autoreset_mode, read_infos=_read, copyable=True
        )
        self.num_envs = stepper.num_envs
        try:
            self.agents = self._common_agents()
        except BaseException:
            stepper.close()
            raise
        joint: Any = stepper.specs[0]
        self.observation_spaces = {agent: joint.observation_space["agents"][agent] for agent in self.agents}
        self.action_spaces = {agent: joint.action_space[agent] for agent in self.agents}
        self.alive = np.zeros((self.num_envs, len(self.agents)), bool)  #: bool [N, A]: who acts next.
        self._states = Prefetcher(stepper, "state")
        self._started = self._gives_final_states = False
        self._cut: dict[int, Info] = {}  # By env: the last info, if the last step cut its episode short.

    def reset(self, seed: Any, options: Any) -> Round:
        self._states.forget()
        result = self.stepper.reset(seed, options)
        self._started = True
        return self._round(result)

    def step(self, actions: Mapping[Any, Any]) -> Round:
        self._before_step()
        return self._after_step(self.stepper.step(actions))

    def start_step(self, actions: Mapping[Any, Any]) -> StepTicket:
        self._before_step()
        return self.stepper.start_step(actions)

    def finish(self, ticket: StepTicket) -> Round:
        return self._after_step(self.stepper.finish(ticket))

    def states(self, final: bool = False) -> list[Any]:
        """With `final`, an env whose episode the last step cut short gives the state before its reset."""
        states = self._states.call()
        if not self._gives_final_states and self.stepper.autoreset_mode == SAME_STEP:
            self.stepper.calls.apply(give_final_state, [()] * self.num_envs, key=give_final_state)
            self._gives_final_states = True
        for env, info in self._cut.items() if final else ():
            if FINAL_STATE not in info:
                raise UsageError(
                    f"env {env} kept no final state: its state() raised, or this is the first call of state; "
                    "call state once before the first step"
                )
            states[env] = copy.deepcopy(info[FINAL_STATE])
        return states

    def apply(
        self, function: Callable[..., Any], args: Sequence[Any], env_ids: Any = None, key: Hashable = None
    ) -> list[Any]:
        """`function(env, *args)` for each of these parallel envs. With a `key`, replacements repeat it."""
        self._states.forget()
        selection = self.stepper.select(env_ids)
        count = self.num_envs if selection is None else len(selection.env_ids)
        return self.stepper.calls.apply(on_parallel_env, [(function, *args)] * count, selection, key=key)

    def own_state(self) -> dict[str, Any]:
        return {"games": (self.alive, self._started, self._gives_final_states, self._cut)}

    def load_with(self, load_envs: Callable[[], None], own: dict[str, Any]) -> None:
        self._states.forget()
        load_envs()
        self.alive, self._started, self._gives_final_states, self._cut = own["games"]

    def close(self) -> None:
        self.stepper.close()
        self._states.close()

    def _before_step(self) -> None:
        if not self._started:
            raise UsageError("the envs have no agents yet: call reset before step")
        self._states.before_step()

    def _after_step(self, result: Result) -> Round:
        self._states.after_step()
        return self._round(result)

    def _common_agents(self) -> list[Any]:
        lists: list[list[Any]] = self.stepper.calls.apply(access.get, [("possible_agents",)] * self.num_envs)
        for env, agents in enumerate(lists):
            if agents != lists[0]:
                raise ShmvecError(
                    f"env {env} has the possible_agents {agents}, but env 0 has {lists[0]}; "
                    "they must be equal, and in the same order"
                )
        return lists[0]

    def _round(self, result: Result) -> Round:
        joint, _, ended, restarted, (infos, finals) = result
        rewards, flags = joint["rewards"], joint["flags"]
        alive, endings, self._cut = flags[:, ALIVE].copy(), {}, {}
        # Where an env has been reset, its rewards and flags are those of the step before the reset.
        for env, last, last_info in zip(*finals, strict=True) if finals else ():
            rewards[env], flags[env] = last["rewards"], last["flags"]
            if is_cut(last["flags"]):
                self._cut[env] = last_info
            last_infos = self._by_row([(env, last_info)])
            for position, agent in enumerate(self.agents):
                row, observed = env * len(self.agents) + position, bool(flags[env, OBSERVED, position])
                endings[row] = Ending(last["agents"][agent], last_infos.get(row, {}), observed)
        terminated, truncated = flags[:, TERMINATED], flags[:, TRUNCATED] | restarted[:, None]
        self.alive = alive if finals else alive & ~restarted[:, None]
        by_row = self._by_row(enumerate(infos))
        return Round(joint["agents"], rewards, terminated, truncated, ended | restarted, by_row, endings)

    def _by_row(self, infos: Iterable[tuple[int, Info]]) -> dict[int, Info]:
        """Each agent's own info, merged over the entries that name no agent, such as "restarted"."""
        rows = {}
        for env, info in infos:
            if info:
                shared = {key: value for key, value in info.items() if key not in self.action_spaces}
                shared.pop(FINAL_STATE, None)
                for row, agent in enumerate(self.agents, env * len(self.agents)):
                    if merged := shared | info.get(agent, {}):
                        rows[row] = merged
        return rows


def vector_infos(infos: Mapping[int, Info], endings: Mapping[int, Ending], count: int) -> Info:
    """Gymnasium's dict of arrays, for `count` rows."""
    rows = dict(infos)
    for row, (obs, info, _) in endings.items():
        rows[row] = rows.get(row, {}) | {"final_obs": obs, "final_info": info}
    return merge_infos(rows, count)


def _read(tables: Tables, rows: Rows, ended: Array, restarted: Array) -> tuple[list[Info], Finals | None]:
    return tables.info.values(rows), tables.finals(rows, ended, restarted)
