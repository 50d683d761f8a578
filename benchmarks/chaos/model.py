"""The serial model: which rows an env may give next, given the actions that it was sent."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from benchmarks.chaos.envs import FAIL, RESET, State

NEW_LIFE = -1  # The life of a replacement that has not been seen yet.


def require(condition, problem: str, *details) -> None:
    if not condition:
        raise AssertionError(f"{problem}: {details}")


def state_of(obs: np.ndarray) -> State:
    state = State(*map(int, obs[: len(State._fields)].tolist()))
    require((obs[len(state) :] == sum(state)).all(), "a torn row", obs)
    return state


class Row(NamedTuple):
    """One step of one env. None stands for what the class does not report."""

    env: int
    obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    final_obs: np.ndarray | None = None
    restarted: bool | None = None
    info: dict[str, Any] | None = None  #: The one that goes with `obs`.


class _Candidate(NamedTuple):
    state: State
    reset_due: bool = False


class SerialModel:
    """Each env has one possible state, or several after a call whose result an interrupt dropped."""

    def __init__(self, first_obs, *, next_step: bool = False) -> None:
        self._next_step = next_step
        self.seen = [state_of(obs) for obs in first_obs]  #: The last state that each env showed.
        require([state.index for state in self.seen] == list(range(len(self.seen))), "envs out of order")
        self._candidates = [{_Candidate(state)} for state in self.seen]

    def drop(self, env: int, action: int, *, certain: bool = False) -> None:
        """Allow for a step whose result was not seen. Unless `certain`, it may not have happened."""
        before = self._candidates[env]
        after = {self._step(each, action)[1] for each in before if self._survives(each, action)}
        after.add(_Candidate(State(env, NEW_LIFE), self._next_step))
        self._candidates[env] = after if certain else before | after

    def check(self, row: Row, action: int) -> int | None:
        """Returns how many steps the env has taken since it was last seen; None if it has been replaced."""
        state, last = state_of(row.obs), self.seen[row.env]
        replaced = state.life > last.life
        restarted = (
            replaced and row.truncated and state.steps == 0 if row.restarted is None else row.restarted
        )
        if restarted:
            require(replaced and state == State(row.env, state.life), "a restart that was none", state, last)
            reached, following, expected = state, _Candidate(state, self._next_step), (0, False, True)
        else:
            outcomes = [
                self._step(each._replace(state=each.state._replace(life=state.life)), action)
                for each in self._candidates[row.env]
                if each.state.life == (NEW_LIFE if replaced else state.life) and self._survives(each, action)
            ]
            outcomes = [outcome for outcome in outcomes if outcome[1].state == state]
            require(outcomes, "a lost, repeated or stale step", state, action, self._candidates[row.env])
            reached, following = outcomes[0]
            expected = 0 if reached.action == RESET else action, reached.terminated, reached.truncated
        require(
            (row.reward, row.terminated, row.truncated) == expected, "a wrong reward or flag", row, expected
        )
        require(row.final_obs is None or state_of(row.final_obs) == reached, "a wrong final observation", row)
        if row.info is not None:
            require(row.info == state.info(), "a wrong info", row.info, state)
        self.seen[row.env], self._candidates[row.env] = state, {following}
        return None if replaced else state.steps - last.steps

    @staticmethod
    def _survives(candidate: _Candidate, action: int) -> bool:
        return action != FAIL or candidate.reset_due

    def _step(self, candidate: _Candidate, action: int) -> tuple[State, _Candidate]:
        """The state that the step reaches, and where the env stands after any reset in the same step."""
        reached = candidate.state.after(RESET if candidate.reset_due else action)
        ended = reached.terminated or reached.truncated
        if ended and not self._next_step:
            return reached, _Candidate(reached.after(RESET))
        return reached, _Candidate(reached, ended)
