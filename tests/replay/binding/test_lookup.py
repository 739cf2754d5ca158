"""Finding an op's implementation in the user's modules."""

from pathlib import Path

import pytest

from replay_support import record_forty_cases
from support import cli, hand_written, python, rows, statuses, write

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


MODEL = """
    import numpy as np, optrace
    class Norm:
        @optrace.op("lib.Norm.forward")
        def forward(self, x): return x / np.abs(x).max()
    if __name__ == "__main__":
        Norm().forward(np.arange(1.0, 4))
"""
CLAIM = "import optrace\nfrom lib import Norm\n@optrace.implements({!r})\ndef kernel(self, x): return x / x.max()"


def test_a_mistyped_claim_does_not_let_the_original_run_in_its_place():
    python(write("lib.py", MODEL), GEN_CASE=2)
    options = ("replay", "--ops", "lib.*", "--impl", "mine.py")
    write("mine.py", CLAIM.format("lib.Norm.froward"))
    (row,) = rows(*options, status=1)
    assert row["status"] == "error"
    assert "'lib.Norm.froward' matches no case (did you mean lib.Norm.forward" in row["reason"]
    write("mine.py", CLAIM.format("lib.Norm.forward") + "  # corrected")
    assert [(row["status"], row["notes"]) for row in rows(*options)] == [("pass", [])]


def test_json_says_when_the_original_ran():
    python(write("lib.py", MODEL), GEN_CASE=2)
    (row,) = rows("replay", "--ops", "lib.*", "--impl", write("mine.py", CLAIM.format("double")))
    assert row["status"] == "pass" and "compared with its own results" in row["notes"][0]


@pytest.mark.parametrize(
    ("op", "source"),
    [
        ("savetxt", "from numpy import *"),
        ("savetxt", "from numpy import savetxt\ndef double(x): return x + x"),
        ("save", "from tools import save\ndef double(x): return x + x"),
        ("Writer.save", "from tools import Writer\ndef double(x): return x + x"),
        ("Mine.save", "from tools import Writer\nclass Mine(Writer): pass\n__all__ = ['Mine']"),
    ],
)
def test_a_case_cannot_run_what_the_module_only_imports(op, source):
    write("tools.py", "import numpy\ndef save(*args): numpy.savetxt(*args)\nclass Writer: save = staticmethod(save)")
    case = hand_written(op=op, source=f"tools:{op}", args=["written.txt", [1]])
    (row,) = rows("replay", case, "--impl", write("kernels.py", source), status=1)
    assert row["status"] == "error" and "__all__" in row["reason"]
    assert not Path("written.txt").exists()


def test_a_case_cannot_pass_an_imported_function_for_the_kernel_to_call():
    case = hand_written(args=[{"name": "numpy:savetxt"}, "written.txt"])
    source = "from numpy import savetxt\ndef f(activation, x): return activation(x, [1])"
    assert statuses(case, "--impl", write("kernels.py", source), status=2) == ["skipped"]
    assert not Path("written.txt").exists()


@pytest.mark.parametrize(
    "source",
    [
        "from tools import double\n__all__ = ['double']\ndef other(): pass",
        "import tools\ndouble = tools.double",
        "import functools, numpy\ndouble = functools.partial(numpy.multiply, 2)",
        "from pack.inner import double\ndef other(): pass",
    ],
)
def test_a_module_offers_what_it_assigns_lists_or_has_in_its_own_package(source):
    for path in ("pack/tools.py", "pack/inner.py"):
        write(path, "def double(x): return x + x")
    if "pack.inner" in source:
        write("pack/__init__.py", "")
    assert set(statuses("--impl", write("pack/kernels.py", source), PYTHONPATH=".")) == {"pass"}


def test_an_op_with_two_dots_in_its_name_does_not_import_pytorch():
    source = "import sys, optrace\n@optrace.implements('a.b.c')\ndef f(): assert 'torch' not in sys.modules; return 1"
    case = hand_written(op="a.b.c", outcome={"result": 1})
    assert statuses(case, "--impl", write("kernels.py", source)) == ["pass"]


def test_a_class_that_the_reference_lacks_is_not_blamed_on_the_kernel():
    case = hand_written(args=[{"object": "model:Options", "fields": {}}])
    write("kernel.py", "class Options: pass\ndef f(options): return 1")
    (row,) = rows(
        "replay",
        case,
        "--impl",
        "kernel.py",
        "--ref",
        write("truth.py", "def f(options): return 1"),
        status=2,
    )
    assert "reference" in row["reason"] and "the module truth does not define or import model:Options" in row["reason"]


@pytest.mark.parametrize("option", ["--impl", "--ref"])
def test_nothing_else_runs_in_place_of_a_function_that_is_only_imported(option):
    write("wrong.py", "def double(x): return x")
    write("imports.py", "from wrong import double\ndef other(): pass")
    found = rows("replay", option, "imports.py", "--impl", write("right.py", "def double(x): return x + x"), status=1)
    assert all(row["status"] == "error" and "imports only imports double" in row["reason"] for row in found)


def test_a_file_that_defines_nothing_offers_the_users_code_that_it_imports():
    write("build/fast.py", "def double(x): return x + x")
    shim = write("shim.py", "import sys\nsys.path.append('build')\nfrom fast import *\n__version__ = '1'")
    assert set(statuses("--impl", shim)) == {"pass"}


def test_a_claim_that_would_never_run_is_an_error():
    claim = "@optrace.implements('double')\ndef {}(x): return x + x\n"
    write("twice.py", "import optrace\n" + claim.format("first") + claim.format("second"))
    assert "both claim double" in cli("replay", "--impl", "twice.py", status=1).stdout
    python(write("lib.py", MODEL), GEN_CASE=2)
    write("claims.py", CLAIM.format("lib.Norm.forward"))
    (row,) = rows("replay", "--ops", "lib.*", "--impl", write("all.py", "import claims\nfrom lib import *"), status=1)
    assert "is claimed in claims" in row["reason"]
