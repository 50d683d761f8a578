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
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.utils.env_checker import check_env

from shmvec.bench.check_values import ERROR, WARNING, Finding, Inspector
from shmvec.envs.adapters import Adapter, adapt
from shmvec.envs.batched.single import SingleEnv

# Gymnasium's advice on taste, and on how its checker is called.
_IDLE_ADVICE = re.compile("is -?infinity|symmetric and normalized|from the unwrapped|env.seed to get")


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


class Subject:
    """An env under test. It is a context manager, as `Host.open` needs."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        warnings.simplefilter("ignore")  # Those that matter come back as findings.
        self._factory, self._stack = factory, contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def build(self) -> dict[str, bool]:
        """Returns what decides which checks apply."""
        self._env = env = self._make()
        declared = getattr(env.spec, "nondeterministic", False)
        return {"adapted": isinstance(env, Adapter | SingleEnv), "nondeterministic": declared}

    def close(self) -> None:
        self._stack.close()

    def record(self, seed: int, steps: int, seconds: float) -> Recording:
        """Play random actions for so many steps or seconds, and inspect all that comes back."""
        env, moves, times = self._env, list[Move](), list[float]()
        inspector, actions = Inspector(env.observation_space, env.action_space), _actions(env, seed)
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
        return Recording(seed, moves, inspector.findings, statistics.median(times), used)

    def replay(self, recording: Recording) -> str | None:
        """Where the env first departs from the recording, if it does."""
        return _departure(self._env, recording, lambda: None)

    def replay_in_company(self, recording: Recording) -> str | None:
        """The same for a second env of this process, while the first plays other episodes.

        As in a worker, both step before either's result is read.
        """
        first, second = self._env, self._make()
        if second.unwrapped is first.unwrapped:
            return "because the factory returns the same object each time"
        turns = _play(first, recording.seed + 1)
        return _departure(second, recording, lambda: next(turns))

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
        fix = "Follow Gymnasium's message; gymnasium.utils.env_checker.check_env repeats it."
        said: dict[str, str] = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                check_env(self._env, skip_render_check=True)
            except Exception as error:
                # A pool copies what an env returns, so reusing a buffer harms only other callers.
                said[str(error) or repr(error)] = WARNING if "share an object" in str(error) else ERROR
        for warning in caught:
            if not _IDLE_ADVICE.search(text := re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message))):
                said.setdefault(text, WARNING)
        return [Finding("gymnasium", severity, text, fix) for text, severity in said.items()]

    def _make(self) -> Any:
        return self._stack.enter_context(contextlib.closing(adapt(self._factory())))


def _actions(env: Any, seed: int) -> Iterator[Any]:
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    while True:
        yield space.sample()


def _play(env: Any, seed: int) -> Iterator[None]:
    """Makes one call of the env for each turn."""
    env.reset(seed=seed)
    yield
    for action in _actions(env, seed):
        over = np.any(env.step(action)[2:4])
        yield
        if over:
            env.reset()
            yield


def _departure(env: Any, recording: Recording, meanwhile: Callable[[], None]) -> str | None:
    for count, (action, when, digest) in enumerate(recording.moves):
        if action is not None:
            result = env.step(*copy.deepcopy(action))
        else:
            result = env.reset() if count else env.reset(seed=recording.seed)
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
