"""Answers that differ from the expected ones and are as right."""

import numpy as np
import pytest

from optrace import check, compare
from support import record


def quantise(x, scale):
    return np.rint(x / scale).astype(np.int8)


def test_a_value_on_a_rounding_boundary_may_go_either_way():
    scale = np.float32([0.037])
    x = (np.arange(-100, 100, dtype=np.float32) + np.float32([[0.5], [0.2], [0.9]])) * scale
    case = record(quantise, x, scale)
    assert not np.array_equal(np.rint(x * (1 / scale)), quantise(x, scale))
    assert check(case, lambda x, scale: np.rint(x * (1 / scale)).astype(np.int8), ref=quantise)
    assert check(case, lambda x, scale: (x / scale).astype(np.int8), ref=quantise).status == "fail"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_mask_may_be_minus_infinity_or_the_lowest_number(dtype):
    lowest = np.finfo(dtype).min
    assert compare(dtype([1, -np.inf]), dtype([1, lowest]))
    assert compare(dtype([1, lowest]), dtype([1, -np.inf]))
    assert not compare(dtype([1, -np.inf]), dtype([1, lowest / 2]))
    assert not compare(dtype([1, np.inf]), dtype([1, -lowest]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("wrong_value", [np.nan, 100.0])
def test_a_large_array_that_is_mostly_wrong_still_gets_its_count_and_its_place(dtype, wrong_value):
    expected = np.random.default_rng(0).standard_normal((512, 512)).astype(dtype)
    actual = expected.copy()
    actual[:, 112:] = wrong_value
    verdict = compare(actual, expected)
    assert "204,800 of 262,144 elements wrong (last 400 columns)" in verdict.reason
