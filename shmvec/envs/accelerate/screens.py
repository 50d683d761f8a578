"""Keeps ALE from rendering the screens that nobody will look at."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from shmvec.envs.accelerate import episodes
from shmvec.envs.accelerate.known import Known

_SB3 = "stable_baselines3.common"

EMULATORS = [
    Known("ale_py.env:AtariEnv", ["step", "_get_obs", "_get_info"], ["37a42ab517b3"]),
    Known("shimmy.atari_env:AtariEnv", ["step", "_get_obs", "_get_info"], ["252eb15f1c3c"]),
]
#: These read the observations of their first steps only.
CHECKERS = [episodes.CHECKER, episodes.OLD_CHECKER]
#: Wrappers whose `step` hands on the observation, and neither reads nor keeps it.
RELAYS = [
    episodes.ORDER,
    episodes.STATISTICS,
    episodes.LIMIT,
    episodes.OLD_ORDER,
    episodes.OLD_STATISTICS,
    episodes.OLD_LIMIT,
    Known(f"{_SB3}.atari_wrappers:ClipRewardEnv", ["step", "reward"], ["80dd46589e1f"]),
    Known(f"{_SB3}.atari_wrappers:EpisodicLifeEnv", ["step"], ["0ae81d8dd512"]),
    Known(f"{_SB3}.atari_wrappers:FireResetEnv", ["step"], ["304338c60c07"]),
    Known(f"{_SB3}.atari_wrappers:NoopResetEnv", ["step"], ["304338c60c07"]),
    Known(f"{_SB3}.atari_wrappers:StickyActionEnv", ["step"], ["f5ac5642affd"]),
    # The second is SB3 2.3's, which differs only in its annotations.
    Known(f"{_SB3}.monitor:Monitor", ["step"], ["f71b2592560d", "6aa6b583db8c"]),
]


class LazyScreen:
    """Stands in for ALE's observation, until the emulator's next step."""

    def __init__(self, emulator: Any) -> None:
        self._emulator = emulator

    def write(self, frames: Any, row: int) -> None:
        """`frames[row] = observation`, where it can without a copy."""
        env, out = self._emulator, frames[row]
        fits = out.dtype == np.uint8 and out.flags.carray and out.shape == (*env.ale.getScreenDims(), 3)
        if fits and env._obs_type == "rgb":
            env.ale.getScreenRGB(out)
        else:
            frames[row] = type(env)._get_obs(env)


def without_screens(layer: Any, beneath: list[Any]) -> Callable[..., Any]:
    """Gives `call(function, *args)`, for a function that steps `layer.env`, and does not reset it.

    During the call ALE's observations are `LazyScreen`s, but only if no layer in between could tell.
    """
    if not (
        beneath
        and _is_any(beneath[-1], EMULATORS)
        and all(_is_any(relay, RELAYS + CHECKERS) for relay in beneath[:-1])
    ):
        return _call
    emulator, screen = vars(beneath[-1]), LazyScreen(beneath[-1])
    checkers = [vars(relay) for relay in beneath if _is_any(relay, CHECKERS)]
    links = [(outer, inner, vars(inner).get("step")) for outer, inner in pairwise([layer, *beneath])]

    def is_unwatched() -> bool:
        for outer, inner, step in links:  # Layers may have been added or patched since.
            if outer.env is not inner or inner.__dict__.get("step") is not step:
                return False
        for checker in checkers:
            if not (checker["checked_step"] and checker.get("checked_data_reuse", True)):
                return False
        return (
            "_get_obs" not in emulator
            and "_get_info" not in emulator
            and emulator["_obs_type"] in ("rgb", "grayscale")
            and not emulator.get("sound_obs")
        )

    def call(function: Callable[..., Any], *args: Any) -> Any:
        if not is_unwatched():
            return function(*args)
        try:
            emulator["_get_obs"] = lambda: screen
            return function(*args)
        finally:
            emulator.pop("_get_obs", None)

    return call


def _is_any(layer: Any, classes: list[Known]) -> bool:
    return any(stock.matches(layer) for stock in classes)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
