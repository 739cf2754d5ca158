"""The family `ignored` puts NaN into the elements that the reference does not read."""

import numpy as np

from stress_support import normal, stress


def sum_of_prefixes(cache, lengths):
    return np.stack([rows[:length].sum(0) for rows, length in zip(cache, lengths, strict=True)])


def test_a_mask_that_multiplies_is_found_and_one_that_selects_passes():
    def is_used(cache, lengths):
        return (np.arange(cache.shape[1]) < lengths[:, None])[..., None]

    arguments = normal(3, 16, 5), np.array([9, 16, 12])
    verdict = stress(sum_of_prefixes, lambda c, n: (c * is_used(c, n)).sum(1), *arguments, only="ignored")
    assert "needs NaN in the elements of cache that the reference does not read" in verdict.reason
    assert stress(sum_of_prefixes, lambda c, n: np.where(is_used(c, n), c, 0).sum(1), *arguments, only="ignored")


def test_an_output_that_is_scaled_by_zero_is_found():
    def axpby(x, y, beta):
        y[...] = x + beta * y if beta else x

    def kernel(x, y, beta):
        y[...] = x + beta * y

    assert "elements of y" in stress(axpby, kernel, normal(9), normal(9, seed=1), 0.0, only="ignored").reason


def test_an_element_is_read_even_if_the_reference_drops_its_nan():
    def relu(x):
        return np.where(x > 0, x, 0)

    verdict = stress(relu, lambda x: np.maximum(x, 0), normal(4, 8), only="ignored")
    assert verdict.status == "skipped"
