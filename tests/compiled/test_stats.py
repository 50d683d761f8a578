import functools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmvec.compiled.cached import cached_kernel
from shmvec.compiled.stats import NotFiniteError, RunningStats


@settings(max_examples=40)
@given(st.sampled_from([(), (3,), (2, 2)]), st.lists(st.integers(0, 30), max_size=5), st.integers(0, 999))
def test_any_split_gives_the_statistics_of_the_whole(shape, cuts, seed):
    data = np.random.default_rng(seed).normal(5, 3, (30, *shape))
    parts, empty = np.split(data, sorted(cuts)), RunningStats.empty(shape)
    in_turn = functools.reduce(RunningStats.updated, parts, empty)
    one_by_one = functools.reduce(RunningStats.updated, data, empty)
    sent = [pickle.loads(pickle.dumps(empty.updated(part))) for part in parts]
    for stats in in_turn, one_by_one, functools.reduce(RunningStats.merged, sent):
        assert stats.count == 30
        np.testing.assert_allclose(stats.mean, data.mean(0), rtol=1e-12, strict=True)
        np.testing.assert_allclose(stats.var, data.var(0), rtol=1e-12, strict=True)
    assert empty.count == 0 and not empty.mean.any()


def test_a_large_mean_does_not_swamp_the_variance():
    data = 1e9 + np.random.default_rng(0).normal(size=(100, 10))
    stats = functools.reduce(RunningStats.updated, data, RunningStats.empty())
    assert stats.var == pytest.approx(data.var(), rel=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint8, np.int64])
def test_normalize(dtype):
    data = np.array([[0, 7], [100, 7], [200, 7], [250, 7]], dtype)
    exact = data.astype(float)
    got = RunningStats.empty((2,)).updated(data).normalize(data, clip=1.2)
    want = np.clip((exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-8), -1.2, 1.2).astype(np.float32)
    np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


def test_without_samples_it_changes_nothing():
    assert RunningStats.empty((2,)).normalize([3.0, -4.0]).tolist() == [3, -4]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e200])
def test_a_value_that_would_ruin_it_is_refused(bad):
    stats = RunningStats.empty((2,)).updated([[1.0, 2.0]])
    with pytest.raises(NotFiniteError, match="would ruin") as raised:
        stats.updated([[9.0, 9.0], [0.0, bad], [9.0, 9.0]])
    assert raised.value.row == 1
    assert stats.mean.tolist() == [1, 2]


def test_other_shapes_are_refused():
    stats = RunningStats.empty((2, 3))
    for use in stats.updated, stats.normalize:
        for shape in (6,), (4, 3, 2):
            with pytest.raises(ValueError, match=r"samples of shape \(2, 3\)"):
                use(np.zeros(shape))
    with pytest.raises(ValueError, match="cannot merge"):
        stats.merged(RunningStats.empty((6,)))


def test_a_kernel_with_nowhere_to_be_cached_still_runs():
    double = eval(compile("lambda x: 2 * x", "<nowhere>", "eval"))
    assert cached_kernel(double)(21) == 42
