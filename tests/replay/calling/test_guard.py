"""Writes outside a call's tensors are found."""

import ctypes

import numpy as np
import pytest

from optrace import check
from replay_support import X, into
from support import record


@pytest.mark.parametrize(("offset", "where"), [(35 * 8, "after the end"), (-1, "before the start")])
def test_a_write_around_a_buffer(offset, where):
    def oversteps(x, out):
        out[...] = x * 2
        ctypes.c_float.from_address(out.ctypes.data + 4 * offset).value *= 2

    assert where in check(record(into, X, X * 0), oversteps).reason


def test_a_write_between_strided_elements():
    def dense(x, out):
        np.lib.stride_tricks.as_strided(out, (7,), (4,))[:] = 0
        out[...] = x * 2

    assert "between the elements" in check(record(into, X[0, :4], np.zeros(8, np.float32)[::2]), dense).reason
