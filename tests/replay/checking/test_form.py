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
