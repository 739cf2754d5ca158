"""Any of several equal values may be picked. An index that picks another value is still wrong."""

import ml_dtypes
import numpy as np
import pytest

import optrace
from optrace import check
from replay_support import normal
from support import record

SCORES = np.round(normal(6, 40))  # It has few distinct values, so it has many ties.


def top(x, k=5, last_first=False):
    order = np.argsort(-x.astype(float), kind="stable")
    if last_first:
        order = x.shape[1] - 1 - np.argsort(-x.astype(float)[:, ::-1], kind="stable")
    return np.take_along_axis(x, order[:, :k], 1), order[:, :k]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_tied_indices_may_come_in_any_order(dtype):
    case = record(lambda x: top(x), SCORES.astype(dtype))
    assert not np.array_equal(top(SCORES)[1], top(SCORES, last_first=True)[1])
    assert check(case, lambda x: top(x, last_first=True))
    assert check(case, lambda x: (top(x)[0], top(x, k=6)[1][:, 1:])).status == "fail"


def test_one_tied_index_may_not_be_given_twice():
    case = record(optrace.op("topk")(lambda x: top(x, 2)), np.ones((3, 8), np.float32))
    assert check(case, lambda x: (x[:, :2], np.full((3, 2), 4))).status == "fail"


@pytest.mark.parametrize("axis", [0, 1, None])
def test_argmax_may_give_the_last_of_the_largest(axis):
    def last_argmax(x):
        return np.asarray((x.size if axis is None else x.shape[axis]) - 1 - np.flip(x, axis).argmax(axis))

    case = record(lambda x: np.asarray(x.argmax(axis)), SCORES.clip(max=1))
    assert check(case, last_argmax)
    assert check(case, lambda x: np.asarray(x.argmin(axis))).status == "fail"


def test_a_mask_among_the_inputs_does_not_make_every_index_a_tie():
    mask = np.where(np.arange(40) % 2, 0, -np.inf) * np.ones((6, 1))
    case = record(lambda x, w, mask: (x @ w + mask).argmax(1), normal(6, 3), normal(3, 40), mask)
    assert check(case, lambda x, w, mask: mask.argmax(1)).status == "fail"


def test_a_stable_order_is_kept_if_the_call_asks_for_one():
    case = record(lambda x, stable: top(x), SCORES, stable=True)
    assert check(case, lambda x, stable: top(x, last_first=True)).status == "fail"


@pytest.mark.parametrize("dtype", [np.int64, np.float32, bool])
def test_a_count_or_a_position_in_a_mask_is_no_tied_index(dtype):
    mask = (np.arange(16) < np.arange(3, 9)[:, None]).astype(dtype)
    lengths = record(lambda mask: np.count_nonzero(mask, 1), mask)
    assert check(lengths, lambda mask: np.count_nonzero(mask, 1) + 1).status == "fail"
    last_token = record(lambda mask: np.count_nonzero(mask, 1) - 1, mask)
    assert check(last_token, lambda mask: np.zeros(6, int)).status == "fail"


def test_another_right_answer_gets_a_note_and_fails_an_exact_criterion():
    case = record(lambda x: top(x), SCORES)
    verdict = check(case, lambda x: top(x, last_first=True))
    assert "other indices, signs or orders than the expected ones were accepted as equally right" in verdict.notes
    assert check(case, lambda x: top(x, last_first=True), criteria="exact=0").status == "fail"
