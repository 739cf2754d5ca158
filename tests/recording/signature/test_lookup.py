"""Which calls have the same signature."""

import numpy as np

import optrace
from recording_support import double
from support import record


def test_signatures_tell_equal_numbers_of_different_types_apart():
    with optrace.capture(1):
        for number in (1, 1.0, True, 0.0, -0.0, 1, 1.0):
            double(number)
    assert sorted(repr(case.arguments()[0][0]) for case in optrace.load()) == ["-0.0", "0.0", "1", "1.0", "True"]


def test_hints_may_vary_by_call():
    @optrace.op(args=lambda x, bits: {"x": optrace.Arg(layout="NC", onchip_dtype="int8", position=-bits, scale=1.5)})
    def quantised(x, bits):
        return x

    x = record(quantised, np.ones((2, 5)), 3).record.tensors["x"]
    assert (x.dim("C"), x.onchip_dtype, x.quantisation) == (5, "int8", optrace.Quantisation(-3, 1.5, 0))
