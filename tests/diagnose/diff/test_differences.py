"""How `optrace diff` measures the difference between two values."""

import numpy as np

from diff_support import START, adding, blamed, called, capture, found
from support import cli


def test_an_overflow_in_a_narrower_dtype_is_called_one():
    capture("a", called(np.square, np.float32([300, 2])))
    with np.errstate(over="ignore"):
        capture("b", called(np.square, np.float16([300, 2])))
    assert [row["reason"] for row in blamed()] == ["result: 0 of 2 elements are NaN or Inf in A, and 1 in B"]


def test_rounding_passes_unless_the_criteria_are_exact():
    capture("a", called(lambda x: x, START))
    capture("b", called(lambda x: np.nextafter(x, 9), START))
    assert "1 within rounding" in cli("diff", "a", "b").stdout
    assert found("--criteria", "exact") == [("cause", "f")]


def test_large_integers_that_differ_by_one():
    capture("a", called(adding(0), np.array([2**62, 7])))
    capture("b", called(adding(np.array([1, 0])), np.array([2**62, 7])))
    assert found() == [("cause", "f")]
