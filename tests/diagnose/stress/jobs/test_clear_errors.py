"""Right kernels pass on values that are far worse than a model's, however they round."""

import numpy as np
import pytest

from stress_support import normal, stress


def in_turn(terms):
    """Return the sums along the last axis, added one by one in the terms' own dtype."""
    return np.cumsum(terms, -1)[..., -1]


def layer_norm(x):
    wide = x.astype(np.float64)
    return ((wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def layer_norm_in_turn(x):
    single = x.astype(np.promote_types(x.dtype, np.float32))
    centred = single - in_turn(single)[:, None] / x.shape[1]
    return (centred / np.sqrt(in_turn(centred * centred)[:, None] / x.shape[1] + np.float32(1e-5))).astype(x.dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_norm_that_sums_in_turn_passes(dtype):
    assert stress(layer_norm, layer_norm_in_turn, normal(6, 40, dtype=dtype), only="sizes,values")


def test_a_dot_product_that_sums_in_turn_passes():
    def dot(a, b):
        return (a.astype(np.float64) * b).sum(-1).astype(a.dtype)

    assert stress(dot, lambda a, b: in_turn(a * b), normal(5, 40), normal(5, 40, seed=1), only="sizes,values")


def test_a_result_that_overflows_in_the_reference_too_proves_nothing():
    def softplus(x):
        return np.log1p(np.exp(x))

    assert stress(softplus, lambda x: np.logaddexp(x, np.float32(0)), normal(4, 8), only="values")


def test_a_tail_that_is_tiny_beside_the_usual_results_may_cancel():
    def sigmoid(x):
        return np.exp(-np.logaddexp(0, -x.astype(np.float64))).astype(x.dtype)

    assert stress(sigmoid, lambda x: 0.5 + 0.5 * np.tanh(0.5 * x), normal(4, 8), only="values")


def test_a_quantiser_may_round_either_way_at_a_boundary():
    def quantise(x, scale):
        return np.clip(np.rint(x / scale), -127, 127).astype(np.int8)

    assert stress(
        quantise, lambda x, scale: quantise(x * np.float32(1 / scale), 1), normal(8, 64), 0.03, only="sizes,values"
    )
