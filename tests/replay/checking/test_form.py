"""Structure, dtypes, shapes and unwritten elements are checked before values."""

import numpy as np
import pytest

from optrace import check
from replay_support import X, into
from support import record


def test_a_skipped_tile_in_a_buffer_that_held_the_right_answer():
    def skips(x, out):
        out[:, :32] = x[:, :32] * 2

    case = record(into, X, X * 2)
    assert check(case, into)
    assert "left unwritten (last 3 columns)" in check(case, skips).reason
    assert check(record(into, X, X * 2, mode=1), skips).status == "fail"


@pytest.mark.parametrize(
    "wrong", [lambda x: (x + 1).astype(np.float64), lambda x: (x + 1)[None], lambda x: (x + 1, x), lambda x: None]
)
def test_the_wrong_form_fails_even_without_values(wrong):
    for mode in (1, 2):
        assert check(record(lambda x: x + 1, X, mode=mode), wrong).status == "fail"


def test_a_narrower_dtype_fails_after_an_output_whose_shape_depends_on_values():
    def positive_and_double(x):
        return x[x > 0], x * 2

    case = record(positive_and_double, np.ones(64, np.float32), mode=1)
    assert check(case, positive_and_double, ref=positive_and_double)
    assert "float16" in check(case, lambda x: (x[x > 0], (x * 2).astype(np.float16)), ref=positive_and_double).reason


def test_a_narrower_dtype_fails_where_the_number_of_outputs_depends_on_values():
    def positive_rows(x):
        return [row for row in x if row[0] > 0]

    case = record(positive_rows, np.ones((9, 4), np.float32), mode=1)
    assert check(case, lambda x: positive_rows(x.astype(np.float16)), ref=positive_rows).status == "fail"


@pytest.mark.parametrize("wrong", [lambda x: object(), lambda x: (row for row in x), np.ma.masked_array])
def test_another_kind_of_object_in_place_of_a_tensor_fails(wrong):
    assert check(record(np.negative, X), wrong).status == "fail"
