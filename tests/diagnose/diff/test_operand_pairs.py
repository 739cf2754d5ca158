"""`optrace diff` compares all that goes into a call and all that comes out."""

import pytest

from diff_support import START, blamed, called, capture, found


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        ({"scale": 2}, {"scale": 3}, "scale: 2 in A, 3 in B"),
        ({"how": "sum"}, {"how": "mean"}, "how: 'sum' in A, 'mean' in B"),
        ({"bias": None}, {"bias": START}, "bias: None in A, float64[8, 32] in B"),
        ({}, {"scale": 3}, "scale: 1 in A, 3 in B"),
    ],
)
def test_plain_arguments_are_inputs_too(ours, theirs, reason):
    for folder, options in (("a", ours), ("b", theirs)):
        capture(folder, called(lambda x, scale=1, how="", bias=None: x, START, **options))
    assert [(row["status"], row["reason"]) for row in blamed()] == [("inputs", reason)]


def test_a_result_of_another_shape_or_length():
    capture("a", called(lambda x: (x, x), START))
    capture("b", called(lambda x: (x.T,), START))
    assert found() == [("cause", "f")]


def test_a_result_that_is_missing():
    capture("a", called(lambda x: x + 1, START))
    capture("b", called(lambda x: None, START))
    assert found() == [("cause", "f")]


def test_an_input_that_only_one_run_changes():
    capture("a", called(lambda x: x.fill(0), START.copy()))
    capture("b", called(lambda x: None, START.copy()))
    assert found() == [("cause", "f")]
