"""What a float64 run of the reference may and may not excuse."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optrace.metrics.judge import judge

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_cancellation_widens_the_tolerance_but_not_for_a_fault(rng):
    x = (rng.standard_normal((200, 512)) + 100).astype(np.float32)

    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2

    actual, expected, precise = variance(np.roll(x, 77, 1)), variance(x), variance(x.astype(np.float64))
    assert not judge(actual, expected)
    assert judge(actual, expected, precise=precise)
    assert judge(x.var(1), expected, precise=precise)
    actual[5] *= 1.1
    assert not judge(actual, expected, precise=precise)


@pytest.mark.parametrize("noise", [1e-4, 1e-2, 0.1])
@pytest.mark.parametrize("progress", [0.1, 0.5, 1, 1.9])
def test_closer_to_the_truth_than_the_reference_passes(rng, noise, progress):
    precise = rng.standard_normal((32, 32))
    expected = np.float32(precise + noise * rng.standard_normal((32, 32)))
    assert judge(np.float32(expected + progress * (precise - expected)), expected, precise=precise)


def test_a_useless_reference_excuses_only_the_precise_answer(rng):
    precise = rng.standard_normal((32, 32))
    expected = np.float32(precise + 10 * rng.standard_normal((32, 32)))
    assert judge(np.float32(precise + 0.01 * (expected - precise)), expected, precise=precise)
    assert not judge(np.float32(precise + 0.5 * (expected - precise)), expected, precise=precise)


def test_the_reference_may_be_the_biased_one(rng):
    precise = rng.standard_normal((32, 32))
    actual, expected = precise.astype(ml_dtypes.bfloat16), (precise * 0.98).astype(ml_dtypes.bfloat16)
    assert not judge(actual, expected)
    assert judge(actual, expected, precise=precise)


def test_a_true_result_of_zero_leaves_only_noise(rng):
    actual, expected = np.float32(1e-6 * rng.standard_normal((2, 100)))
    assert judge(actual, expected, precise=np.full(100, 1e-15))
    assert not judge(actual + 0.01, expected, precise=np.full(100, 1e-15))


def test_the_reference_may_overflow_where_the_kernel_does_not():
    expected, precise = np.float16([np.inf, np.nan, 1]), np.array([300.0, 2, 1])
    assert judge(np.float16([300, 2, 1]), expected, precise=precise)
    assert not judge(np.float16([200, 2, 1]), expected, precise=precise)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "unrelated",
    [
        lambda x: x[::-1],
        lambda x: -x,
        lambda x: 1e6 * x[::-1],
        lambda x: x * np.nan,
        lambda x: x * np.inf,
        lambda x: x[:3],
    ],
)
def test_an_unrelated_precise_result_excuses_nothing(rng, dtype, unrelated):
    values = rng.standard_normal((32, 32))
    stale = values.copy()
    stale[4, 4] += 0.5
    for actual in (stale, 0 * values, 1.02 * values, values.T):
        assert not judge(actual.astype(dtype), values.astype(dtype), precise=unrelated(values))


def test_a_difference_that_the_kernel_does_not_share_is_not_rounding(rng):
    expected = rng.standard_normal((32, 32), dtype=np.float32)
    actual = expected.copy()
    actual[4, 4] -= 0.01 * np.sign(expected[4, 4])
    assert not judge(actual, expected, precise=1.05 * expected.astype(np.float64))


def test_named_metrics_ignore_it():
    assert not judge(np.float32([1]), np.float32([1.1]), {"diff1": 1e-3}, precise=np.array([1.0]))


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([1, 2, 3, 9, 17]), max_size=4),
    st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16, np.complex64]),
    st.sampled_from([0, 1e-30, 1e-3, 1, 1e3]),
    st.sampled_from([0, 1e-7, 1e-3]),
    st.integers(0, 2**32),
)
def test_a_wild_element_fails_in_any_shape_however_exact_the_reference(shape, dtype, size, noise, seed):
    rng = np.random.default_rng(seed)
    expected = np.asarray(size * rng.standard_normal(shape)).astype(dtype)
    precise = np.asarray(expected.astype(np.result_type(dtype, float)) * (1 + noise * rng.standard_normal(shape)))
    actual = expected.copy()
    actual.flat[rng.integers(actual.size)] = 30 * max(size, 1)
    assert not judge(actual, expected, precise=precise)
