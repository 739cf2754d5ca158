"""`optrace.compare` and `optrace.check`."""

import numpy as np

import optrace
from optrace import check, compare
from replay_support import normal
from support import hand_written


def test_nan_and_inf_hide_nothing():
    assert not compare(np.array([np.nan, 1]), np.array([1.0, 1]))
    assert not compare(np.array([np.inf, 1]), np.array([np.inf, 2]), "diff1=3e-3")
    assert compare(np.array([np.inf, np.nan, 1]), np.array([np.inf, np.nan, 1]))


def test_one_stale_element_in_a_million():
    expected = normal(10**6)
    actual = expected.copy()
    actual[777_777] = 0
    verdict = compare(actual, expected)
    assert not verdict
    assert "1 of 1,000,000" in verdict.reason
    assert "[777777]" in verdict.reason
    assert compare(actual, expected, "diff1=3e-3,diff2=3e-3")


def test_a_hand_written_case():
    tensors = {"x": {"dtype": "FP32", "shape": [2], "values": [1, -2]}}
    outcome = {"result": {"tensor": "y"}, "tensors": {"y": {"shape": [2], "values": [1, 2]}}}
    (case,) = optrace.load(hand_written(args=[{"tensor": "x"}], tensors=tensors, outcome=outcome))
    assert check(case, np.abs)
    assert not check(case, np.negative)
