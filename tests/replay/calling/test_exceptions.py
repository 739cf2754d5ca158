"""An exception in a kernel is reported with its cause, and with the kernel's own line."""

import numpy as np

from optrace import check
from replay_support import X, softmax
from support import record


def test_the_line_is_the_kernels_and_not_that_of_a_library():
    def kernel(x):
        return np.linalg.inv(x)

    assert check(record(softmax, X), kernel).reason.endswith(f"({__file__}:{kernel.__code__.co_firstlineno + 1})")


def test_a_wrong_signature_is_shown_the_recorded_call():
    case = record(np.clip, X, 0, a_max=1)
    assert "the case calls clip(a, 0, a_max=1)" in check(case, lambda x: x).reason
    assert "the case calls" not in check(case, lambda x, low, a_max: x + None).reason


def test_a_long_compiler_error_keeps_its_cause():
    def kernel(x):
        raise RuntimeError(
            "note: in expansion of macro\n" * 100 + "error: tile is undefined\n" + "make: failed\n" * 100
        )

    def wraps_it(x):
        raise RuntimeError("compilation failed") from NameError("tile")

    assert "error: tile is undefined" in check(record(softmax, X), kernel).reason
    assert "caused by NameError: tile" in check(record(softmax, X), wraps_it).reason
