"""The replay command: look-up, isolation, reports and exit statuses."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import optrace
from support import cli, python, rows, statuses, write


@pytest.fixture(autouse=True)
def cases():
    with optrace.capture(2):
        for i in range(40):
            optrace.op("double")(lambda x: x * 2)(np.full(3, i + 1.0))


def by_input(*args, status):
    verdicts = {row["id"]: row for row in rows("replay", *args, status=status)}
    return {int(case.arguments()[0][0][0]): verdicts[case.id] for case in optrace.load()}


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_segfault_or_a_hang_costs_one_case_and_is_blamed_on_it(jobs):
    impl = """
        import ctypes, os
        def double(x):
            print("noise"), os.write(1, b"more noise")
            if x[0] == 7: ctypes.string_at(0)
            if x[0] == 19: ctypes.PyDLL(None).pause()
            if x[0] == 23: os._exit(0)
            if x[0] == 31: ctypes.memset(x.ctypes.data, 0, 32)
            return x + x
    """
    verdicts = by_input("--impl", write("impl.py", impl), "--timeout", 2, "-j", jobs, status=1)
    failures = {i: row["status"] for i, row in verdicts.items() if row["status"] != "pass"}
    assert failures == {7: "crash", 19: "crash", 23: "crash", 31: "fail"}
    assert "SIGSEGV" in verdicts[7]["reason"]
    assert "timeout" in verdicts[19]["reason"]


def test_a_slow_import_does_not_count_against_the_timeout():
    write("impl.py", "import time\ntime.sleep(1.5)\ndef double(x): return x + x")
    assert set(statuses("--impl", "impl.py", "--timeout", 1)) == {"pass"}


def test_a_reference_that_crashes_is_not_the_kernels_fault():
    write("impl.py", "def double(x): return x + x")
    write("ref.py", "import os\ndef double(x): return os.abort() if x[0] == 5 else x * 2")
    assert by_input("--impl", "impl.py", "--ref", "ref.py", status=0)[5]["status"] == "skipped"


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


def test_usage_errors():
    assert "no such file" in cli("replay", "--impl", "absent.py", status=2).stderr
    assert "SyntaxError" in cli("replay", "--impl", write("broken.py", "def"), status=2).stderr
    assert "did you mean double" in cli("replay", "--ops", "duble", status=2).stderr
    assert "the metrics are" in cli("replay", "--criteria", "diff9=1", status=2).stderr
    assert "Nothing was compared" in cli("replay", status=2).stdout


def test_strict_fails_what_was_not_compared_but_not_what_is_random():
    write("impl.py", "def double(x): return x + x\ndef noise(x): return x")
    with optrace.capture(2):
        optrace.op("noise", random=True)(np.sin)(np.ones(2))
    cli("replay", "--impl", "impl.py", "--strict", "--no-isolate")
    with optrace.capture(2):
        optrace.op(np.cos)(np.ones(2))
    assert "covers 2 of 3 ops" in cli("replay", "--impl", "impl.py").stdout
    cli("replay", "--impl", "impl.py", "--strict", status=1)


def test_junit_and_kept_failures():
    write("impl.py", "def double(x):\n    assert x[0] != 2, '<\\0>'\n    return x if x[0] == 1 else x + x")
    cli("replay", "--impl", "impl.py", "--junit-xml", "out/junit.xml", "--keep-failed", "failed", status=1)
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["40", "1", "1"]
    assert sorted(statuses("failed", "--impl", "impl.py", status=1)) == ["error", "fail"]


def test_equal_inputs_with_different_outputs_are_two_cases_and_a_conflict():
    with optrace.capture(2):
        optrace.op("double")(lambda x: x * 3)(np.full(3, 1.0))
    assert "Conflict" in cli("replay", "--impl", write("impl.py", "def double(x): return x + x"), status=1).stdout


def test_a_reference_that_lacks_the_op_is_pointed_out():
    write("impl.py", "def double(x): return x + x")
    write("ref.py", "def duble(x): return x + x")
    assert "--ref does not implement double" in cli("replay", "--impl", "impl.py", "--ref", "ref.py").stdout


def test_one_run_of_several_can_be_replayed():
    write("impl.py", "import optrace\n@optrace.op\ndef double(x): return x + x")
    python("-c", "import impl; impl.double(21)", GEN_CASE=2)
    (log,) = [path for path in Path("gen_case").glob("calls-*") if not path.stem.endswith(f"-{os.getpid()}")]
    run = json.loads(log.read_text().partition("\n")[0])["run"]
    assert statuses("--impl", "impl.py", "--run", run) == ["pass"]
