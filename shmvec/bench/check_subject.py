"""The experiments of `shmvec check`. They run in a host, so a crash or a hang is a finding too."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import pickle
import random
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.utils.env_checker import check_env

from shmvec.bench.check_values import ERROR, WARNING, Finding, Inspector
from shmvec.bench.kinds import EMBODIED, GYMNASIUM, PETTINGZOO, EnvFn, Trial
from shmvec.bench.masks import LegalActions
from shmvec.buffers.tree import Tree, shape_of
from shmvec.envs import snapshots
from shmvec.envs.batched.single import SingleEnv
from shmvec.envs.block import EnvSpec
from shmvec.envs.index import build_as
from shmvec.envs.rewards import common_reward_space, reward_metadata
from shmvec.errors import ShmvecError
from shmvec.vector.versions import LEGACY

# Gymnasium's advice on taste, and on how its checker is called.
_IDLE_ADVICE = re.compile("is -?infinity|symmetric and normalized|from the unwrapped|env.seed to get")
_ON_REPEATING = re.compile("eterministic|not properly been updated")
_MOVES_AFTER_RESTORE = 200


class Move(NamedTuple):
    """One call: a step, or a reset if `action` is None. Only a recording's first reset is seeded."""

    action: tuple[Any] | None
    when: str
    digest: bytes  #: Of the result without its info, which may hold timings.


class Recording(NamedTuple):
    seed: int
    moves: list[Move]
    findings: list[Finding]
    step_seconds: float
    generators: list[str]  #: The global random generators that the env used.
    action_mask: bool


class Saved(NamedTuple):
    """An env's state in the middle of a run, with what a pool saves beside it, and how the run went on."""

    state: bytes
    generators: tuple[Any, Any]
    moves: list[Move]


class Subject:
    """An env under test. It is a context manager, as `Host.open` needs."""

    def __init__(self, factory: EnvFn, index: int = 0) -> None:
        """Every env that it builds has this `env_index()`, or their results could not be compared."""
        warnings.simplefilter("ignore")  # Those that matter come back as findings.
        self._factory, self._index, self._stack = factory, index, contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def build(self) -> dict[str, Any]:
        """Returns what decides which checks apply."""
        self._trial = trial = self._make()
        self._env = trial.env
        return {
            "kind": trial.kind,
            "adapted": trial.kind != GYMNASIUM or isinstance(trial.bare, SingleEnv),
            # embodied's envs take no seed.
            "nondeterministic": trial.kind == EMBODIED or getattr(trial.env.spec, "nondeterministic", False),
        }

    def layouts(self) -> list[set[Any]]:
        """What all envs of a pool must have in common."""
        return [
            set(Tree(shape_of(getattr(self._env, f"{x}_space")), x).leaves) for x in ("observation", "action")
        ]

    def compare(self, factory: EnvFn, index: int) -> None:
        """Build another env of the list and step it once. Raises if it cannot share a pool with this one."""
        with Subject(factory, index) as other:
            other.build()
            other.record(0, 1, 1.0)
            if other.layouts() != self.layouts():
                theirs, ours = (
                    f"{x.observation_space} and {x.action_space}" for x in (other._env, self._env)
                )
                raise ShmvecError(f"its spaces are {theirs}, but those of env {self._index} are {ours}")

    def close(self) -> None:
        self._stack.close()

    def record(self, seed: int, steps: int, seconds: float) -> Recording:
        """Play random actions for so many steps or seconds, and inspect all that comes back."""
        env, moves, times = self._env, list[Move](), list[float]()
        agents = env.possible_agents if self._trial.kind == PETTINGZOO else ()
        inspector = Inspector(env.observation_space, env.action_space, _reward_space(env), agents)
        actions = _actions(env, seed)
        before, over, deadline = _global_generators(), True, float("inf")
        while len(times) < steps and (not times or time.monotonic() < deadline):
            if over:
                action, when = (
                    None,
                    f"in the reset after step {len(times)}" if moves else "in the first reset",
                )
                obs, info = result = env.reset() if moves else env.reset(seed=seed)
                inspector.reset(obs, info, when)
                over, deadline = False, min(deadline, time.monotonic() + seconds)
            else:
                action, when = (next(actions),), f"at step {len(times) + 1}"
                given, began = copy.deepcopy(action), time.perf_counter()
                obs, reward, terminated, truncated, info = result = env.step(*given)
                times.append(time.perf_counter() - began)
                inspector.step(obs, reward, terminated, truncated, info, when)
                over = bool(np.any(terminated) or np.any(truncated))
            moves.append(Move(action, when, _digest(result)))
        used = [name for name, state in _global_generators().items() if state != before[name]]
        return Recording(
            seed, moves, inspector.findings, statistics.median(times), used, self._trial.has_mask
        )

    def replay(self, recording: Recording) -> str | None:
        """Where the env first departs from the recording, if it does."""
        return _departure(self._env, recording.moves, recording.seed)

    def replay_in_company(self, recording: Recording) -> str | None:
        """The same for a second env of this process, while the first plays other episodes.

        As in a worker, both step before either's result is read.
        """
        first, second = self._env, self._make().env
        if second.unwrapped is first.unwrapped:
            return "because the factory returns the same object each time"
        turns = _play(first, recording.seed + 1)
        return _departure(second, recording.moves, recording.seed, lambda: next(turns))

    def reset_seconds(self) -> float:
        """The quickest of a few unseeded resets, as automatic ones are. Noise only ever adds time."""
        times = list[float]()
        while len(times) < 3 and sum(times) < 1:
            began = time.perf_counter()
            self._env.reset()
            times.append(time.perf_counter() - began)
            self._env.step(self._env.action_space.sample())  # An untouched env may reset for free.
        return min(times)

    def gymnasium_findings(self) -> list[Finding]:
        """What Gymnasium's checker says. Nothing is rendered, since that may open windows."""
        env, has_mask = self._trial.bare, self._trial.has_mask
        said = _gymnasium_says(env, has_mask)
        # It resets one env again and again, and expects equal results. Wrappers such as NormalizeObservation
        # are meant to give others, and whether the whole stack reproduces is for the check of seeds.
        if env.unwrapped is not env and any(
            said[text] == ERROR and _ON_REPEATING.search(text) for text in said
        ):
            said = _gymnasium_says(env.unwrapped, has_mask)
        fix = "Follow Gymnasium's message; gymnasium.utils.env_checker.check_env repeats it."
        return [Finding("gymnasium", severity, text, fix) for text, severity in said.items()]

    def save(self, recording: Recording) -> list[Saved] | str:
        """Play a new env as long as the recording, and save it in mid-run and as its first episode ends.

        Returns why not, if it cannot be saved.
        """
        env, moves, states = self._make().env, list[Move](), {}
        turns = _play(env, recording.seed)
        ending = next((count for count, move in enumerate(recording.moves) if count and not move.action), 0)
        for count in range(len(recording.moves)):
            if count and count in (ending, len(recording.moves) // 2):
                try:
                    states[count] = snapshots.save(env), (np.random.get_state(), random.getstate())
                except snapshots.CannotSave as error:
                    return str(error)
            action, result = next(turns)
            moves.append(Move(action, "", _digest(result)))
        return [Saved(*state, moves[count : count + _MOVES_AFTER_RESTORE]) for count, state in states.items()]

    def restore(self, saved: Saved) -> str | None:
        """Where a newly built env with that state first departs from the one that was saved, if it does."""
        with Subject(self._factory, self._index) as other:
            env = other._make().env
            snapshots.loader(env, saved.state)()
            np.random.set_state(saved.generators[0])
            random.setstate(saved.generators[1])
            moves = [
                move._replace(when=f"in call {n} of step or reset") for n, move in enumerate(saved.moves, 1)
            ]
            return _departure(env, moves, None)

    def _make(self) -> Trial:
        trial: Trial = build_as(self._index, Trial, self._factory)
        self._stack.callback(trial.env.close)
        return trial


def _gymnasium_says(env: Any, has_mask: bool) -> dict[str, str]:
    """Each of its checker's messages, with a severity."""
    said, has_vectors = {}, _reward_space(env) is not None
    # Since 1.0 it checks `close` on an env that it builds from the spec, which many wrappers do not allow.
    opaque = any(layer.kwargs is None for layer in getattr(env.spec, "additional_wrappers", ()))
    skips = {"skip_close_check": True} if opaque and not LEGACY else {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            check_env(LegalActions(env) if has_mask else env, skip_render_check=True, **skips)
        except Exception as error:
            # A pool copies what an env returns, so reusing a buffer harms only other callers.
            said[str(error) or repr(error)] = WARNING if "share an object" in str(error) else ERROR
    for warning in caught:
        text = re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message))
        if not (_IDLE_ADVICE.search(text) or (has_vectors and "The reward returned" in text)):
            said.setdefault(text, WARNING)
    return said


