"""`pass` means that values were compared and agree."""

import ctypes

import numpy as np
import pytest

import optrace
from optrace import Arg, check, compare
from support import hand_written, record

RNG = np.random.default_rng(0)
X = RNG.standard_normal((8, 35), np.float32)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@optrace.op(args={"out": Arg(role="out")})
def into(x, out):
    out[...] = x * 2


def test_a_wrong_in_place_kernel_that_returns_none():
    def scale(x):
        x *= 2

    case = record(scale, X.copy())
    assert check(case, scale)
    assert check(case, lambda x: None).status == "fail"
    assert check(case, lambda x: x.__imul__(3) is None or None).status == "fail"


def test_zeros_for_tiny_values():
    case = record(softmax, RNG.standard_normal((2, 100_000), np.float32))
    assert check(case, np.zeros_like).status == "fail"


def test_nan_and_inf_hide_nothing():
    assert not compare(np.array([np.nan, 1]), np.array([1.0, 1]))
    assert not compare(np.array([np.inf, 1]), np.array([np.inf, 2]), "diff1=3e-3")
    assert compare(np.array([np.inf, np.nan, 1]), np.array([np.inf, np.nan, 1]))


def test_one_stale_element_in_a_million():
    expected = RNG.standard_normal(10**6, np.float32)
    actual = expected.copy()
    actual[777_777] = 0
    verdict = compare(actual, expected)
    assert not verdict
    assert "1 of 1,000,000" in verdict.reason
    assert "[777777]" in verdict.reason
    assert compare(actual, expected, "diff1=3e-3,diff2=3e-3")


def test_a_matmul_in_another_order():
    a, b = RNG.standard_normal((2, 64, 4096), np.float32)
    case = record(lambda a, b: a @ b.T, a, b)
    assert check(case, lambda a, b: sum(a[:, k : k + 32] @ b[:, k : k + 32].T for k in range(4064, -1, -32)))


def test_a_skipped_tile_in_a_buffer_that_held_the_right_answer():
    def skips(x, out):
        out[:, :32] = x[:, :32] * 2

    case = record(into, X, X * 2)
    assert check(case, into)
    assert "left unwritten (last 3 columns)" in check(case, skips).reason
    assert check(record(into, X, X * 2, mode=1), skips).status == "fail"


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("size", [16, 200, 5000, 10**6])
def test_a_skipped_tile_in_a_buffer_that_the_kernel_allocates(framework, size):
    module = pytest.importorskip(framework)

    def skips(x):
        out = module.empty_like(x)
        out[:-2] = x[:-2] * 2
        return out

    x = module.arange(size, dtype=module.float32)
    case = record(lambda x: x * 2, x)
    for _ in range(10):
        [x * 2 for _ in range(8)]  # leaves the right answer in freed memory
        assert check(case, skips).status == check(case, skips, ref=lambda x: x * 2).status == "fail"


def test_an_accumulator_and_an_output_that_aliases_an_input():
    @optrace.op(args={"total": Arg(role="inout")})
    def accumulate(x, total):
        total += x

    assert check(record(accumulate, X, X.copy()), accumulate)
    x = X.copy()
    assert check(record(into, x, x), into)
    assert check(record(into, x[:4], x[2:6]), into)


def test_an_update_that_changes_nothing_is_a_weak_pass():
    @optrace.op(args={"x": Arg(role="inout")})
    def clip(x, limit):
        x.clip(-limit, limit, out=x)

    case = record(clip, X.copy(), 100)
    verdict = check(case, clip)
    assert (verdict.status, verdict.weak) == ("pass", True)
    assert check(case, lambda x, limit: x.fill(limit)).status == "fail"


@pytest.mark.parametrize("role", ["out", "inout"])
def test_an_input_that_lies_between_an_outputs_elements_is_still_checked(role):
    @optrace.op(args={"even": Arg(role=role)})
    def double(odd, even):
        even[...] = odd * 2

    def clobbers(odd, even):
        double(odd, even)
        odd[-1] = 99

    x = X.flatten()
    case = record(double, x[1::2], x[::2])
    assert check(case, double)
    assert check(case, clobbers).status == check(case, clobbers, ref=double).status == "fail"


