"""The grid and the histogram of error ratios."""

import json

import numpy as np
import pytest

from optrace.metrics.error_map import error_map
from optrace.model.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error")


def test_one_bad_element_shows_in_its_own_cell():
    expected = np.ones((4, 120, 640), np.float32)
    actual = expected.copy()
    actual[3, 5, 25] = np.nan
    picture = error_map(actual, expected)
    assert (picture.shape, np.shape(picture.grid)) == ((480, 640), (48, 64))
    assert np.argwhere(np.array(picture.grid) > 1).tolist() == [[36, 2]]
    assert picture.counts == [expected.size - 1, 0, 0, 0, 0, 0, 0, 0, 1]
    assert json.loads(json.dumps(picture, allow_nan=False))[0] == picture.grid


def test_cells_hold_the_share_of_the_allowance_used():
    actual = np.float16([[1, 1 + 2**-10], [1, 1 + 2**-7]])
    assert np.array(error_map(actual, np.ones((2, 2), np.float16)).grid) == pytest.approx(
        np.array([[0, 0.25], [0, 2]]), rel=1e-3
    )


@pytest.mark.parametrize(("shape", "grid"), [((), (1, 1)), ((0, 3), (0,)), ((130,), (3, 64)), ((200_000,), (48, 64))])
def test_any_shape_fits(shape, grid):
    picture = error_map(np.zeros(shape, np.int8), np.ones(shape, np.int8))
    assert np.shape(picture.grid) == grid
    assert sum(picture.counts) == np.prod(shape)


def test_shapes_must_agree():
    with pytest.raises(UsageError, match="shape"):
        error_map(np.zeros(2), np.zeros(3))
