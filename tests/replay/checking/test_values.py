"""`pass` means that values were compared and agree."""

import numpy as np
import pytest

import optrace
from optrace import Arg, check, compare
from replay_support import X, normal, softmax
from support import record


def test_zeros_for_tiny_values():
    case = record(softmax, normal(2, 100_000))
    assert check(case, np.zeros_like).status == "fail"


def test_a_matmul_in_another_order():
    a, b = normal(2, 64, 4096)
    case = record(lambda a, b: a @ b.T, a, b)
    assert check(case, lambda a, b: sum(a[:, k : k + 32] @ b[:, k : k + 32].T for k in range(4064, -1, -32)))


def test_an_update_that_changes_nothing_is_a_weak_pass():
    @optrace.op(args={"x": Arg(role="inout")})
    def clip(x, limit):
        x.clip(-limit, limit, out=x)

    case = record(clip, X.copy(), 100)
    verdict = check(case, clip)
    assert (verdict.status, verdict.could_hardly_fail) == ("pass", True)
    assert check(case, lambda x, limit: x.fill(limit)).status == "fail"


def test_nothing_compared_is_no_pass():
    assert compare(None, None).status == "ran"
    assert not compare([], [])
    assert not compare(object(), object())
    assert check(record(lambda x: None, X), lambda x: None).status == "ran"
    assert check(record(lambda x: (x + 1, object()), X), lambda x: (x + 1, object())).status == "ran"


def test_criteria_come_from_the_caller_then_the_case_then_the_default():
    def off(x):
        return softmax(x) * np.float32(1.001)

    loose = record(optrace.op(criteria={"diff1": 3e-3})(softmax), X)
    assert not check(record(softmax, X), off)
    assert check(loose, off).metrics["diff1"] == pytest.approx(1e-3, rel=0.01)
    assert not check(loose, off, criteria="diff1=1e-4")


def test_a_case_that_could_not_have_failed_is_flagged():
    assert "could hardly have failed" in check(record(np.zeros_like, X), np.zeros_like).reason


def test_a_python_float_is_judged_at_the_precision_of_its_inputs():
    case = record(lambda x: float((x * x).sum()), X)
    assert check(case, lambda x: float((x.astype(float) ** 2).sum()))
    assert not check(case, lambda x: float((x * x).sum()) + 1)


def test_the_worst_cosine_of_several_outputs_is_reported():
    off = X.copy()
    off[0] = 0
    alone = compare(off, X, "cosine=0.5").metrics["cosine"]
    assert compare((X, off), (X, X), "cosine=0.5").metrics["cosine"] == alone < 0.99


def test_a_narrow_scalar_gets_no_room_in_place_of_a_python_float():
    case = record(lambda x: float((x * x).sum()), X)
    assert check(case, lambda x: (x * x).sum())
    assert check(case, lambda x: (x * x).sum().astype(np.float16)).status == "fail"


@pytest.mark.parametrize("criteria", ["diff4=1", "diff_kl=1e-3"])
def test_criteria_that_put_no_limit_on_the_error_do_not_pass_just_any_values(criteria):
    assert compare(X, X, criteria)
    assert not compare(-X, X, criteria)


def test_a_last_row_of_zeros_is_a_note():
    padded = X.copy()
    padded[-1] = 0
    assert "last rows of result" in check(record(np.negative, padded), lambda x: -x).notes[0]
    assert check(record(np.negative, X), lambda x: -x).notes == []
