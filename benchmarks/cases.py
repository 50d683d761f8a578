"""What the full comparison runs: the workloads and three sweeps, sized for the machine."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.workloads import WORKLOADS, Synthetic, Workload, make_pong

STEP_COSTS_US = (1, 10, 100, 1000, 10_000)
OBSERVATION_BYTES = (16, 1 << 10, 1 << 15, 1 << 20)
ENV_COUNTS = (4, 16, 64, 256, 1024)


@dataclass(frozen=True)
class Case:
    """`x` is its place in a sweep. `native` maps a library to the name and options of its own C++ env."""

    workload: Workload
    group: str = "workloads"
    x: float | None = None
    native: dict[str, tuple[str, dict]] = field(default_factory=dict)

    @property
    def sleeps(self) -> bool:
        """An env that sleeps leaves its core idle, and only then can more workers than cores win."""
        return self.workload.name == "straggler"


def make_pong84() -> gym.Env:
    """Pong with the preprocessing that the C++ envs are built for."""
    env = make_pong(frameskip=1)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env, noop_max=30), 4)


# Each is set to do what the Python env does: sticky actions, four frames a step, no clipping, no FIRE.
_ATARI = {"repeat_action_probability": 0.25, "use_fire_reset": False}
_RAW = _ATARI | {"img_height": 210, "img_width": 160, "stack_num": 1}
_ALE = {"reward_clipping": False}
_NATIVE = {
    "cartpole": {"envpool": ("CartPole-v1", {})},
    "cheetah": {"envpool": ("HalfCheetah-v5", {})},
    "pong": {
        "envpool": ("Pong-v5", _RAW | {"gray_scale": False, "noop_max": 1}),
        "ale_py": ("pong", _RAW | _ALE | {"grayscale": False, "maxpool": False, "noop_max": 0}),
    },
    "pong84": {"envpool": ("Pong-v5", _ATARI), "ale_py": ("pong", _ATARI | _ALE)},
}


def all_cases(cores: int) -> dict[str, Case]:
    """By name. Outside the sweep over env count, each core gets at least four envs."""
    cases = [
        Case(workload, native=_NATIVE.get(workload.name, {}))
        for workload in (*WORKLOADS.values(), Workload("pong84", make_pong84, 16))
    ]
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
