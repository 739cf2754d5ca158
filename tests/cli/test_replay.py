"""The replay command: its options, reports and exit statuses."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import optrace
from replay_support import record_forty_cases
from support import cli, python, rows, statuses, write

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


@pytest.mark.parametrize(("body", "status"), [("ctypes.string_at(0)", "crash"), ("1 / 0", "skipped")])
def test_a_kernel_that_fails_on_guessed_indices_is_no_success(body, status):
    with optrace.capture(1):
        optrace.op("embed")(lambda table, ids: table[ids])(np.ones((5, 2)), np.arange(3))
    write("impl.py", f"import ctypes\ndef double(x): return x + x\ndef embed(table, ids): {body}")
    (row,) = [row for row in rows("replay", "--impl", "impl.py", status=2) if row["op"] == "embed"]
    assert row["status"] == status and "Arg(range=" in row["reason"]


def test_a_reference_that_raises_on_every_case_of_an_op_is_no_success():
    with optrace.capture(2):
        optrace.op("negate")(np.negative)(np.ones(3))
    write("impl.py", "def double(x): return x + x\ndef negate(x): return x")
    write("ref.py", "def double(x): return x * 2\ndef negate(x): return nump.negative(x)")
    assert (
        "The reference ran on no case of negate"
        in cli("replay", "--impl", "impl.py", "--ref", "ref.py", status=2).stdout
    )


@pytest.mark.parametrize("command", [["replay"], ["bench", "--seconds", 0]])
def test_an_unreadable_file_is_a_row(command):
    broken = write("gen_case/double/broken.json", "{")
    found = rows(*command, "--impl", write("impl.py", "def double(x): return x + x"), status=2)
    assert [(row["path"], row["status"]) for row in found if row["status"] != "pass"] == [(str(broken), "skipped")]


@pytest.mark.parametrize("command", ["reduce", "repro"])
def test_an_unreadable_file_is_a_row_for_the_commands_that_take_one_case(command):
    (row,) = rows(command, write("broken.json", "{"), "-o", "out", status=2)
    assert row["path"] == "broken.json" and "truncated" in row["reason"]


@pytest.mark.parametrize(
    "command",
    [["replay", "--impl", "impl.py", "--html"], ["replay", "--impl", "impl.py", "--junit-xml"], ["report", "-o"]],
)
def test_a_report_replaces_only_an_earlier_report(command):
    kernel = write("impl.py", "def double(x): return x + x")
    assert "impl.py exists" in cli(*command, kernel, status=2).stderr
    assert kernel.read_text() == "def double(x): return x + x"
    for _ in range(2):
        cli(*command, "report")


def test_a_case_that_the_run_called_and_that_is_gone_is_reported():
    (log,) = Path("gen_case").glob("calls-*.jsonl")
    run = json.loads(log.read_text().partition("\n")[0])["run"]
    gone = optrace.load()[0]
    gone.path.unlink()
    assert (
        gone.id
        in cli("replay", "--impl", write("impl.py", "def double(x): return x + x"), "--run", run, status=2).stderr
    )


@pytest.mark.parametrize("junit_path", ["report", "sub/../report", "link"])
def test_two_reports_cannot_share_a_file(junit_path):
    Path("sub").mkdir()
    Path("link").symlink_to("report")
    write("impl.py", "def double(x): return x + x")
    done = cli("replay", "--impl", "impl.py", "--html", "report", "--junit-xml", junit_path, status=2)
    assert "--html and --junit-xml" in done.stderr and not Path("report").exists()


def test_calls_that_were_not_recorded_are_reported():
    write("impl.py", "import optrace\n@optrace.op\ndef double(x): return x + x")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, -1))"
    python("-c", f"{limit}\nimport impl\nfor _ in range(400): impl.double(21)", GEN_CASE=2, GEN_CASE_DIR="limited")
    (gap,) = [line for line in cli("ls", "limited").stdout.splitlines() if line.startswith("gap:")]
    assert gap in cli("replay", "limited", "--impl", "impl.py").stdout
    assert gap in cli("replay", "limited", "--impl", "impl.py", "--json").stderr
    assert "gap:" not in cli("replay", "--impl", "impl.py").stdout


def test_a_gap_explains_a_folder_without_cases():
    write("impl.py", "import optrace\n@optrace.op\ndef double(x): return x + x")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))"
    python("-c", f"import impl\n{limit}\nimpl.double(21)", GEN_CASE=2, GEN_CASE_DIR="limited")
    assert "gap: 1 call is missing" in cli("replay", "limited", "--impl", "impl.py", status=2).stderr
