"""The pytest plugin, in real pytest sessions."""

import json
import re
import shutil

import numpy as np
import pytest

import optrace
from support import python, write

KERNELS = """
    import os

    def negate(x): return -x
    def double(x): return x * 3
    def square(x): os.abort()
    def Scale(x, factor): return x * factor
"""
IMPL = ("--optrace-impl", "my_kernels.py")
OUTCOMES = {"double": "FAILED", "halve": "SKIPPED", "negate": "PASSED", "square": "FAILED"}


@pytest.fixture(autouse=True)
def corpus(own_folder):
    write("my_kernels.py", KERNELS)
    functions = {"negate": lambda x: -x, "double": lambda x: 2 * x, "square": lambda x: x * x, "halve": lambda x: x / 2}
    with optrace.capture(2):
        for name, function in functions.items():
            optrace.op(name)(function)(np.arange(4.0))
        optrace.tap("hidden", np.ones(2))  # It has nothing to run, so it gets no test.


def session(*args, status=0, **variables):
    """Without the other plugins that happen to be installed, which are slow to load."""
    plugin = ("-p", "optrace.pytest_plugin")
    done = python("-m", "pytest", "-v", *plugin, *args, check=False, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **variables)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def outcomes(output):
    return dict(re.findall(r"^optrace::(\w+)\S* .*?(PASSED|FAILED|SKIPPED)", output, re.MULTILINE))


def ids(*args, **variables):
    return re.findall(r"^optrace::\S+", session("--collect-only", "-qq", *args, **variables), re.MULTILINE)


def test_each_case_is_a_test_and_a_crash_fails_only_its_own():
    output = session("--optrace-cases", "gen_case", *IMPL, status=1)
    assert outcomes(output) == OUTCOMES
    assert "3 of 4 elements wrong" in output and "SIGABRT" in output


def test_k_selects_and_strict_fails_what_was_skipped():
    assert outcomes(session(*IMPL, "-k", "negate or halve")) == {"halve": "SKIPPED", "negate": "PASSED"}
    assert outcomes(session(*IMPL, "-k", "halve", "--optrace-strict", status=1)) == {"halve": "FAILED"}


def test_ids_are_the_same_wherever_the_cases_lie():
    shutil.copytree("gen_case", "else/where")
    expected = [f"optrace::{case.op}[{case.id}]" for case in optrace.load(ops=list(OUTCOMES))]
    assert ids("--optrace-cases", "gen_case", "--optrace-cases", "gen_case/halve") == expected
    assert ids("--optrace-cases", "else/where") == expected


@pytest.mark.parametrize("options", [(), ("-p", "xdist.plugin", "-n", 1)])
def test_ids_work_as_arguments(options):
    write("test_own.py", "def test_own(): assert False")
    (negate,) = optrace.load(ops="negate")
    output = session(*IMPL, f"optrace::negate[{negate.id}]", "optrace::double", *options, status=1)
    assert " 1 failed, 1 passed in" in output and "3 of 4 elements wrong" in output


def test_a_printed_id_works_beside_paths_and_outside_the_root_folder(monkeypatch):
    write("pytest.ini", "[pytest]")
    monkeypatch.chdir(write("tests/test_own.py", "def test_own(): pass").parent)
    options = ("--optrace-cases=../gen_case", "--optrace-impl=../my_kernels.py")
    printed_id = re.search(r"^FAILED (\S+)", session(*options, "-k", "double", status=1), re.MULTILINE)[1]
    assert " 1 failed, 1 passed in" in session(*options, printed_id, "test_own.py", status=1)


def test_the_id_of_a_stress_test_needs_no_option_and_a_mistyped_id_is_an_error():
    assert " 1 passed in" in session(*IMPL, "optrace::negate[stress-layout]")
    assert "no case has the test optrace::negat (did you mean negate" in session(*IMPL, "optrace::negat", status=2)


def test_last_failed():
    session(*IMPL, "-k", "double or negate", status=1)
    assert outcomes(session(*IMPL, "--last-failed", status=1)) == {"double": "FAILED"}


def test_xdist():
    pytest.importorskip("xdist")
    assert "2 failed, 1 passed, 1 skipped" in session("-p", "xdist.plugin", "-n", 2, *IMPL, status=1)


def test_it_is_installed_and_inert_until_asked():
    test = """
        import sys

        def test_own():
            assert "optrace.pytest_plugin" in sys.modules and "optrace.store" not in sys.modules
    """
    assert " 1 passed" in python("-m", "pytest", write("test_own.py", test), JSON_PATH="missing").stdout


def test_suites_come_from_json_path():
    tensors = [{"shape": [3], "dtype": "float32"}]
    cases = [{"operation": op, "input_tensors": tensors, "params": {"factor": 2}} for op in ("Scale", "Shift")]
    write("suites/small.json", json.dumps({"test_cases": cases}))
    write("reference.py", "def Scale(x): return x + x")
    output = session(*IMPL, "--optrace-ref", "reference.py", status=1, JSON_PATH="suites")
    assert outcomes(output) == {"Scale": "PASSED", "Shift": "FAILED"} and "Scale[small-0_case]" in output


def test_what_cannot_be_read_is_a_failure_that_names_the_cause():
    assert "missing: no such file or folder" in session(*IMPL, status=2, JSON_PATH="missing")
    write("gen_case/negate/empty.json", '{"test_cases": []}')
    output = session("--optrace-cases", "gen_case/negate", *IMPL, status=1)
    assert "the suite is empty" in output and "1 failed, 1 passed" in output


@pytest.mark.parametrize("options", [(), ("-p", "xdist.plugin", "-n", 1)])
def test_a_session_that_compared_nothing_fails(options):
    with optrace.capture(1, dir="shapes"):
        optrace.op("negate")(np.negative)(np.arange(4.0))
    assert "nothing was compared" in session("--optrace-cases=shapes", *IMPL, *options, status=1)
    session("--optrace-cases=shapes", *IMPL, "--optrace-ref=my_kernels.py", *options)


def test_the_session_says_when_a_function_only_reproduced_itself():
    assert "compared with its own results" in session(*IMPL, "--optrace-ref=my_kernels.py", "-k", "negate")
