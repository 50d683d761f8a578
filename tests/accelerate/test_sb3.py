import pytest
from ale_py.env import AtariEnv
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.monitor import Monitor

from shmvec.envs.accelerate import accelerate
from tests.accelerate.frames import LAYOUTS, Canvas, Spy, emulator, memory, play, screens_per_step
from tests.accelerate.harness import Twins

quick = settings(max_examples=10)

RELAYS = {
    "monitor": Monitor,
    "noop": lambda env: sb3.NoopResetEnv(env, 4),
    "sticky": lambda env: sb3.StickyActionEnv(env, 0.3),
    "life": sb3.EpisodicLifeEnv,
    "fire": sb3.FireResetEnv,
    "clip": sb3.ClipRewardEnv,
}


def wrap(env, layers):
    for layer in layers:
        env = layer(env)
    return env


@quick
@given(
    st.permutations([*RELAYS.values(), sb3.WarpFrame, "skip"]),
    st.integers(1, 5),
    st.integers(40, 47),
    st.booleans(),
    st.integers(0, 100),
)
def test_atari_wrappers_in_any_order(order, skip, limit, spy, seed):
    def make():
        env = wrappers.TimeLimit(emulator(AtariEnv, "breakout", seed), limit)
        layers = [(lambda env: sb3.MaxAndSkipEnv(env, skip)) if each == "skip" else each for each in order]
        return wrap(env, [Spy] * spy + layers)

    play(Twins(make, ["MaxAndSkipEnv", "WarpFrame"], memory), 12, seed)


@pytest.mark.parametrize("style", ["sb3", "cleanrl"])
def test_a_whole_game(style):
    def make():
        env = emulator(AtariEnv, "breakout")
        if style == "sb3":
            return sb3.AtariWrapper(Monitor(env))
        layers = sb3.NoopResetEnv, sb3.MaxAndSkipEnv, sb3.EpisodicLifeEnv, sb3.FireResetEnv, sb3.ClipRewardEnv
        env = wrappers.ResizeObservation(wrap(wrappers.RecordEpisodeStatistics(env), layers), (84, 84))
        return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)

    assert play(Twins(make, ["MaxAndSkipEnv"], memory), 200) >= 5  # Five lives.


@pytest.mark.parametrize("limit", [1, 3, 100])
def test_noops_through_the_end_of_an_episode(limit):
    def make():
        return sb3.NoopResetEnv(wrappers.TimeLimit(emulator(AtariEnv, "breakout"), limit), 6)

    twins = Twins(make, ["NoopResetEnv"], memory)
    for _ in range(4):
        assert twins.reset(options={})[0].shape == (210, 160, 3)
    for name, value in [("noop_max", 0), ("override_num_noops", 0), ("override_num_noops", 2)]:
        twins.do(setattr, name, value)
        twins.reset()


def test_no_stock_layer_keeps_the_skip_from_leaving_screens_out():
    env = sb3.MaxAndSkipEnv(wrap(emulator(AtariEnv, "breakout"), RELAYS.values()), 6)
    accelerate([env])
    assert screens_per_step(env) == 2


@settings(quick, max_examples=50)
@given(
    st.sampled_from(list(LAYOUTS)), st.integers(0, 4), st.integers(1, 20), st.sampled_from([6, 12, 13, 45])
)
def test_other_images(layout, skip, width, height):
    def make():
        return sb3.MaxAndSkipEnv(sb3.WarpFrame(Canvas((30, 16, 3), layout), width, height), skip)

    twins = Twins(make, ["MaxAndSkipEnv", "WarpFrame"])
    twins.reset(seed=width)
    for _ in range(8):
        twins.step(0)
