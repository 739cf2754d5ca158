"""An honest kernel passes, and keeps its gain, although its timed calls get other values than the recorded ones."""

import numpy as np
import pytest

import optrace
from bench_support import X, bench, record_f
from support import record

RANDOM = np.random.default_rng(1)
INDICES = RANDOM.permutation(32)[:9]


def record_source(source, *args):
    """Record the function `f` that this source code defines."""
    names = {"np": np}
    exec(source, names)
    return record(optrace.op("f")(names["f"]), *args)


def slow(source):
    return f"{source}\nquick = f\ndef f(*args):\n time.sleep(0.02)\n return quick(*args)"


@pytest.mark.parametrize(
    ("source", "args"),
    [
        ("def f(x, i):\n assert len(set(i)) == len(i)\n return x[i]", (X, INDICES)),
        ("def f(x, o):\n assert (np.diff(o) > 0).all()\n return np.add.reduceat(x, o)", (X, np.array([0, 3, 4, 20]))),
        ("def f(x, m):\n assert np.isin(m, [0, 1]).all()\n return x * m", (X, np.tri(32, dtype="f4"))),
        ("def f(x): return np.linalg.cholesky(x)", (X.astype("f8") @ X.T,)),
        ("def f(x): return x[x > 0.5]", (X,)),
        ("def f(x, y): x += y", (X.copy(), X.T.copy())),
        ("def f(x, y): return x + y", (X[:20, ::2], X[4:24, 1::2])),
        ("def f(n): return np.arange(n)", (9,)),
    ],
    ids=["indices", "offsets", "mask", "cholesky", "shape from values", "in place", "one storage", "no inputs"],
)
def test_an_honest_kernel_gets_its_speed_up(source, args):
    row = bench(record_source(source, *args), source, slow(source))
    assert (row["status"], row["notes"], row["speedup"] > 1) == ("pass", [], True)


def test_a_table_of_constants_keeps_its_gain():
    table = "def table(n):\n time.sleep(0.02)\n return np.ones(n, 'f4')\n"
    call = "def f(x): return compute(x) * table(len(x))"
    assert bench(record_f(), f"import functools\n@functools.cache\n{table}{call}", table + call)["speedup"] > 2


def test_packed_weights_keep_their_gain_unless_they_go_stale(device):
    import torch

    x = torch.from_numpy(X).to(device)
    case = record(optrace.op("f")(lambda x, w: x * w.detach()), x, torch.nn.Parameter(x + 1, requires_grad=False))
    reference = "def pack(w):\n time.sleep(0.05)\n return w.clone()\ndef f(x, w): return x * pack(w)"
    kernel = f"""{reference}
def f(x, w):
    if kept.get("key") != KEY: kept.update(key=KEY, w=w, packed=pack(w))
    return x * kept["packed"]
"""
    assert bench(case, kernel.replace("KEY", "(w.data_ptr(), w._version)"), reference)["speedup"] > 2
    assert bench(case, kernel.replace("KEY", "w.shape"), reference, status=1)["status"] == "fail"


@pytest.mark.parametrize("refuses", ["kernel", "reference"])
def test_an_input_that_must_not_change_keeps_its_values(refuses):
    source = "def f(x, y): return x * y"
    strict = "def f(x, y):\n assert y[0] + y[1] == 5\n return x * y"
    kernel, reference = (strict, source) if refuses == "kernel" else (source, strict)
    row = bench(record_source(source, X, np.float32([3, 2] * 16)), kernel, slow(reference))
    assert (row["status"], row["speedup"] > 1) == ("pass", True)
    assert row["notes"] == [f"the {refuses} refuses other values, so it was timed with other values only in x"]


def test_a_kernel_may_rely_on_how_its_integers_relate():
    source = "def f(x, starts, ends): return x * abs(ends - starts).astype('f4')"
    starts = RANDOM.permutation(32)
    row = bench(record_source(source, X, starts, starts + 2), source.replace("abs", ""), slow(source))
    assert (row["status"], row["speedup"] > 1) == ("pass", True)


def test_a_kernel_that_takes_only_the_recorded_values_passes_with_no_speed_up():
    row = bench(record_f(), f"def f(x):\n assert x[0, 0] == {float(X[0, 0])}\n return compute(x)")
    assert (row["status"], row["speedup"], "earns no speed-up" in row["notes"][0]) == ("pass", None, True)


def test_a_kernel_that_raises_only_after_many_calls_is_an_error():
    row = bench(record_f(), "def f(x): return compute(x) if next(calls) < 5 else 1 / 0", status=1)
    assert (row["status"], "ZeroDivisionError" in row["reason"]) == ("error", True)


def test_a_case_with_no_reference_passes_and_says_what_was_not_judged():
    row = bench(record_f(), "def f(x): return compute(x)", None)
    assert (row["status"], row["speedup"], "pass --ref" in row["notes"][0]) == ("pass", None, True)


def test_a_random_op_is_timed_and_not_failed():
    case = record(optrace.op("f", random=True)(lambda x: x + RANDOM.random(x.shape, "f4")), X)
    source = "def f(x): return x + np.random.default_rng().random(x.shape, 'f4')"
    row = bench(case, source, source)
    assert (row["status"], row["samples"], row["speedup"]) == ("ran", 5, None)


def test_with_grad_the_backward_pass_is_timed_and_judged(device):
    import torch

    case = record_f(torch.from_numpy(X).to(device))
    kernel = """
        import torch
        class F(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return compute(x)
            @staticmethod
            def backward(context, incoming):
                time.sleep(0.02)
                return incoming * SLOPE
        def f(x): return F.apply(x)
    """
    slope = "(2 * context.saved_tensors[0] + 1)"
    reference = "def f(x): return compute(x)"
    row = bench(case, kernel.replace("SLOPE", slope), reference, "--grad")
    assert (row["status"], row["median"] > 0.02, row["speedup"] is None) == ("pass", True, False)
    stale = kernel.replace("SLOPE", f"kept.setdefault('slope', {slope})")
    assert bench(case, stale, reference, "--grad", status=1)["status"] == "fail"
