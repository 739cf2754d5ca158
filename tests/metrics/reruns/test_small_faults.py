"""A fault that only further runs of the op can show is found by `check`, `watch`, `reduce` and a repro script alike."""

import runpy

import pytest

import optrace
from repro_support import fails_until_fixed
from support import cli, record, write
from verdict_support import seeded, torch
from watch_support import kernels, only_failure

SOURCE = "import torch\ndef f(x):\n    dtype, x = x.dtype, x.float()\n    return ({}).to(dtype)\n"
# For each fault, this has the right formula, the wrong one, and a part of the reason for the failure.
FAULTS = {
    "variance": (
        "x * x.var(-1, correction=0, keepdim=True).rsqrt()",
        "x * x.var(-1, keepdim=True).rsqrt()",
        "divided by n - 1",
    ),
    "leak": ("x.relu()", "x.maximum(x / 1000)", "should be exactly zero"),
    "loss": (
        "torch.nn.functional.cross_entropy(4 * x, x.argmax(-1))",
        "torch.nn.functional.cross_entropy(4 * x, x.argmax(-1)) * 1.02",
        "too large on average",
    ),
    "small change": ("x + 3e-3 * x.roll(1, -1)", "x - 3e-3 * x.roll(1, -1)", "only a little from the input x"),
    "tiny row": ("x * x.sigmoid()", "x * x.sigmoid() * (torch.arange(len(x)) < len(x) - 1)[:, None]", "last row"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_command_finds_the_fault(fault):
    right_formula, wrong_formula, reason = FAULTS[fault]
    right, wrong = SOURCE.format(right_formula), SOURCE.format(wrong_formula)
    reference = runpy.run_path(write("reference.py", right))["f"]
    kernel = runpy.run_path(write("kernel.py", wrong))["f"]
    x = seeded(32, 512, dtype=torch.bfloat16)
    x[-1] /= 128
    case = record(reference, x)
    assert reason in optrace.check(case, kernel, ref=reference).reason

    op = optrace.op("f")(reference)
    with optrace.watch(kernels("f", kernel)) as results:
        op(x)
    assert reason in only_failure(results).reason

    cli("reduce", case.path, "--impl", "kernel.py", "--ref", "reference.py", "-o", "reduced")
    assert not optrace.check(optrace.load("reduced")[0], kernel, ref=reference)
    assert reason in fails_until_fixed(case, wrong, right, "--ref", "reference.py")
