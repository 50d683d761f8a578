"""What the full comparison runs: the workloads, the stacks and three sweeps, sized for the machine."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from benchmarks.workloads import STACKS, WORKLOADS, Synthetic, Workload

STEP_COSTS_US = (1, 10, 100, 1000, 10_000)
OBSERVATION_BYTES = (16, 1 << 10, 1 << 15, 1 << 20)
ENV_COUNTS = (4, 16, 64, 256, 1024)
# For each stack, what the C++ envs do differently.
_BARE = "the env alone, without the wrappers"
DIFFERS = {
    "pendulum-stack": _BARE,
    "cheetah-stack": _BARE,
    "hopper-stack": _BARE,
    "breakout-stack": "its own preprocessing, and no episode statistics",
    "pong84": "its own preprocessing",
}


@dataclass(frozen=True)
class Case:
    """`x` is its place in a sweep. `native` maps a library to the name and options of its own C++ env."""

    workload: Workload
    group: str = "workloads"
    x: float | None = None
    native: dict[str, tuple[str, dict]] = field(default_factory=dict)

    @property
    def stack(self) -> bool:
        """Whether it is one of the workloads that have the wrappers which people train with."""
        return self.workload.name in DIFFERS

    @property
    def selectors(self) -> list[str]:
        """The names that choose it on the command line, widest first."""
        return [self.group, *["stacks"] * self.stack, self.workload.name]

    @property
    def sleeps(self) -> bool:
        """An env that sleeps leaves its core idle, and only then can more workers than cores win."""
        return self.workload.name == "straggler"


# Each is set to do what the Python env does, as far as it can. By default the Atari envs take up to 30 no-ops
# and FIRE at a reset, and give four grey 84 x 84 frames. Only ale-py's clips rewards.
_NO_FIRE = {"use_fire_reset": False}
_RAW = _NO_FIRE | {"repeat_action_probability": 0.25, "img_height": 210, "img_width": 160, "stack_num": 1}
_ALE = {"reward_clipping": False}
_NATIVE = {
    "cartpole": {"envpool": ("CartPole-v1", {})},
    "cheetah": {"envpool": ("HalfCheetah-v5", {})},
    "pong": {
        "envpool": ("Pong-v5", _RAW | {"gray_scale": False, "noop_max": 1}),
        "ale_py": ("pong", _RAW | _ALE | {"grayscale": False, "maxpool": False, "noop_max": 0}),
    },
    "pendulum-stack": {"envpool": ("Pendulum-v1", {})},
    "cheetah-stack": {"envpool": ("HalfCheetah-v5", {})},
    "hopper-stack": {"envpool": ("Hopper-v5", {})},
    "breakout-stack": {
        "envpool": ("Breakout-v5", {"episodic_life": True, "reward_clip": True}),
        "ale_py": ("breakout", {"episodic_life": True}),
    },
    "pong84": {"envpool": ("Pong-v5", _NO_FIRE), "ale_py": ("pong", _NO_FIRE | _ALE)},
}


def all_cases(cores: int) -> dict[str, Case]:
    """By name. Outside the sweep over env count, each core gets at least four envs."""
    cases = [Case(workload, native=_NATIVE.get(name, {})) for name, workload in (WORKLOADS | STACKS).items()]
    cases += [
        Case(Workload(f"cost-{us}us", partial(Synthetic, work=us / 1e6), 16), "cost", us / 1e6)
        for us in STEP_COSTS_US
    ]
    cases += [
        Case(Workload(f"size-{size}", partial(Synthetic, (size,), np.uint8), 16), "size", size)
        for size in OBSERVATION_BYTES
    ]
    cases = [
        replace(case, workload=replace(case.workload, num_envs=max(case.workload.num_envs, 4 * cores)))
        for case in cases
    ]
    cases += [
        Case(Workload(f"count-{n}", WORKLOADS["cartpole"].make, n), "count", n, _NATIVE["cartpole"])
        for n in ENV_COUNTS
    ]
    return {case.workload.name: case for case in cases}
