"""The cheap test that passes a tile must agree with the full scoring of that tile."""

import numpy as np

from optrace.metrics.default.quick_pass import QuickPass
from optrace.metrics.default.tile_score import score_tile
from optrace.metrics.tiles import ArrayPair


def awkward_values(rng):
    shape = rng.choice([1, 2, 3, 7, 16, 40, 90], rng.integers(1, 4), replace=False)
    values = rng.standard_normal(shape)
    for axis in np.flatnonzero(rng.random(len(shape)) < 0.3):
        values *= 10 ** (2 * rng.standard_normal(np.where(np.arange(len(shape)) == axis, shape, 1)))
    return np.float32(np.where(rng.random(shape) < rng.choice([0, 0, 0.6]), rng.choice([0, -1e9]), values))


def test_the_screen_passes_nothing_that_a_close_look_would_fail():
    rng, screened = np.random.default_rng(0), 0
    for _ in range(600):
        expected = awkward_values(rng)
        actual = expected.copy()
        actual.flat[rng.integers(actual.size)] += 10 ** rng.uniform(-7, -2)
        pair = ArrayPair(actual, expected)
        (slices,) = pair.tile_slices()
        with np.errstate(all="ignore"):
            if QuickPass(pair).max_error(slices) is not None:
                screened += 1
                assert score_tile(pair, slices).error_ratios.max() <= 1
    assert 100 < screened < 500