def _reward_space(env: Any) -> Any:
    """As a pool sees it: None unless it is of several numbers."""
    return common_reward_space([EnvSpec(env.observation_space, env.action_space, reward_metadata(env), None)])


def _actions(env: Any, seed: int) -> Iterator[Any]:
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    while True:
        yield space.sample()


def _play(env: Any, seed: int) -> Iterator[tuple[tuple[Any] | None, Any]]:
    """Makes one call of the env for each turn. Gives its action, as in a `Move`, and its result."""
    yield None, env.reset(seed=seed)
    for action in _actions(env, seed):
        result = env.step(copy.deepcopy(action))
        yield (action,), result
        if np.any(result[2:4]):
            yield None, env.reset()


def _departure(
    env: Any, moves: Sequence[Move], seed: int | None, meanwhile: Callable[[], object] = lambda: None
) -> str | None:
    for count, (action, when, digest) in enumerate(moves):
        if action is not None:
            result = env.step(*copy.deepcopy(action))
        else:
            result = env.reset() if count or seed is None else env.reset(seed=seed)
        meanwhile()
        if _digest(result) != digest:
            return when
    return None


def _digest(result: tuple[Any, ...]) -> bytes:
    digest = hashlib.sha256()
    for part in _flatten(tuple(result[:-1])):
        digest.update(part)
    return digest.digest()


def _flatten(value: Any) -> Iterator[bytes]:
    """Equal values give equal bytes, whatever their order of keys, memory layout or sharing of objects."""
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, tuple | list):
        for part in value:
            yield from _flatten(part)
    elif (array := np.asarray(value)).dtype != object:
        yield array.tobytes()
    elif array.ndim:
        yield from _flatten(array.tolist())
    else:
        yield pickle.dumps(value)


def _global_generators() -> dict[str, Any]:
    return {"np.random": pickle.dumps(np.random.get_state(legacy=False)), "random": random.getstate()}
