"""A case's arguments are fitted to the parameters of an implementation."""

import json

import numpy as np

import optrace
from optrace import Arg, check
from replay_support import X
from support import record, write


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


def test_a_misspelt_param_of_a_suite_does_not_leave_both_sides_at_their_default():
    tensors = [{"shape": [4], "dtype": "float32"}]
    case = {"operation": "f", "params": {"Factor": 3}, "input_tensors": tensors, "output_tensors": tensors}
    (loaded,) = optrace.load(write("suite.json", json.dumps({"test_cases": [case]})))
    verdict = check(loaded, lambda x, factor=1: x / factor, ref=lambda x, factor=1: x * factor)
    assert verdict.status == "error" and "'Factor', and the function takes 'factor'" in verdict.reason
