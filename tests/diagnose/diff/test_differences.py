"""How `optrace diff` measures the difference between two values."""

import numpy as np

import optrace
from diff_support import START, adding, blamed, called, capture, found
from paged_support import attend, make_pool, paged_attend, queries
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


def test_pools_are_compared_in_the_rows_that_the_calls_touch():
    for folder, op, page in (("a", paged_attend, 3), ("b", paged_attend, 4), ("whole", optrace.op(attend), 3)):
        with optrace.capture(2, dir=folder):
            op(queries(), make_pool(), np.array([[page], [9]]))
    assert "such as row 3 only in A" in cli("diff", "a", "b", status=1).stdout
    cli("diff", "a", "whole")
