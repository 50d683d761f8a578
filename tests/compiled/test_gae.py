import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shmvec import gae
from tests.support import run_script


def direct_sum(rewards, values, next_values, terminated, truncated, final_values, gamma, lam):
    """The definition: discounted TD errors, up to the end of the episode or of the rollout."""
    following = np.concatenate([values[1:], next_values[None]])
    following = np.where(terminated, 0, np.where(truncated, final_values, following))
    errors = rewards + gamma * following - values
    advantages = np.zeros(rewards.shape)
    for t, env in np.ndindex(rewards.shape):
        for later in range(t, len(rewards)):
            advantages[t, env] += (gamma * lam) ** (later - t) * errors[later, env]
            if terminated[later, env] or truncated[later, env]:
                break
    return advantages


def random_steps(steps=6, envs=3, seed=0, ending=0.3):
    """Every value that must not be read is NaN."""
    rng = np.random.default_rng(seed)
    rewards, values, final_values = rng.normal(size=(3, steps, envs))
    terminated, truncated = rng.random((2, steps, envs)) < ending
    final_values[terminated | ~truncated] = np.nan
    next_values = np.where(terminated[-1] | truncated[-1], np.nan, rng.normal(size=envs))
    return [rewards, values, next_values, terminated, truncated, final_values]


@settings(max_examples=60)
@given(
    st.integers(1, 12),
    st.integers(1, 4),
    st.integers(0, 999),
    st.floats(0, 1),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_equals_a_direct_sum(steps, envs, seed, ending, gamma, lam):
    arrays = random_steps(steps, envs, seed, ending)
    advantages, returns = gae(*arrays, gamma=gamma, lam=lam)
    want = direct_sum(*arrays, gamma, lam)
    np.testing.assert_allclose(advantages, want, atol=1e-12, equal_nan=False)
    np.testing.assert_allclose(returns, want + arrays[1], atol=1e-12, equal_nan=False)


def test_termination_outranks_truncation():
    ones = np.ones((1, 4))
    flags = [[False, True, False, True]], [[False, False, True, True]]
    _, returns = gae(ones, 0 * ones, [10] * 4, *flags, 100 * ones, gamma=0.5, lam=1)
    assert returns.tolist() == [[6, 1, 51, 1]]


def test_takes_strided_tensors_that_need_gradients_and_changes_none():
    arrays = random_steps()
    tensors = [torch.from_numpy(np.asfortranarray(array)).float().requires_grad_() for array in arrays]
    before = [tensor.clone() for tensor in tensors]
    advantages, returns = gae(*tensors, gamma=0.9, lam=0.8)
    assert advantages.dtype == returns.dtype == np.float32
    np.testing.assert_allclose(advantages, direct_sum(*arrays, 0.9, 0.8), atol=1e-5)
    torch.testing.assert_close(tensors, before, equal_nan=True)


@pytest.mark.parametrize(
    ("position", "name"),
    list(enumerate(["rewards", "values", "next_values", "terminated", "truncated", "final_values"])),
)
def test_a_wrong_shape_is_named_and_never_broadcast(position, name):
    arrays = random_steps()
    arrays[position] = arrays[position][..., None]
    with pytest.raises(ValueError, match=f"^{name} .*shape"):
        gae(*arrays, gamma=0.9, lam=0.9)


@pytest.mark.parametrize("shared_flags", [False, True])
@pytest.mark.parametrize("tail", [(1,), (3,), (2, 4)])
def test_each_entry_of_further_axes_is_estimated_by_itself(tail, shared_flags):
    rng = np.random.default_rng(0)
    rewards, values, final_values = rng.normal(size=(3, 6, 3, *tail))
    flags = rng.random((2, 6, 3) if shared_flags else (2, 6, 3, *tail)) < 0.3
    next_values = rng.normal(size=(3, *tail))
    advantages, returns = gae(rewards, values, next_values, *flags, final_values, gamma=0.9, lam=0.8)
    np.testing.assert_allclose(returns, advantages + values)
    for index in np.ndindex(tail):
        at = (..., *index)
        ends = flags if shared_flags else flags[at]
        want = direct_sum(rewards[at], values[at], next_values[at], *ends, final_values[at], 0.9, 0.8)
        np.testing.assert_allclose(advantages[at], want)


@pytest.mark.parametrize("gamma", [-0.1, 1.5, float("nan"), "0.9", None])
def test_a_bad_discount_is_refused(gamma):
    with pytest.raises(ValueError, match="gamma must be a number from 0 to 1"):
        gae(*random_steps(), gamma=gamma, lam=0.9)


def test_numba_loads_on_first_use_and_a_second_process_does_not_compile(tmp_path):
    source = """
        import shmvec
        assert "numba" not in sys.modules
        shmvec.gae([[1.0]], [[1.0]], [1.0], [[False]], [[False]], [[0.0]], gamma=1, lam=1)
        print(len(sys.modules["shmvec.compiled.gae"]._sweep.stats.cache_hits))
    """
    gae([[1.0]], [[1.0]], [1.0], [[False]], [[False]], [[0.0]], gamma=1, lam=1)
    assert run_script(source, tmp_path).strip() == "1"
