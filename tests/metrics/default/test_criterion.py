"""The default criterion, on two arrays alone."""

import ml_dtypes
import numpy as np
import pytest

from optrace.metrics.judge import judge

pytestmark = pytest.mark.filterwarnings("error")

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]
in_each_float = pytest.mark.parametrize("dtype", FLOATS)


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, dtype=np.float32)


def changed(values, where, value):
    values = values.copy()
    values[where] = value
    return values


def in_turn(a, b):
    return sum(np.outer(column, row) for column, row in zip(a.T, b, strict=True))


@in_each_float
def test_a_long_sum_may_run_in_any_order(normal, dtype):
    a, b = normal(16, 8192), normal(8192, 24)
    assert judge(in_turn(a, b).astype(dtype), (a @ b).astype(dtype))
    assert not judge((a[:, :-8] @ b[:-8]).astype(dtype), (a @ b).astype(dtype))


def test_each_row_and_column_is_judged_at_its_own_size(normal):
    a, b = (
        normal(40, 256) * np.float32(np.logspace(-6, 6, 40))[:, None],
        normal(256, 50) * np.float32(np.logspace(-6, 6, 50)),
    )
    actual, expected = in_turn(a, b), a @ b
    assert judge(actual, expected)
    for corner in [(0, 0), (0, -1), (-1, 0)]:
        assert not judge(changed(actual, corner, 0), expected)
        assert not judge(changed(expected, corner, 0), expected)


@in_each_float
def test_one_stale_element_in_a_million(normal, dtype):
    expected = changed(normal(1000, 1000), (777, 5), 0.5).astype(dtype)
    result = judge(changed(expected, (777, 5), 0.625), expected)
    assert result.reason == "1 of 1,000,000 elements wrong; worst at [777, 5]: got 0.625, expected 0.5"
    assert (result.metrics["bad_elements"], result.metrics["max_abs_error"]) == (1, 0.125)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (np.float16, 1e-5),
        (np.float32, 1e-5),
        (ml_dtypes.bfloat16, 1e-30),
        (np.float32, 1e-40),
        (np.float64, 1e-308),
    ],
)
def test_zeros_are_not_tiny_values(normal, dtype, size):
    expected = (normal(8, 64).astype(np.float64) * size).astype(dtype)
    assert not judge(np.zeros_like(expected), expected)


def test_subnormals_beside_normal_values_may_be_flushed():
    assert judge(np.float32([1, 0, 0, 0]), np.float32([1, 1e-39, 1e-41, 1e-40]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_the_largest_values_do_not_overflow_into_a_pass(dtype):
    expected = np.full((4, 4), np.finfo(dtype).max, dtype) * dtype(0.9 + 0.9j if np.iscomplexobj(dtype(0)) else 1)
    assert judge(expected * dtype(1 - np.finfo(dtype).eps), expected)
    assert not judge(changed(expected, (1, 1), 0), expected)
    assert not judge(-expected, expected)


@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, -np.inf, -1e9, -1e4, 1e9])
@pytest.mark.parametrize("share", [0.01, 0.6, 0.95])
@pytest.mark.parametrize("shape", [(64, 80), (6000,)])
def test_masks_and_outliers_hide_nothing(normal, fill, share, shape):
    masked = np.random.default_rng(1).random(shape) < share
    expected = changed(normal(*shape), masked, fill)
    actual = expected + normal(*shape) * np.float32(1e-6)
    assert judge(actual, expected)
    actual.flat[np.argmin(masked)] += 0.01
    assert not judge(actual, expected)


def test_sparse_outputs_are_measured_by_the_values_they_have(normal):
    a, b = normal(200, 256), normal(256, 100)
    actual, expected = np.maximum(in_turn(a, b) - 40, 0), np.maximum(a @ b - 40, 0)
    assert judge(actual, expected)
    assert not judge(changed(actual, (3, 3), 0.01), expected)


@in_each_float
def test_small_probabilities_count(normal, dtype):
    weights = np.exp(2 * normal(16, 256))
    expected = (weights / weights.sum(1, keepdims=True)).astype(dtype)
    assert not judge(changed(expected, expected < np.median(np.float32(expected)), 0), expected)


@pytest.mark.parametrize(("factor", "words"), [(1.01, "1% too large"), (0.98, "2% too small")])
def test_a_bias_shows_though_each_element_is_close(normal, factor, words):
    values = normal(256, 256)
    result = judge((values * factor).astype(ml_dtypes.bfloat16), values.astype(ml_dtypes.bfloat16))
    assert result.reason.startswith(f"values are {words} on average")


@in_each_float
def test_every_element_may_be_one_step_off(normal, dtype):
    for expected in (np.ones((32, 32), dtype), normal(32, 32).astype(dtype)):
        assert judge((expected.view(f"u{expected.itemsize}") + 1).view(dtype), expected)


def test_a_wrong_eps_shows_over_many_rows(normal):
    x = normal(32, 1024)
    right, wrong = (x / np.sqrt((x * x).mean(1, keepdims=True) + np.float32(eps)) for eps in (1e-6, 1e-5))
    assert not judge(wrong, right)


@pytest.mark.parametrize(
    ("dtype", "narrower"),
    [(np.float64, np.float32), (np.float32, np.float16), (np.float16, ml_dtypes.bfloat16)],
)
def test_a_pass_through_a_narrower_type_fails(dtype, narrower):
    expected = np.random.default_rng(0).standard_normal(4096).astype(dtype)
    assert not judge(expected.astype(narrower).astype(dtype), expected)


def test_float8_allows_one_step_and_no_more():
    expected = np.full(16, 1.0, ml_dtypes.float8_e4m3fn)
    assert judge(changed(expected, 0, 1.125), expected)
    assert not judge(changed(expected, 0, 1.25), expected)


def test_complex_values_are_judged_by_their_modulus(normal):
    signal = normal(8, 256)
    expected = np.fft.fft(signal.astype(np.float64))
    assert judge(np.fft.fft(signal).astype(np.complex64), expected)
    assert not judge(expected.conj().astype(np.complex64), expected)
    assert not judge(np.complex64([complex(np.inf, 1)]), np.complex64([complex(np.inf, 2)]))
