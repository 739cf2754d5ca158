"""mlu-ops' own cases. Set OPTRACE_MLU_CASES to a folder of them, such as a clone's test/mlu_op_gtest."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

import optrace
from support import rows, write

CASES = Path(os.environ.get("OPTRACE_MLU_CASES", "")).resolve()
pytestmark = pytest.mark.skipif(not os.environ.get("OPTRACE_MLU_CASES"), reason="OPTRACE_MLU_CASES is not set")

REFERENCES = """
    import numpy as np

    abs, sqrt, div = np.abs, np.sqrt, np.divide

    def log(x, log_base):
        return {"MLUOP_LOG_E": np.log, "MLUOP_LOG_2": np.log2, "MLUOP_LOG_10": np.log10}[log_base](x)

    def fft(x, n):
        return np.fft.rfft(x, n).astype(np.result_type(x, np.complex64))  # NumPy 1 always gives complex128.

    def logspace(start, end, steps, base):
        return np.logspace(start, end, steps, base=base, dtype=np.float32)
"""

KERNELS = """
    import torch

    abs, sqrt, div = torch.abs, torch.sqrt, torch.div

    def log(x, log_base):
        return {"MLUOP_LOG_E": torch.log, "MLUOP_LOG_2": torch.log2, "MLUOP_LOG_10": torch.log10}[log_base](x)
"""


def test_all_list_and_show():
    files = sorted(map(str, CASES.rglob("*.prototxt")))
    assert files == sorted(row["path"] for row in rows("ls", CASES)) == sorted(r["path"] for r in rows("show", CASES))


def meaning(case):
    record = case.record
    tensors = [
        (n, replace(t, values=None), t.has_values and case.read_tensor(n, t).tobytes()) for n, t in record.all_tensors
    ]
    return record.op, record.args, record.params, record.criteria, record.outcome.ignored, tensors


@pytest.mark.parametrize("to", ["prototxt", "json"])
@pytest.mark.parametrize("values", ["text", "hex", "file"])
def test_all_survive_export(to, values):
    written = rows("export", CASES, "--to", to, "--values", values, "-o", "out")
    for case, row in zip(optrace.load(CASES), written, strict=True):
        assert meaning(*optrace.load(row["path"])) == meaning(case), case.path


def test_stored_outputs_pass_numpy():
    verdicts = rows("replay", CASES, "--ops", "fft;logspace", "--impl", write("references.py", REFERENCES))
    assert {(row["op"], row["status"]) for row in verdicts} == {("fft", "pass"), ("logspace", "pass")}


def test_pytorch_passes_against_numpy():
    pytest.importorskip("torch")
    modules = ("--impl", write("kernels.py", KERNELS), "--ref", write("references.py", REFERENCES))
    verdicts = rows("replay", CASES, "--ops", "abs;log;sqrt;div", *modules)
    assert {(row["op"], row["status"]) for row in verdicts} == {(op, "pass") for op in ("abs", "log", "sqrt", "div")}
