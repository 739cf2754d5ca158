"""Finding an op's implementation in the user's modules."""

import pytest

from replay_support import record_forty_cases
from support import cli, statuses, write

cases = pytest.fixture(record_forty_cases, autouse=True)


def test_look_up_goes_by_claim_then_op_then_function_name():
    claim = "import optrace\n@optrace.implements('double', dtypes=['%s'])\ndef _(x): return x + x\n"
    decorated = "import optrace\n@optrace.op('double')\ndef kernel(x): return %s\n"
    named = "def double(x): return x\n"
    assert set(statuses("--impl", write("a.py", claim % "float64" + decorated % "x" + named))) == {"pass"}
    assert set(statuses("--impl", write("b.py", decorated % "x + x" + named))) == {"pass"}
    assert set(statuses("--impl", write("c.py", claim % "int32"), "--impl", "b")) == {"pass"}
    assert "not for float64" in cli("replay", "--impl", "c.py", status=2).stdout


def test_two_files_of_one_name_are_two_modules():
    write("fast/ops.py", "def double(x): return x")
    write("slow/ops.py", "def double(x): return x + x")
    assert set(statuses("--impl", "fast/ops.py", "--ref", "slow/ops.py", status=1)) == {"fail"}
