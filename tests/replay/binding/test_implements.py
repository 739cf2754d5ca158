"""What a kernel can declare about itself with `@optrace.implements`."""

import numpy as np

import optrace
from optrace import Arg, check
from replay_support import X
from support import record


def rotate(q, k, angle):
    return q * angle, k * angle


def in_place(factor, **options):
    @optrace.implements("rotate", **options)
    def kernel(first, second, angle):
        first *= angle
        second *= angle * factor
        return first, second

    return kernel


def test_a_kernel_may_overwrite_and_return_the_inputs_that_it_names():
    case = record(rotate, X, X + 1, 0.5)
    assert check(case, in_place(1)).status == "fail"
    assert "the input k changed" in check(case, in_place(1, clobbers=["q"])).reason
    for names in (["q", "k"], ["first", "second"]):
        for reference in (None, rotate):
            verdict = check(case, in_place(1, clobbers=names), ref=reference)
            assert (verdict.status, verdict.notes) == ("pass", [])
    assert check(case, in_place(2, clobbers=["q", "k"])).status == "fail"
    assert check(case, in_place(1, clobbers=["q", "kk"])).status == "error"


def test_an_update_that_the_op_must_make_is_judged_even_if_the_kernel_names_it():
    case = record(optrace.op(args={"x": Arg(role="inout")})(lambda x: x.fill(1)), X.copy())
    assert check(case, optrace.implements("f", clobbers=["x"])(lambda x: x.fill(2))).status == "fail"


def test_a_kernels_criteria_come_after_the_users_and_before_the_cases():
    case = record(optrace.op(criteria="exact")(np.exp), X)
    approximate = optrace.implements("exp", criteria="diff1=1e-2")(lambda x: np.exp(x) * np.float32(1.001))
    assert check(case, approximate)
    assert not check(case, approximate, criteria="diff1=1e-4")
