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
