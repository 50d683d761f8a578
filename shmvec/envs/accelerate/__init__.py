"""Exact, faster methods for the stock wrappers and envs in a stack.

To add a family of layers, first profile a real stack, and pick a layer that costs time. Then write a file in
this folder and give it a line in `FAMILIES`:

    ORDER = Known("gymnasium.wrappers.common:OrderEnforcing", ["step", "gymnasium.core:Wrapper.step"], [])

    def _step(self, action):
        return self.env.step(action) if self._has_reset else type(self).step(self, action)

    @accelerates(ORDER)
    def _order_enforcing(layer, beneath, above):
        return {"step": _step}

1. `Known` names the class, and every function that the fast methods replace or skip.
2. The rule returns the methods to set on the instance, or None to leave it alone. An empty dict lists a layer
   that the methods of another one skip. `beneath` and `above` are the other layers, nearest first, and
   `Known.matches` tells which of them are stock.
3. A fast method reads the layer's state on every call, and adds no attribute. For any input that it does not
   expect, it calls the class's method before it has changed anything, so errors are the same too.
4. Compare it with the stock layer by `Twins` in `tests/accelerate/harness.py`, which checks results,
   exceptions, warnings, state and shared memory. The first failure gives the digest to put in `Known`.

To cover a new upstream version, read what changed, add its digest, and run the tests with that version.
"""

import functools
import importlib
import logging
import re
from collections.abc import Iterable
from typing import Any

from shmvec.envs.accelerate import known, methods
from shmvec.envs.access import layers

log = logging.getLogger("shmvec")

#: A family's file is imported when a layer's "module:class" matches its pattern.
FAMILIES = {
    "actions": r"gymnasium\.wrappers\..*:(Clip|Rescale)Action",
    "episodes": r"gymnasium\.wrappers\..*:(TimeLimit|OrderEnforcing|PassiveEnvChecker|RecordEpisode)",
    "flatten": r"gymnasium\.wrappers\..*:FlattenObservation",
    "normalize": r"gymnasium\.wrappers\..*:Normalize",
    "transforms": r"gymnasium\.wrappers\..*:(Transform|ClipReward)",
    "classic": r"gymnasium\.envs\.classic_control\.pendulum:",
    "images": r"gymnasium\.wrappers\..*:(Resize|Gray[sS]cale|FrameStack|MaxAndSkip)",
    "atari": r"ale_py\.|gymnasium\.wrappers\.atari_preprocessing:",
    "mujoco": r"gymnasium\.envs\.mujoco\.",
    "sb3": r"stable_baselines3\.",
}


def accelerate(envs: Iterable[Any]) -> list[tuple[str, ...]]:
    """Give the known layers of these envs their fast methods, in place of any that they had.

    Returns:
        For each env, the class names of the layers that are accelerated, from the outside in.
    """
    known.forget_verdicts()
    return [_accelerate_stack(env) for env in envs]


def restore(env: Any) -> None:
    """Take the fast methods off every layer."""
    for layer in layers(env):
        if known.path_of(type(layer)) in known.RULES:
            methods.remove(layer)


def _accelerate_stack(env: Any) -> tuple[str, ...]:
    restore(env)
    stack, names = list(layers(env)), list[str]()
    for depth, layer in reversed(list(enumerate(stack))):
        if (fast := _methods_for(layer, stack[depth + 1 :], stack[:depth][::-1])) is not None:
            methods.install(layer, fast)
            names.insert(0, type(layer).__name__)
    return tuple(names)


def _methods_for(layer: Any, beneath: list[Any], above: list[Any]) -> methods.Methods | None:
    try:
        for stock, rule in _rules(known.path_of(type(layer))):
            if stock.matches(layer):
                return rule(layer, beneath, above)
    except Exception:  # A layer that lacks an attribute, or a numpy that lacks a routine. It still runs.
        log.debug("a %s is not accelerated", type(layer).__name__, exc_info=True)
    return None


@functools.cache
def _rules(path: str) -> list[tuple[known.Known, known.Rule]]:
    package = path.partition(".")[0]
    for family, pattern in FAMILIES.items():
        if package in pattern and re.match(pattern, path):  # The first test saves compiling the pattern.
            importlib.import_module(f"{__name__}.{family}")
    return known.RULES.get(path, [])
