"""The replay command: its options, reports and exit statuses."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import optrace
from replay_support import record_forty_cases
from support import cli, python, statuses, write

cases = pytest.fixture(record_forty_cases, autouse=True)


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
