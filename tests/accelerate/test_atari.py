import copy

import gymnasium as gym
import numpy as np
import pytest
from ale_py.env import AtariEnv
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

from shmvec.envs.accelerate import accelerate
from tests.accelerate.frames import Spy, emulator, memory, play, screens_per_step
from tests.accelerate.harness import Twins

quick = settings(max_examples=12)

BETWEEN = {
    "checker": wrappers.PassiveEnvChecker,
    "order": wrappers.OrderEnforcing,
    "statistics": wrappers.RecordEpisodeStatistics,
    "limit": lambda env: wrappers.TimeLimit(env, 43),
    "spy": Spy,
}
between = st.lists(st.sampled_from(list(BETWEEN)), unique=True)
options = st.fixed_dictionaries(
    {
        "noop_max": st.sampled_from([0, 5]),
        "frame_skip": st.integers(1, 5),
        "screen_size": st.sampled_from([84, (64, 42), (200, 84)]),
        "terminal_on_life_loss": st.booleans(),
        "grayscale_obs": st.booleans(),
        "grayscale_newaxis": st.booleans(),
        "scale_obs": st.booleans(),
    }
)


def breakout(names=("checker", "order"), **attributes):
    env = emulator(AtariEnv, "breakout", **attributes)
    for name in names:
        env = BETWEEN[name](env)
    return env


@quick
@given(between, options, st.integers(0, 100))
def test_preprocessing(names, options, seed):
    def make():
        return wrappers.AtariPreprocessing(breakout(names, seed=seed), **options)

    play(Twins(make, ["AtariPreprocessing"], memory), 15, seed)


@settings(quick, max_examples=8)
@given(between, st.integers(2, 6), st.sampled_from([1, 2, (1, 4)]))
def test_max_and_skip(names, skip, frameskip):
    def make():
        return wrappers.MaxAndSkipObservation(breakout(names, _frameskip=frameskip), skip)

    play(Twins(make, ["MaxAndSkipObservation"], memory), 12)


@pytest.mark.parametrize(
    ("obs_type", "buffer"),
    [
        ("grayscale", np.zeros((2, 210, 160), np.uint8)),
        ("grayscale", np.zeros((2, 210, 160, 3), np.uint8)),
        ("ram", np.zeros((2, 128), np.uint8)),
        ("rgb", np.zeros((2, 210, 160, 3), np.float32)),
        ("rgb", np.zeros((2, 210, 160, 3), np.uint8, order="F")),
        ("rgb", np.zeros((2, 160, 210, 3), np.uint8)),
    ],
)
def test_max_and_skip_into_other_buffers(obs_type, buffer):
    twins = Twins(lambda: wrappers.MaxAndSkipObservation(breakout([], _obs_type=obs_type)), opaque=memory)
    twins.do(lambda env, buffer: setattr(env, "_obs_buffer", buffer), buffer)
    twins.reset()
    for action in (1, 2):
        twins.step(action)


def test_a_registered_game_with_sticky_actions_through_lost_lives():
    def make():
        env = gym.make("ALE/Breakout-v5", frameskip=1, max_num_frames_per_episode=202)
        return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, terminal_on_life_loss=True), 4)

    Twins(make, ["FrameStackObservation", "AtariPreprocessing"], memory).run(70)


@pytest.mark.parametrize(
    ("skip", "needed"), [(wrappers.AtariPreprocessing, 0), (wrappers.MaxAndSkipObservation, 2)]
)
def test_screens_are_left_out_only_where_no_layer_could_see_them(skip, needed):
    class Subclass(wrappers.OrderEnforcing):
        pass

    def patch(layer, name):
        stock = getattr(layer, name)
        setattr(layer, name, lambda *args: stock(*args))

    def screens(env, before=lambda env: None, after=lambda env: None):
        env = skip(env)
        before(env)
        accelerate([env])
        after(env)
        return screens_per_step(env)

    assert screens(breakout(["checker", "order", "limit", "statistics"])) == needed
    assert screens(breakout(["spy", "order"])) == 4
    assert screens(Subclass(breakout())) == 4
    assert screens(wrappers.TransformObservation(breakout(), lambda x: x, None)) == 4
    for change in (
        lambda env: patch(env.env, "step"),
        lambda env: patch(env.unwrapped, "step"),
        lambda env: patch(env.unwrapped, "_get_obs"),
        lambda env: patch(env.unwrapped, "_get_info"),
        lambda env: setattr(env.env, "env", Spy(env.env.env)),
    ):
        assert screens(breakout(), before=change) == screens(breakout(), after=change) == 4


def test_errors_and_changed_state():
    twins = Twins(lambda: wrappers.AtariPreprocessing(breakout(), noop_max=0), opaque=memory)
    play(twins, 3)
    for action in (99, 1.5, None):
        assert isinstance(twins.step(action), Exception)
        assert twins.do(lambda env: env.env.step(0))[0].shape == (210, 160, 3)
    for name, value in [
        ("frame_skip", 2),
        ("screen_size", (40, 42)),
        ("scale_obs", True),
        ("_obs_type", "ram"),
    ]:
        twins.do(lambda env, name, value: env.set_wrapper_attr(name, value), name, value)
        play(twins, 3)
    twins.do(lambda env: env.set_wrapper_attr("_obs_type", "smell"))
    assert "smell" in str(twins.step(0))


def test_a_copy_steps_its_own_emulator():
    env = wrappers.AtariPreprocessing(breakout())
    accelerate([env])
    env.reset()
    before, twin = memory(env.ale), copy.deepcopy(env)
    twin.reset()
    assert twin.step(1)[0].shape == (84, 84)
    assert memory(env.ale) == before
