"""How much error each dtype is allowed."""

import ml_dtypes
import numpy as np
import pytest

from metrics_support import changed, in_each_float, in_turn, seeded_normal
from optrace.metrics.judge import judge

pytestmark = pytest.mark.filterwarnings("error")


@in_each_float
def test_a_long_sum_may_run_in_any_order(dtype):
    normal = seeded_normal()
    a, b = normal(16, 8192), normal(8192, 24)
    assert judge(in_turn(a, b).astype(dtype), (a @ b).astype(dtype))
    assert not judge((a[:, :-8] @ b[:-8]).astype(dtype), (a @ b).astype(dtype))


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
def test_zeros_are_not_tiny_values(dtype, size):
    normal = seeded_normal()
    expected = (normal(8, 64).astype(np.float64) * size).astype(dtype)
    assert not judge(np.zeros_like(expected), expected)


def test_subnormals_beside_normal_values_may_be_flushed():
    assert judge(np.float32([1, 0, 0, 0]), np.float32([1, 1e-39, 1e-41, 1e-40]))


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