def test_nothing_compared_is_no_pass():
    assert compare(None, None).status == "ran"
    assert not compare([], [])
    assert not compare(object(), object())
    assert check(record(lambda x: None, X), lambda x: None).status == "ran"
    assert check(record(lambda x: (x + 1, object()), X), lambda x: (x + 1, object())).status == "ran"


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


@pytest.mark.parametrize(("offset", "where"), [(35 * 8, "after the end"), (-1, "before the start")])
def test_a_write_around_a_buffer(offset, where):
    def oversteps(x, out):
        out[...] = x * 2
        ctypes.c_float.from_address(out.ctypes.data + 4 * offset).value *= 2

    assert where in check(record(into, X, X * 0), oversteps).reason


def test_a_write_between_strided_elements():
    def dense(x, out):
        np.lib.stride_tricks.as_strided(out, (7,), (4,))[:] = 0
        out[...] = x * 2

    assert "between the elements" in check(record(into, X[0, :4], np.zeros(8, np.float32)[::2]), dense).reason


def test_an_input_that_changes_when_it_should_not():
    def clobbers(x):
        result = x + 1
        x[0, 0] = 0
        return result

    assert "the input x changed" in check(record(lambda x: x + 1, X), clobbers).reason


@pytest.mark.parametrize(
    "wrong", [lambda x: (x + 1).astype(np.float64), lambda x: (x + 1)[None], lambda x: (x + 1, x), lambda x: None]
)
def test_the_wrong_form_fails_even_without_values(wrong):
    for mode in (1, 2):
        assert check(record(lambda x: x + 1, X, mode=mode), wrong).status == "fail"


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


def test_criteria_come_from_the_caller_then_the_case_then_the_default():
    def off(x):
        return softmax(x) * np.float32(1.001)

    loose = record(optrace.op(criteria={"diff1": 3e-3})(softmax), X)
    assert not check(record(softmax, X), off)
    assert check(loose, off).metrics["diff1"] == pytest.approx(1e-3, rel=0.01)
    assert not check(loose, off, criteria="diff1=1e-4")


def test_a_reference_in_higher_precision_excuses_an_ill_conditioned_op():
    def variance(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    case = record(variance, X + 100)
    assert not check(case, lambda x: x.var(-1))
    assert check(case, lambda x: x.var(-1), ref=variance)
    assert not check(case, lambda x: x.var(-1) * 2, ref=variance)


def test_a_case_that_could_not_have_failed_is_flagged():
    assert "could hardly have failed" in check(record(np.zeros_like, X), np.zeros_like).reason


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


def test_an_implementation_and_its_reference_may_share_a_buffer():
    shared = np.empty_like(X)
    verdict = check(record(np.negative, X), lambda x: np.abs(x, out=shared), ref=lambda x: np.negative(x, out=shared))
    assert verdict.status == "fail"


def test_a_python_float_is_judged_at_the_precision_of_its_inputs():
    case = record(lambda x: float((x * x).sum()), X)
    assert check(case, lambda x: float((x.astype(float) ** 2).sum()))
    assert not check(case, lambda x: float((x * x).sum()) + 1)


def test_a_hand_written_case():
    tensors = {"x": {"dtype": "FP32", "shape": [2], "values": [1, -2]}}
    outcome = {"result": {"tensor": "y"}, "tensors": {"y": {"shape": [2], "values": [1, 2]}}}
    (case,) = optrace.load(hand_written(args=[{"tensor": "x"}], tensors=tensors, outcome=outcome))
    assert check(case, np.abs)
    assert not check(case, np.negative)


class Cache:
    def __init__(self):
        self.keys = np.ones(2)

    def update(self, key, seen):
        self.keys = np.concatenate([self.keys, key])
        seen.append(key * 2)
        return key


def test_tensors_that_a_call_stores_in_its_arguments_are_compared():
    def forgets(self, key, seen):
        seen.append(key * 2)
        return key

    def stores_the_wrong_values(self, key, seen):
        Cache.update(self, key, seen)
        seen[-1] += 1
        return key

    case = record(Cache.update, Cache(), np.arange(3.0), [])
    for options in ({}, {"ref": Cache.update}):
        assert check(case, Cache.update, **options)
        assert "self.keys was not set" in check(case, forgets, **options).reason
        assert check(case, stores_the_wrong_values, **options).reason.startswith("seen[0]: 3 of 3")


def test_numpy_does_not_pass_on_a_device():
    assert check(record(np.negative, X), np.negative, device="cuda").status == "skipped"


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
