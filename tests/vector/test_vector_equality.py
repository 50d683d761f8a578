"""ShmVectorEnv against SyncVectorEnv, bit for bit."""

import contextlib
import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import shmvec
from shmvec.workers.options import Options
from shmvec.workers.supervisor import Supervisor
from tests.support import assert_same

REAL_ENVS = [
    "CartPole-v1",
    "Pendulum-v1",
    "Taxi-v4",
    "Blackjack-v1",
    "Hopper-v5",
    "ale_py:ALE/Pong-v5",
    "minigrid:MiniGrid-Dynamic-Obstacles-5x5-v0",
]


class Lasting(Supervisor):
    """Outlives the vector envs that use it, so that one start serves all three modes."""

    def close(self, timeout=None):
        pass

    def end(self):
        super().close()


def step_both(ours, theirs, actions):
    """Under DISABLED, also reset what has finished. Returns how many did."""
    assert_same(step_and_reset(ours, copy.deepcopy(actions)), want := step_and_reset(theirs, actions))
    return want[-1]


def step_and_reset(envs, actions):
    result = envs.step(actions)
    done = result[2] | result[3]
    by_hand = envs.autoreset_mode == AutoresetMode.DISABLED and done.any()
    return result, envs.reset(options={"reset_mask": done}) if by_hand else None, done.sum()


def play(envs):
    """Two episodes or more of each env. Only the first mode seeds, since Atari then loads its game again."""
    log = [envs.reset(seed=7 if envs.autoreset_mode is next(iter(AutoresetMode)) else None)]
    envs.action_space.seed(1)
    log += [step_and_reset(envs, envs.action_space.sample()) for _ in range(32)]
    assert sum(ended for *_, ended in log[1:]) >= 8
    return log


@pytest.fixture(scope="module", params=REAL_ENVS)
def serial(request):
    """An env's factories, and what SyncVectorEnv returns in one mode after another."""
    fns, logs = [partial(gym.make, request.param, max_episode_steps=14)] * 4, {}
    with contextlib.closing(SyncVectorEnv(fns)) as theirs:
        for mode in AutoresetMode:
            theirs.autoreset_mode = mode
            logs[mode] = play(theirs)
    return fns, logs


@pytest.mark.parametrize(("workers", "start_method"), [(0, None), (1, None), (2, "fork"), (3, "fork")])
def test_real_envs(serial, workers, start_method):
    fns, logs = serial
    supervisor = Lasting(fns, Options(num_workers=workers, start_method=start_method))
    try:
        for mode, want in logs.items():
            with shmvec.ShmVectorEnv(supervisor, autoreset_mode=mode) as ours:
                assert_same(play(ours), want)
    finally:
        supervisor.end()


def test_preprocessed_and_stacked_atari():
    def make():
        env = gym.make("ale_py:ALE/Pong-v5", frameskip=1, max_episode_steps=80)
        return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env, noop_max=5), 4)

    theirs = SyncVectorEnv([make] * 2, autoreset_mode="SameStep")
    with shmvec.ShmVectorEnv([make] * 2, context="fork", autoreset_mode="SameStep") as ours:
        assert_same(ours.reset(seed=0), theirs.reset(seed=0))
        assert sum(step_both(ours, theirs, ours.action_space.sample()) for _ in range(25)) >= 2


DTYPES = [np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64, np.uint64]
SHAPES = [(), (1,), (3,), (2, 3), (48, 64, 3)]

leaves = st.one_of(
    st.builds(spaces.Box, st.just(0), st.just(100), st.sampled_from(SHAPES), st.sampled_from(DTYPES)),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2], [3, 4], [[2, 3], [4, 5]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 4, [2, 2]])),
    st.builds(spaces.Text, st.integers(1, 6)),
    st.builds(lambda: spaces.Sequence(spaces.Discrete(4))),
    st.builds(lambda: spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (2,))])),
    st.builds(lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
)
nested_spaces = st.recursive(
    leaves,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zyxw"), parts, min_size=1, max_size=3).map(spaces.Dict)
    ),
    max_leaves=5,
)

INFO_VALUES = {
    "int": lambda rng: int(rng.integers(1 << 40)),
    "float": lambda rng: rng.random(),
    "bool": lambda rng: bool(rng.integers(2)),
    "np.bool": lambda rng: np.bool_(rng.integers(2)),
    "float32": lambda rng: np.float32(rng.random()),
    "array": lambda rng: rng.integers(9, size=(2, 2), dtype=np.int8),
    "text": lambda rng: "x" * rng.integers(4),
    "ragged": lambda rng: list(range(rng.integers(4))),
    "tuple": lambda rng: (1, rng.random()),
    "none": lambda rng: None,
    "empty": lambda rng: {},
    "nested": lambda rng: {"a": rng.random(), "deeper": {int(rng.integers(2)): 1}},
}


class Arbitrary(gym.Env):
    """Emits samples of its space and random infos, and remembers what it was given."""

    def __init__(self, observation_space, action_space, keys, chance):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.keys, self.chance = keys, chance
        self.given, self.knob = [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.given.append((seed, options))
        return self._emit()

    def step(self, action):
        self.given.append(action)
        obs, info = self._emit()
        return obs, self.np_random.normal() + self.knob, *(self.np_random.random(2) < 0.2), info

    def _emit(self):
        rng = self.np_random
        self.observation_space.seed(int(rng.integers(1 << 30)))
        info = {key: INFO_VALUES[key](rng) for key in self.keys if rng.random() < self.chance}
        return self.observation_space.sample(), info


@settings(max_examples=50)
@given(
    observation_space=nested_spaces,
    action_space=nested_spaces,
    keys=st.lists(st.sampled_from(list(INFO_VALUES)), unique=True, max_size=4),
    chance=st.sampled_from([0.5, 1]),
    count=st.integers(1, 5),
    workers=st.sampled_from([0, 0, 0, 1, 2, 3]),
    mode=st.sampled_from(AutoresetMode),
    calls=st.lists(
        st.sampled_from(["steps", "steps", "reset", "seed", "mask", "set"]), min_size=3, max_size=8
    ),
)
def test_any_spaces_infos_and_calls(
    observation_space, action_space, keys, chance, count, workers, mode, calls
):
    fns = [partial(Arbitrary, observation_space, action_space, keys, chance)] * count
    theirs = SyncVectorEnv(fns, autoreset_mode=mode)
    theirs.action_space.seed(0)
    rng = np.random.default_rng(len(calls))
    with shmvec.ShmVectorEnv(fns, context="fork", autoreset_mode=mode, num_workers=workers) as ours:
        assert_same(ours.reset(seed=0), theirs.reset(seed=0))
        for call in calls:
            if call == "steps":
                for _ in range(4):
                    step_both(ours, theirs, theirs.action_space.sample())
            elif call == "set":
                values = rng.random(count).tolist()
                ours.set_attr("knob", values)
                theirs.set_attr("knob", values)
            else:
                seeds = [int(seed) or None for seed in rng.integers(3, size=count)]
                mask = (rng.random(count) < 0.5) | (np.arange(count) == rng.integers(count))
                arguments = {
                    "reset": {"options": {"level": 3}},
                    "seed": {"seed": seeds},
                    "mask": {"seed": 5, "options": {"reset_mask": mask}},
                }[call]
                assert_same(ours.reset(**arguments), theirs.reset(**copy.deepcopy(arguments)))
        assert_same(ours.get_attr("given"), theirs.get_attr("given"))
