"""Other strides, and new aliasing, are pointed out."""

import numpy as np

from optrace import check
from replay_support import X
from support import record


def test_other_strides_are_a_note():
    case = record(np.exp, X)
    assert check(case, lambda x: np.exp(x)).notes == []
    (note,) = check(case, lambda x: np.asfortranarray(np.exp(x))).notes
    assert "other strides" in note


def test_a_result_that_newly_aliases_an_input_is_a_note():
    assert "shares memory with the input x" in check(record(lambda x: x[1:].copy(), X), lambda x: x[1:]).notes[-1]
    assert not any("shares" in note for note in check(record(lambda x: x[1:], X), lambda x: x[1:]).notes)
