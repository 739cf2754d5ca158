"""Which values are expected of a kernel, and when it cannot be judged."""

import numpy as np

import optrace
from optrace import Arg, check
from replay_support import X, softmax
from support import record


def test_generated_indices_never_give_a_false_failure():
    def embed(table, ids):
        return table[ids]

    case = record(embed, np.ones((5, 64), np.float32), np.array([1, 4, 2]), mode=1)
    assert check(case, embed, ref=lambda table, ids: table.take(ids, 0))
    picky = record(lambda ids: None, np.array([1, 4, 2]), mode=1)
    assert check(picky, lambda ids: [1, 2][ids.max()]).status == "skipped"


def test_generated_inputs_follow_their_hints_and_are_alike_each_time():
    hints = {"a": Arg(range=(5, 6)), "b": Arg(gaussian=(100, 0.1)), "ids": Arg(range=(3, 5))}
    case = record(
        optrace.op(args=hints)(lambda a, b, c, d, ids: None), X, X + 1, X + 2, X + 3, np.zeros(99, int), mode=1
    )
    a, b, c, d, ids = case.arguments()[0]
    assert 5 <= a.min() < a.max() <= 6
    assert abs(b.mean() - 100) < 0.1
    assert set(ids) == {3, 4}
    assert (c != d).all()
    assert (case.arguments()[0][2] == c).all()


def test_a_shape_that_depends_on_values_is_no_failure():
    def positive(x):
        return x[x > 0]

    case = record(positive, X, mode=1)
    assert check(case, positive).status == "ran"
    assert check(case, positive, ref=lambda x: np.extract(x > 0, x))


def test_statuses():
    def declines(x):
        raise optrace.Unsupported("no odd widths")

    case = record(softmax, X)
    assert (check(case, declines).status, check(case, declines).reason) == ("skipped", "no odd widths")
    assert check(case, lambda x: 1 / 0).status == "error"
    assert check(case, lambda x: exit(0)).status == "error"
    assert check(case, softmax, ref=lambda x: 1 / 0).status == "skipped"
    assert check(record(optrace.op(random=True)(softmax), X), softmax).status == "ran"


def test_an_implementation_and_its_reference_may_share_a_buffer():
    shared = np.empty_like(X)
    verdict = check(record(np.negative, X), lambda x: np.abs(x, out=shared), ref=lambda x: np.negative(x, out=shared))
    assert verdict.status == "fail"


def test_numpy_does_not_pass_on_a_device():
    assert check(record(np.negative, X), np.negative, device="cuda").status == "skipped"
