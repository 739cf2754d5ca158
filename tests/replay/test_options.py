"""`--ref float64` in each command that takes a reference."""

import json
import math

import numpy as np
import pytest

import optrace
from repro_support import fails_until_fixed
from support import cli, python, rows, statuses, write

torch = pytest.importorskip("torch")

KERNEL = "import optrace\n@optrace.implements('aten.exp')\ndef exp(x): return {}"
RIGHT = KERNEL.format("x.double().exp().to(x.dtype)")
WRONG_FOR_LONG_ROWS = KERNEL.format("x.exp() * (1.01 if x.shape[-1] > 16 else 1)")


@pytest.fixture
def case():
    """A case whose recorded result is as wrong as the kernel's, so that only the reference shows the fault."""
    x = torch.randn(5, 40, generator=torch.Generator().manual_seed(0))
    with optrace.capture(2):
        optrace.op("aten.exp.default")(lambda x: x.exp() * 1.01)(x)
    (recorded,) = optrace.load()
    assert statuses("--impl", write("kernel.py", WRONG_FOR_LONG_ROWS)) == ["pass"]
    return recorded


def test_reduce(case):
    (row,) = rows("reduce", case.path, "--impl", "kernel.py", "--ref", "float64", "-o", "small")
    (small,) = optrace.load(row["path"])
    assert small.record.tensors["x"].shape == (1, 17)
    assert statuses("small", "--impl", "kernel.py", status=1) == ["fail"]
    assert statuses("small", "--impl", write("right.py", RIGHT)) == ["pass"]


def test_repro(case):
    assert "FAIL aten.exp" in fails_until_fixed(case, WRONG_FOR_LONG_ROWS, RIGHT, "--ref", "float64")


def test_pytest(case):
    options = ["-m", "pytest", "--optrace-cases", "gen_case", "--optrace-ref", "float64", "--optrace-impl"]
    assert "1 failed" in python(*options, "kernel.py", check=False).stdout
    assert "1 passed" in python(*options, write("right.py", RIGHT)).stdout


def test_golden_beside_another_reference():
    tensors = [{"shape": [300], "dtype": "float32"}]
    cases = [
        {"case_name": "only", "operation": op, "input_tensors": tensors, "output_tensors": tensors}
        for op in ("aten.erf.default", "Negate")
    ]
    suite = write("suite.json", json.dumps({"test_cases": cases}))
    assert "Negate is not one" in cli("golden", suite, "--ref", "float64", "-o", "golden", status=1).stderr
    cli("golden", suite, "--ref", "float64", "--ref", write("ref.py", "def Negate(x): return -x"), "-o", "golden")
    x, y = (
        np.fromfile(f"golden/aten.erf.default/suite/0_only/{kind}_rank_0.bin", "<f4") for kind in ("input", "output")
    )
    assert y.tolist() == [float(np.float32(math.erf(value))) for value in x.tolist()]
