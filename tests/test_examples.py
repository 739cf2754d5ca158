import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, cli, python, rows, statuses

EXAMPLES = ROOT / "examples"


def test_the_demo():
    environ = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["sh", EXAMPLES / "demo/run.sh"], env=environ, capture_output=True, text=True, check=True)
    assert "6 fail" in done.stdout
    assert done.stdout.count("9 cases: 9 pass") == 2
    assert "FAIL softmax (values)" in done.stdout


def test_the_small_concatenations():
    pytest.importorskip("torch")
    run = (EXAMPLES / "cat/run.py", "--max-elements", "2e6")
    assert python(*run, "--json").stdout.count('"metrics":{"rms":0.0}') == 6
    assert "6 fail" in python(*run, "--impl", EXAMPLES / "cat/skips_last.py", check=False).stdout


def test_logical_ops():
    pytest.importorskip("torch")
    ops = EXAMPLES / "logical/ops.py"
    python(ops, GEN_CASE=2)
    assert statuses("--impl", ops, "--ref", EXAMPLES / "logical/reference.py") == ["pass"] * 38
    assert "fail" in statuses("--impl", EXAMPLES / "logical/wrong_broadcast.py", status=1)


def test_logical_ops_on_a_compiled_engine():
    pytest.importorskip("torch")
    ops = EXAMPLES / "logical/ops.py"
    python(ops, GEN_CASE=2, GEN_CASE_OP_NAME="operator_xor;bitwise_not")
    assert statuses("--impl", ops, "--compile", "--timeout", 2) == ["pass"] * 9
    assert set(statuses("--impl", ops, "--compile", status=2, TORCHDYNAMO_DISABLE=1)) == {"skipped"}


def test_porting_a_model():
    pytest.importorskip("transformers")
    pytest.importorskip("triton")
    cli("run", "--mode", 2, "--hook", "torch", EXAMPLES / "port_a_model/generate.py", "--tiny")
    verdicts = rows("replay", "--impl", EXAMPLES / "port_a_model/port.py", status=1, TRITON_INTERPRET=1)
    judged = {(row["op"], row["status"]) for row in verdicts if row["status"] != "skipped"}
    assert judged == {("aten.silu.default", "pass"), ("aten.mean.dim", "pass"), ("aten.neg.default", "fail")}
