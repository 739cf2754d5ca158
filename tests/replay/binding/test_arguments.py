"""A case's arguments are fitted to the parameters of an implementation."""

import numpy as np

import optrace
from optrace import Arg, check
from replay_support import X
from support import record


def test_defaults_contexts_scratch_and_outputs():
    @optrace.op(args={"stream": Arg(role="context"), "work": Arg(role="scratch")})
    def kernel(stream, x, work, shift=3):
        work[:] = 1
        return x + shift

    def with_buffers(x, work, outputs, shift=0):
        outputs[0][...] = x + shift

    case = record(kernel, object(), X, np.zeros(4))
    assert check(case, kernel)
    assert check(case, lambda x, work: x + 3)
    assert check(case, lambda stream, x, work, shift=0: x + shift)
    assert check(case, lambda x, work, *, outputs, shift=0: with_buffers(x, work, outputs, shift))
    assert check(case, with_buffers)
    assert "unwritten" in check(case, lambda x, work, *, outputs: None).reason
