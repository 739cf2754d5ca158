"""The shortcut for results with the recorded bits gives the verdict that the full comparison gives."""

import numpy as np
import pytest

from optrace import check
from support import record

VALUES = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def double(x):
    return 2 * x


def unchanged(x):
    return x.copy()


def test_it_gives_the_metrics_and_the_note_of_any_exact_pass():
    case = record(double, VALUES)
    verdict = check(case, lambda x: x + x)
    assert (verdict.status, verdict.metrics, verdict.notes) == ("pass", {"max_abs_error": 0, "bad_elements": 0}, [])
    assert "its own results" in check(case, double).notes[0]
    assert "diff1" in check(case, double, criteria="diff1=0").metrics


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: (2 * x).view(np.int32),
        lambda x: (2 * x).reshape(4, 3),
        lambda x: (2 * x, x),
        lambda x: np.multiply(x, 2, out=x).copy(),
    ],
)
def test_the_same_bits_are_not_enough(kernel):
    assert check(record(double, VALUES), kernel).status == "fail"


def test_notes_on_layout_and_zeros_are_kept():
    assert "shares memory" in check(record(unchanged, VALUES), lambda x: x).notes[0]
    assert "other strides" in check(record(unchanged, VALUES), lambda x: np.asfortranarray(x)).notes[0]
    assert "last rows" in check(record(unchanged, VALUES * [[1], [1], [0]]), lambda x: x + 0).notes[0]
