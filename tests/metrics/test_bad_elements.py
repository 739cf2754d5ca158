"""How a failure says where the bad elements are."""

import numpy as np
import pytest

from optrace.metrics.judge import judge


@pytest.mark.parametrize(
    ("shape", "where", "words"),
    [
        ((40, 64), np.s_[:, -3:], "120 of 2,560 elements wrong (last 3 columns)"),
        ((40, 64), np.s_[17], "(row 17)"),
        ((40, 64), np.s_[:, -1], "(last column)"),
        ((40, 64), np.s_[:8, 16:32], "(first 8 rows, columns 16 to 31)"),
        ((40, 64), np.s_[:], "(every element)"),
        ((40, 64), np.s_[::3, ::7], "(scattered)"),
        ((40, 64), np.s_[:5:2, ::7], "(scattered over first 5 rows)"),
        ((40, 64), np.arange(2560).reshape(40, 64) >= 2460, "(last 100 elements)"),
        ((3, 4, 5), np.s_[1], "(index 1 of axis 0)"),
        ((300_000,), np.s_[-160_000:], "(last 160,000 elements)"),
        ((600, 600), np.s_[:, 5], "600 of 360,000 elements wrong (column 5)"),
    ],
)
def test_the_bad_elements_are_located(shape, where, words):
    actual = np.ones(shape, np.float32)
    actual[where] = np.nan
    assert words in judge(actual, np.ones(shape, np.float32)).reason


def test_the_worst_element_is_shown_with_both_values():
    reason = judge(np.array([[1, 3], [9, 4]]), np.array([[1, 2], [3, 4]])).reason
    assert reason.endswith("worst at [1, 0]: got 9, expected 3")


def test_a_named_metric_locates_the_elements_over_its_threshold():
    reason = judge(np.array([1.1, 2.1, 4.0, 6.0]), np.array([1.0, 2, 3, 4]), {"diff3_2": 0.5}).reason
    assert reason.startswith("diff3_2 2 exceeds 0.5; 2 of 4 elements wrong (last 2 elements); worst at [3]")


def test_an_aggregate_metric_looks_past_rounding():
    expected = np.ones((8, 8), np.float32)
    actual = np.nextafter(expected, 2)
    assert "64 of 64 elements unequal" in judge(actual, expected, {"rms": 0}).reason
    actual[2] = 0
    assert "8 of 64 elements beyond rounding (row 2)" in judge(actual, expected, {"rms": 0}).reason
