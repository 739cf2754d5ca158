"""The typical size of the values around an element, by which its error is judged."""

import numpy as np
import pytest

from metrics_support import changed, in_each_float, in_turn, seeded_normal
from optrace.metrics.judge import judge

pytestmark = pytest.mark.filterwarnings("error")


def test_each_row_and_column_is_judged_at_its_own_size():
    normal = seeded_normal()
    a, b = (
        normal(40, 256) * np.float32(np.logspace(-6, 6, 40))[:, None],
        normal(256, 50) * np.float32(np.logspace(-6, 6, 50)),
    )
    actual, expected = in_turn(a, b), a @ b
    assert judge(actual, expected)
    for corner in [(0, 0), (0, -1), (-1, 0)]:
        assert not judge(changed(actual, corner, 0), expected)
        assert not judge(changed(expected, corner, 0), expected)


@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, -np.inf, -1e9, -1e4, 1e9])
@pytest.mark.parametrize("share", [0.01, 0.6, 0.95])
@pytest.mark.parametrize("shape", [(64, 80), (6000,)])
def test_masks_and_outliers_hide_nothing(fill, share, shape):
    normal = seeded_normal()
    masked = np.random.default_rng(1).random(shape) < share
    expected = changed(normal(*shape), masked, fill)
    actual = expected + normal(*shape) * np.float32(1e-6)
    assert judge(actual, expected)
    actual.flat[np.argmin(masked)] += 0.01
    assert not judge(actual, expected)


def test_sparse_outputs_are_measured_by_the_values_they_have():
    normal = seeded_normal()
    a, b = normal(200, 256), normal(256, 100)
    actual, expected = np.maximum(in_turn(a, b) - 40, 0), np.maximum(a @ b - 40, 0)
    assert judge(actual, expected)
    assert not judge(changed(actual, (3, 3), 0.01), expected)


@in_each_float
def test_small_probabilities_count(dtype):
    normal = seeded_normal()
    weights = np.exp(2 * normal(16, 256))
    expected = (weights / weights.sum(1, keepdims=True)).astype(dtype)
    assert not judge(changed(expected, expected < np.median(np.float32(expected)), 0), expected)
