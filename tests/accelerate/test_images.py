import copy
import pickle

import cv2
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accelerate.frames import LAYOUTS, Canvas, Spy
from tests.accelerate.harness import Twins, assert_same, describe

quick = settings(max_examples=60)
seeds = st.integers(0, 1000)
layouts = st.sampled_from(list(LAYOUTS))


def play(twins, seed, steps=12):
    """Errors are welcome here, if they are the same."""
    twins.reset(seed=seed)
    for step in range(steps):
        twins.reset() if step == 7 else twins.step(0)


@st.composite
def geometries(draw):
    """An image's shape and a smaller or larger one, whose heights have a common factor."""
    bands = draw(st.sampled_from([12, 42, 7, 5, 2, 1]))
    rows = draw(st.integers(1, 70))
    new_rows = draw(st.integers(1, rows + 1))
    width = draw(st.integers(1, 40))
    channels = draw(st.sampled_from([(), (1,), (2,), (3,), (4,)]))
    return (bands * rows, width, *channels), (bands * new_rows, draw(st.integers(1, width + 1)))


@quick
@given(geometries(), layouts, seeds)
def test_resize(geometry, layout, seed):
    shape, size = geometry
    play(Twins(lambda: wrappers.ResizeObservation(Canvas(shape, layout), size), ["ResizeObservation"]), seed)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((210, 160), (84, 84)), ((210, 160, 3), (84, 84)), ((96, 96, 3), (84, 84)), ((480, 480, 3), (64, 64))],
)
def test_resize_computes_only_the_rows_that_changed(shape, size, monkeypatch):
    twins = Twins(lambda: wrappers.ResizeObservation(Canvas(shape), size))
    twins.run(20)
    rng = np.random.default_rng(0)
    noise = list(rng.integers(0, 256, (5, *shape), np.uint8))
    for image in noise + noise[-1:] * 50:  # The noise makes it stop comparing for a while.
        np.testing.assert_array_equal(twins.fast.observation(image), twins.plain.observation(image))
    image[50, 3] ^= 255
    expected, heights, resize = twins.plain.observation(image), [], cv2.resize
    monkeypatch.setattr(cv2, "resize", lambda *a, **k: heights.append(len(a[0])) or resize(*a, **k))
    np.testing.assert_array_equal(twins.fast.observation(image), expected)
    assert 0 < sum(heights) <= 15


def test_resize_is_unmoved_by_writes_to_its_results_and_follows_a_new_shape():
    twins = Twins(lambda: wrappers.ResizeObservation(Canvas((210, 160)), (84, 80)))
    twins.reset(seed=0)
    for step in range(12):
        twins.do(lambda env: env.step(0)[0].fill(7))
        twins.step(0)
        if step == 6:
            twins.do(lambda env: setattr(env, "cv2_shape", (84, 80)))


def test_grayscale_of_every_colour_near_a_whole_number():
    """Elsewhere, rounding cannot change the result."""
    red, green, blue = np.ogrid[:256, :256, :256]
    exact = (2125 * red + 7154 * green).astype(np.int32) + (721 * blue).astype(np.int32)
    image = np.argwhere((exact + 2) % 10_000 <= 4).astype(np.uint8)[None]
    twins = Twins(lambda: wrappers.GrayscaleObservation(Canvas(image.shape)), ["GrayscaleObservation"])
    assert twins.do(lambda env: env.observation(image)).size > 5000


@quick
@given(
    st.sampled_from([(), (3,), (4, 3)]),
    st.sampled_from([np.uint8, np.int16, np.float32, np.float64]),
    layouts,
    st.integers(2, 5),
    st.sampled_from(["reset", "zero"]),
    seeds,
)
def test_stacks_and_skips_of_any_box(shape, dtype, layout, count, padding, seed):
    def canvas():
        env = Canvas(shape or (1,), layout, dtype)
        return (
            env if shape else wrappers.TransformObservation(env, lambda x: x[0], spaces.Box(0, 9, (), dtype))
        )

    def stack():
        return wrappers.FrameStackObservation(canvas(), count - 1, padding_type=padding)

    play(Twins(stack, ["FrameStackObservation"]), seed)
    play(Twins(lambda: wrappers.MaxAndSkipObservation(canvas(), count), ["MaxAndSkipObservation"]), seed)


@quick
@given(st.permutations(["resize", "gray", "skip", "spy"]), st.booleans(), layouts, seeds)
def test_any_order(order, keep_dim, layout, seed):
    def make():
        env = Canvas((30, 16, 3), layout)
        for name in order:
            env = {
                "resize": lambda env: wrappers.ResizeObservation(env, (12, 7)),
                "gray": lambda env: wrappers.GrayscaleObservation(env, keep_dim),
                "skip": lambda env: wrappers.MaxAndSkipObservation(env, 3),
                "spy": Spy,
            }[name](env)
        return wrappers.FrameStackObservation(env, 3)

    twins = Twins(make)
    assert len(twins.accelerated) == 4
    play(twins, seed)


def test_a_stack_of_dicts_runs_as_it_is():
    def make():
        env = Canvas((4, 3))
        env = wrappers.TransformObservation(env, lambda x: {"x": x}, spaces.Dict(x=env.observation_space))
        return wrappers.FrameStackObservation(env, 2)

    twins = Twins(make)
    assert "FrameStackObservation" not in twins.accelerated
    twins.run(10)


def stack():
    env = wrappers.ResizeObservation(wrappers.MaxAndSkipObservation(Canvas((30, 16, 3))), (12, 7))
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda env: setattr(env.env, "func", lambda image: image[..., 0]),
        lambda env: setattr(env.env.env, "func", lambda image: image[:12, :7]),
        lambda env: env.set_wrapper_attr("_skip", 1),
        lambda env: env.set_wrapper_attr("_skip", np.uint8(4)),
        lambda env: env.set_wrapper_attr("_skip", 0),
        lambda env: env.set_wrapper_attr("_skip", 2.0),
        lambda env: env.set_wrapper_attr("_obs_buffer", np.full((3, 30, 16, 3), 200, np.uint8)),
        lambda env: env.obs_queue.clear(),
        lambda env: setattr(env, "stacked_obs", np.zeros((3, 12, 7), np.float32)),
    ],
)
def test_changed_state_takes_effect(change):
    twins = Twins(stack)
    twins.run(3)
    twins.do(change)
    play(twins, 1)


def test_copies_go_their_own_way():
    twins = Twins(stack)
    twins.run(5)
    twins.do(lambda env: [copy.deepcopy(env).step(0) for _ in range(2)])
    twins.run(5)
    twins = Twins(lambda: wrappers.FrameStackObservation(wrappers.MaxAndSkipObservation(Canvas((4, 3))), 2))
    twins.run(5)
    assert_same(describe(pickle.loads(pickle.dumps(twins.fast)).step(0)), describe(twins.plain.step(0)))
