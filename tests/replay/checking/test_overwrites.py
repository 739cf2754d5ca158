"""A reference may use an input as its workspace. An update that the op must make is still required."""

import numpy as np
import pytest

import optrace
from optrace import Arg, check
from replay_support import X, softmax
from support import record


def softmax_in_its_input(x):
    np.exp(x, out=x)
    x /= x.sum(-1, keepdims=True)
    return x


def softmax_with_a_workspace(x):
    x -= x.max(-1, keepdims=True)
    return softmax(x)


@pytest.mark.parametrize(
    ("mode", "hints", "reference"),
    [
        (2, None, softmax_in_its_input),
        (2, None, softmax_with_a_workspace),
        (1, None, softmax_in_its_input),
        (1, {"x": Arg(role="in")}, softmax_with_a_workspace),
    ],
)
def test_a_reference_that_overwrites_its_input_fails_no_right_kernel(mode, hints, reference):
    case = record(optrace.op(args=hints)(softmax), X, mode=mode)
    verdict = check(case, lambda x: softmax(x), ref=reference)
    assert verdict.passed and "overwrote the input x" in verdict.notes[0]
    assert check(case, np.exp, ref=reference).status == "fail"


def add_and_double(x, residual):
    residual += x
    return 2 * residual


def forgets_the_update(x, residual):
    return 2 * (residual + x)


def test_an_update_is_required_if_it_was_recorded_or_declared_or_is_all_that_the_op_does():
    declared = optrace.op(args={"residual": Arg(role="inout")})(add_and_double)
    for case in (record(add_and_double, X, X + 1), record(declared, X, X + 1, mode=1)):
        assert check(case, forgets_the_update, ref=add_and_double).status == "fail"
    assert check(record(lambda x: None, X, mode=1), lambda x: None, ref=lambda x: x.fill(1)).status == "fail"


def test_where_nothing_tells_the_two_apart_there_is_no_pass():
    verdict = check(record(add_and_double, X, X + 1, mode=1), forgets_the_update, ref=add_and_double)
    assert verdict.status == "ran" and 'Arg(role="inout")' in verdict.reason
