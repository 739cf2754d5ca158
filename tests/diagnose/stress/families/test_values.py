"""The family `values` tries other floats, masks, indices and plain arguments."""

import numpy as np
import pytest

from stress_support import calls_made, normal, stress


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def test_large_values_overflow_a_softmax_that_subtracts_nothing():
    verdict = stress(softmax, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), normal(4, 16), only="values")
    assert "needs values of about 100 in x" in verdict.reason


def test_offset_values_cancel_in_a_variance_from_one_pass():
    def variance(x):
        return x.var(-1)

    verdict = stress(variance, lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, normal(4, 32), only="values")
    assert "needs values near 1,000 in x" in verdict.reason


def test_small_values_show_an_epsilon_in_the_wrong_place():
    def normalise(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def kernel(x):
        return x / (np.sqrt((x * x).mean(-1, keepdims=True)) + 1e-6)

    assert "needs values of about 0.001 in x" in stress(normalise, kernel, normal(4, 32), only="values").reason


def test_zeros_are_replaced_by_fresh_values():
    def linear(x, bias):
        return x + bias

    verdict = stress(linear, lambda x, bias: x.copy(), normal(4, 8), np.zeros(8, np.float32), only="values")
    assert "needs fresh values in bias" in verdict.reason


def test_indices_repeat_where_the_op_adds_them_up():
    def scatter_add(table, ids, rows):
        np.add.at(table, ids, rows)

    def kernel(table, ids, rows):
        table[ids] += rows

    verdict = stress(scatter_add, kernel, normal(32, 5), np.array([3, 20, 9, 14, 1, 30]), normal(6, 5), only="values")
    assert "needs repeated integers in ids" in verdict.reason


def test_an_index_that_the_reference_takes_for_none_is_tried_and_one_that_it_counts_from_the_end_is_not():
    def rows_or_zeros(table, ids):
        return table[ids] * (ids >= 0)[:, None]

    def rows(table, ids):
        return table[ids]

    arguments = normal(32, 5), np.array([3, 20, 9, 14, 1, 30])
    assert "negative integers" in stress(rows_or_zeros, rows, *arguments, only="values").reason
    assert stress(rows, rows_or_zeros, *arguments, only="values")


def test_integers_that_an_op_only_computes_with_take_both_signs():
    def halve(x):
        return x // 2

    x = np.random.default_rng(0).integers(0, 100, (4, 32))
    assert "needs integers from -" in stress(halve, lambda x: np.sign(x) * (abs(x) // 2), x, only="values").reason


def test_a_divisor_of_integers_is_never_zero():
    def divide(x, divisor):
        return x // divisor

    assert all(divisor for _, divisor in calls_made(divide, np.arange(-20, 20), 3, only="values"))


def test_a_lower_limit_stays_below_the_upper_one():
    def clamp(x, low, high):
        return np.clip(x, low, high)

    assert not any(low > high for _, low, high in calls_made(clamp, normal(40), 0.25, 0.75, only="values"))


def test_a_row_of_a_mask_may_be_empty():
    def masked_mean(x, mask):
        return (x * mask).sum(-1) / np.maximum(mask.sum(-1, dtype=x.dtype), 1)

    def kernel(x, mask):
        return (x * mask).sum(-1) / mask.sum(-1, dtype=x.dtype)

    assert " of mask" in stress(masked_mean, kernel, normal(4, 16), np.ones((4, 16), bool), only="values").reason


def test_other_scalars_and_flags_are_tried():
    def affine(x, scale, negate):
        return -scale * x if negate else scale * x

    assert (
        "needs scale = "
        in stress(affine, lambda x, scale, negate: -x if negate else x + 0, normal(8), 1.0, False, only="values").reason
    )
    assert (
        "needs negate = True"
        in stress(affine, lambda x, scale, negate: scale * x, normal(8), 1.0, False, only="values").reason
    )


def test_a_kernel_must_not_hide_a_nan_argument():
    def shift(x, by):
        return x + by

    def kernel(x, by):
        return x + by if abs(by) > 0 else x.copy()

    assert "needs by = nan" in stress(shift, kernel, normal(8), 0.5, only="values").reason


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_nan_bound_has_no_one_right_answer(dtype):
    def clamp(x, low, high):
        return np.clip(x, low, high)

    def kernel(x, low, high):
        return np.fmin(np.fmax(x, low), high)

    assert stress(clamp, kernel, normal(8, dtype=dtype), -0.5, 0.5, only="values")


def test_extreme_integers_overflow_a_narrow_sum():
    def dot(a, b):
        return (a.astype(np.int32) * b).sum(dtype=np.int32)

    small = np.arange(-4, 12, dtype=np.int8)
    verdict = stress(
        dot,
        lambda a, b: (a.astype(np.int16) * b).sum(dtype=np.int16).astype(np.int32),
        small,
        small[::-1].copy(),
        only="values",
    )
    assert verdict.status == "fail"
