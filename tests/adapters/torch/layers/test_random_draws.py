"""A module that draws random numbers is known to be random, so no right kernel fails on it."""

import random

import numpy as np
import pytest

import optrace

torch = pytest.importorskip("torch")

from layer_support import cases_of, record_modules  # noqa: E402

_DRAWS = {
    "torch": lambda x: x + torch.randn_like(x),
    "coin": lambda x: x + 5 * (torch.rand([]) < 0.5),
    "numpy": lambda x: x + np.random.rand(),
    "python": lambda x: x + random.random(),
    "none": lambda x: x + 1,
}


class Drawing(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def forward(self, x):
        return _DRAWS[self.source](x)


def kernel(self, x):
    return _DRAWS[self.source](x)


@pytest.mark.parametrize("source", ["torch", "coin", "numpy", "python"])
def test_a_plain_function_does_not_fail(source):
    torch.manual_seed(0)
    outer, inner = sorted(cases_of(torch.nn.Sequential(Drawing(source)), torch.ones(512)), key=lambda c: c.op)[::-1]
    assert outer.record.random and inner.record.random
    assert {optrace.check(inner, kernel).status for _ in range(6)} == {"ran"}
    assert optrace.check(inner, kernel, ref=kernel).status == "ran"


def test_a_case_without_values_says_so_too():
    module = Drawing("torch")
    (case,) = optrace.load(record_modules(lambda: [module(torch.ones(4)) for _ in range(3)], mode=1))
    assert case.record.random and case.status == "ok"


def test_a_kernel_that_draws_where_the_module_did_not_fails():
    (case,) = cases_of(Drawing("none"), torch.ones(8))
    assert optrace.check(case, lambda self, x: x + torch.rand_like(x)).status == "fail"


@pytest.mark.parametrize("swap", [False, True])
def test_watch_does_not_fail_it(swap):
    kernels = type(torch)("drawing_kernels")
    kernels.kernel = optrace.implements("Drawing")(lambda self, x: kernel(self, x))
    with optrace.watch(impl=kernels, hooks=["modules"], swap=swap) as results:
        Drawing("torch")(torch.ones(8))
        Drawing("none")(torch.ones(8))
    assert {status: count for status, count in results.counts.items() if count} == {"ran": 1, "pass": 1}
