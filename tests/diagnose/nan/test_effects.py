"""What `optrace log --nan` concludes from one call's inputs and outputs."""

import numpy as np
import pytest

import optrace
from nan_support import FUTURE, MASKS, X, attention, found, op, softmax
from support import rows

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("mask", ["filled in", "a logarithm", "overflowing"])
def test_a_nan_in_the_scores_of_a_masked_attention(mask):
    op("softmax", softmax, op("add", lambda x, mask: np.where(x == X[1, 0], np.nan, x + mask), X, MASKS[mask]()))
    assert found() == [("made", "add")]


def test_a_mask_that_hides_a_whole_row():
    attention(op("fill", lambda where, value: np.where(where, value, X), ~np.tril(FUTURE.T), -np.inf))
    (row,) = rows("log", "--nan")
    assert row["op"] == "softmax"
    assert "a whole row of x is -Inf" in row["reason"]


def test_a_nan_written_in_place_or_returned_as_a_number():
    op("fill_", lambda x: x.fill(np.nan), X.copy())
    op("loss", lambda x: float("nan"), X)
    assert found() == [("made", "fill_")]
    assert [row["op"] for row in rows("log", "--nan", "--ops", "loss")] == ["loss"]


def test_a_buffer_that_is_only_written_may_hold_anything():
    copy = optrace.op("copy", args={"out": optrace.Arg(role="out")})(lambda x, out: np.copyto(out, x))
    copy(X, X * np.nan)
    assert found() == []


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_an_op_refuses(value):
    with pytest.raises(ValueError, match="infs or NaNs"):
        op("check", np.asarray_chkfinite, np.array([1, value]))
    assert found() == [("arrived", "check")]


@pytest.mark.parametrize("function", [np.argmax, np.nan_to_num, lambda x: x > 0, lambda x: None])
def test_a_nan_that_an_op_hides(function):
    op("hide", function, np.array([1, np.nan]))
    assert found() == [("arrived", "hide")]


def test_uninitialised_memory_that_is_not_read_is_no_fault():
    op("copy", lambda x, out: np.copyto(out, x), X, X * np.nan)
    op("zeros_like", np.zeros_like, X * np.nan)
    assert found() == []


def test_a_call_in_mode_1_that_returns_nothing_is_not_checked():
    with optrace.capture(1, dir="."):
        op("fill_", lambda x: x.fill(np.nan), X.copy())
    assert found(status=2) == []


def test_a_call_in_mode_1_that_raised_is_not_checked():
    with optrace.capture(1, dir="."), pytest.raises(ValueError, match="infs or NaNs"):
        op("check", np.asarray_chkfinite, X * np.nan)
    assert found(status=2) == []


def test_an_array_that_cannot_be_recorded_is_not_checked():
    op("spoil", lambda: np.full(2, np.nan, object))
    assert found(status=2) == []
