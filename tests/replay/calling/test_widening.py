"""The reference runs in double precision to show what rounding can explain."""

import numpy as np

import optrace
from optrace import check
from replay_support import X
from support import record


def test_a_reference_in_higher_precision_excuses_an_ill_conditioned_op():
    def variance(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    case = record(variance, X + 100)
    assert not check(case, lambda x: x.var(-1))
    assert check(case, lambda x: x.var(-1), ref=variance)
    assert not check(case, lambda x: x.var(-1) * 2, ref=variance)


def test_a_lone_sum_that_cancels_passes_in_any_order_but_not_without_a_term():
    terms = np.random.default_rng(0).standard_normal(100_000, np.float32)
    terms[-1] = 0.1
    terms[0] -= terms.sum(dtype=float)
    case = record(lambda x: x.sum(), terms)
    assert not optrace.compare(terms.cumsum()[-1], terms.sum())
    assert check(case, lambda x: x.cumsum()[-1], ref=np.sum)
    assert check(case, lambda x: x[:-1].sum(), ref=np.sum).status == "fail"


def test_a_count_of_ties_gets_no_room_for_being_sensitive():
    def ties(x, y):
        return (x == y).sum().astype(x.dtype)

    case = record(ties, np.ones(1000, np.float32), np.ones(1000, np.float32))
    assert check(case, lambda x, y: ties(x[1:], y[1:]), ref=ties).status == "fail"
