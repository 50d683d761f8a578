"""The kinds of env that the commands take, and the form in which each contender gets them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import shmvec
from shmvec.bench.masks import LegalActions, LegalAgentActions, LegalEmbodiedActions, legal_batch
from shmvec.envs.adapters import Step, adapt, is_embodied, is_multi_agent
from shmvec.envs.batched.factory import BatchedFactory
from shmvec.envs.embodied import IRREGULAR, EmbodiedEnv
from shmvec.envs.foreign import array_space
from shmvec.envs.multi_agent import JointEnv
from shmvec.errors import MismatchError, ShmvecError

EnvFn = Callable[[], Any]

#: "adapted" is any other single-agent API.
GYMNASIUM, ADAPTED, TURN_BASED = "gymnasium", "adapted", "turn-based"
PETTINGZOO, EMBODIED = "pettingzoo", "embodied"

#: The classes that step each kind in lockstep, if not `ShmVectorEnv`.
_CLASSES = {PETTINGZOO: "MultiAgentVecEnv", EMBODIED: "Driver"}


def kind_of(env: Any) -> str:
    if hasattr(type(env), "agent_iter"):
        return TURN_BASED
    if is_multi_agent(env):
        return PETTINGZOO
    if is_embodied(env):
        return EMBODIED
    return GYMNASIUM if _adapt(env) is env else ADAPTED


def class_name(kind: str) -> str:
    return _CLASSES.get(kind, "ShmVectorEnv")


def first(fns: Sequence[EnvFn], count: int) -> list[EnvFn]:
    """The factories of `count` envs, from one for each env or one for all."""
    return list(itertools.islice(itertools.cycle(fns), count))


def playable(fn: EnvFn) -> Any:
    """The factory's env. A game whose players take turns becomes an ordinary env."""
    env = fn()
    return shmvec.turn_based(env) if hasattr(type(env), "agent_iter") else env


@dataclass(frozen=True)
class Traits:
    """What a trial has shown of an env. With the defaults, every contender gets the factory as it is."""

    kind: str = GYMNASIUM
    action_mask: bool = False
    vector_reward: bool = False

    def for_shmvec(self, fns: Sequence[EnvFn]) -> list[EnvFn]:
        """For the class that `class_name` gives, and for collectors."""
        return self._each(fns, _native) if self.action_mask or self.kind == TURN_BASED else list(fns)

    def for_loops(self, fns: Sequence[EnvFn]) -> list[EnvFn]:
        """With the Gymnasium API."""
        return self._each(fns, _for_loops) if self.action_mask or self.kind != GYMNASIUM else list(fns)

    def for_peers(self, fns: Sequence[EnvFn]) -> list[EnvFn]:
        """With the Gymnasium API and one number for a reward, which is all that their classes take."""
        fns = self.for_loops(fns)
        return [functools.partial(_FirstReward.build, fn) for fn in fns] if self.vector_reward else list(fns)

    def _each(self, fns: Sequence[EnvFn], build: Callable[[EnvFn, Traits], Any]) -> list[EnvFn]:
        if isinstance(fn := fns[0], BatchedFactory):
            return [dataclasses.replace(fn, make=functools.partial(legal_batch, fn.make))] * len(fns)
        return [functools.partial(build, fn, self) for fn in fns]


class Trial:
    """One env of any kind, as a Gymnasium env that takes any action."""

    def __init__(self, fn: EnvFn) -> None:
        built = fn()
        self.kind = kind = kind_of(built)
        self._layer = _with_legal_actions(playable(lambda: built), kind)
        self.env = _as_gymnasium(self._layer, kind)
        self.bare = self._layer.env  #: Without the layer that makes actions legal.

    @property
    def has_mask(self) -> bool:
        """Whether one has come so far."""
        return bool(self._layer.has_seen_mask)


def _native(fn: EnvFn, traits: Traits) -> Any:
    env = playable(fn)
    return _with_legal_actions(env, traits.kind) if traits.action_mask else env


def _for_loops(fn: EnvFn, traits: Traits) -> Any:
    return _as_gymnasium(_native(fn, traits), traits.kind)


def _with_legal_actions(env: Any, kind: str) -> Any:
    if kind == PETTINGZOO:
        return LegalAgentActions(env)
    return LegalEmbodiedActions(env) if kind == EMBODIED else LegalActions(_adapt(env))


def _as_gymnasium(env: Any, kind: str) -> Any:
    if kind == PETTINGZOO:
        return JointEnv(env)
    return EmbodiedEpisodes(env) if kind == EMBODIED else _adapt(env)


def _adapt(env: Any) -> Any:
    try:
        return adapt(env)
    except MismatchError as error:
        batch = ", or return shmvec.batched(make, n)" * isinstance(env, gym.vector.VectorEnv)
        raise ShmvecError(f"{error}{batch}") from None


def embodied_actions(act_space: Any) -> spaces.Dict:
    """Within their bounds, and without "reset". embodied's integers stay below `high`."""

    def bounded(space: Any) -> spaces.Space[Any]:
        low, high = getattr(space, "low", None), getattr(space, "high", None)
        kind = np.dtype(space.dtype).kind
        if kind == "b":
            return array_space(space)
        return array_space(space, low, np.asarray(high) - 1 if kind in "iu" and high is not None else high)

    return spaces.Dict([(key, bounded(space)) for key, space in act_space.items() if key != "reset"])


class EmbodiedEpisodes(EmbodiedEnv):
    """An embodied env whose episodes end, and are reset, as Gymnasium's do."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        vars(self)["action_space"] = embodied_actions(env.act_space)

    def step(self, action: dict[str, Any]) -> Step:
        obs, *_, info = super().step({"reset": np.False_, IRREGULAR: None, **action})
        terminated = bool(obs["is_last"] and obs["is_terminal"])
        return obs, obs["reward"], terminated, bool(obs["is_last"]) and not terminated, info


#: The classes that the commands put around an env.
LAYERS = [
    cls.__name__
    for cls in (LegalActions, LegalAgentActions, LegalEmbodiedActions, JointEnv, EmbodiedEpisodes)
]


class _FirstReward(gym.RewardWrapper[Any, Any]):
    reward_space = spaces.Box(-np.inf, np.inf, ())

    @classmethod
    def build(cls, fn: EnvFn) -> _FirstReward:
        return cls(fn())

    def reward(self, reward: Any) -> Any:
        return reward[0]
