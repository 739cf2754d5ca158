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
