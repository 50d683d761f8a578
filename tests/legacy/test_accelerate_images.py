"""The image wrappers of Gymnasium 0.29.1, and the Atari env that goes with it. Tetris comes with ale-py."""

import pytest
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from shimmy.atari_env import AtariEnv

from shmvec.envs.accelerate import accelerate
from tests.accelerate.frames import LAYOUTS, Canvas, Spy, emulator, memory, play, screens_per_step
from tests.accelerate.harness import Twins

quick = settings(max_examples=12)

RELAYS = [
    wrappers.PassiveEnvChecker,
    wrappers.OrderEnforcing,
    lambda env: wrappers.TimeLimit(env, 43),
    wrappers.RecordEpisodeStatistics,
]


def tetris(layers):
    env = emulator(AtariEnv, "tetris")
    for layer in layers:
        env = layer(env)
    return env


@settings(quick, max_examples=60)
@given(
    st.sampled_from([12, (12, 7), (18, 16), (13, 5), (45, 8), (12, 20)]),
    st.permutations(["resize", "gray", "spy"]),
    st.booleans(),
    st.sampled_from(list(LAYOUTS)),
    st.integers(0, 1000),
)
def test_images(size, order, keep_dim, layout, seed):
    def make():
        env = Canvas((30, 16, 3), layout)
        for name in order:
            env = {
                "resize": lambda env: wrappers.ResizeObservation(env, size),
                "gray": lambda env: wrappers.GrayScaleObservation(env, keep_dim),
                "spy": Spy,
            }[name](env)
        return wrappers.FrameStack(env, 3)

    twins = Twins(make, ["ResizeObservation"])
    twins.reset(seed=seed)
    for step in range(12):
        twins.reset() if step == 7 else twins.step(0)


@quick
@given(
    st.lists(st.sampled_from([*RELAYS, Spy]), unique=True),
    st.fixed_dictionaries(
        {
            "noop_max": st.sampled_from([0, 5]),
            "frame_skip": st.integers(1, 5),
            "screen_size": st.sampled_from([84, 42, 200]),
            "terminal_on_life_loss": st.booleans(),
            "grayscale_obs": st.booleans(),
            "grayscale_newaxis": st.booleans(),
            "scale_obs": st.booleans(),
        }
    ),
)
def test_atari_preprocessing(layers, options):
    def make():
        return wrappers.FrameStack(wrappers.AtariPreprocessing(tetris(layers), **options), 2)

    play(Twins(make, ["AtariPreprocessing"], memory), 15)


@pytest.mark.parametrize(("layers", "screens"), [(RELAYS, 0), ([*RELAYS, Spy], 4)])
def test_screens_are_left_out_only_where_no_layer_could_see_them(layers, screens):
    env = wrappers.AtariPreprocessing(tetris(layers))
    accelerate([env])
    assert screens_per_step(env) == screens
