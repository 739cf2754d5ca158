"""A compiler that reads bytecode can compile a decorated function."""

import numpy as np
import pytest

import optrace


def shift(x):
    return x + 1


def test_the_wrapper_tells_numba_which_function_to_compile():
    wrapper = optrace.op(shift)
    assert getattr(wrapper, wrapper.__numba__) is shift


@pytest.mark.parametrize("mode", [0, 2])
def test_numba_compiles_an_op(mode):
    numba = pytest.importorskip("numba")
    over = numba.njit(optrace.op(shift))
    under = optrace.op(numba.njit(shift))
    with optrace.capture(mode):
        assert over(np.ones(1)) == under(np.ones(1)) == [2]
        assert numba.njit(lambda x: over(under(x)))(np.ones(1)) == [3]
