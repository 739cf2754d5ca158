"""The mode and the mask, as real programs get them from their environment."""

import json
from pathlib import Path

import pytest

import optrace
from support import cli, python, rows, write

PROGRAM = """
    import os, numpy as np, optrace

    @optrace.op
    def inner(x): return x + 1

    @optrace.op(args={"ids": optrace.Arg(real=True)})
    def outer(x, ids): return inner(x)[ids]

    @optrace.op
    def other(x, scale=2): return x * scale

    os.makedirs("elsewhere", exist_ok=True)
    os.chdir("elsewhere")
    for i in range(3):
        outer(np.arange(1000.0) + i + 0.125, np.array([7, 9]))
        print(other(np.arange(4.0) + i, scale=3).sum())
"""


@pytest.fixture(autouse=True)
def program():
    write("program.py", PROGRAM)


def recorded():
    """Each op, and whether its cases have values."""
    return {case.op: case.record.has_exact_inputs for case in optrace.load(".")} if Path("gen_case").exists() else {}


@pytest.mark.parametrize(
    ("mode", "mask", "expected"),
    [
        (0, "+outer", {}),
        (1, "", {"outer": False, "other": False}),
        (2, "all", {"outer": True, "other": True}),
        (3, "all", {}),
        (1, "other", {"other": False}),
        (2, " other ;; ", {"other": True}),
        (1, "+other", {"outer": False, "other": True}),
        (3, "+other", {"other": True}),
        (2, "-other", {"outer": True}),
        (1, "o?her;-nothing", {"outer": False, "other": False}),
        (1, "-o*;other", {"other": False}),
        (1, "+ot*;-o*", {"other": True}),
        (2, "inner", {"inner": True}),
        (2, "inn*", {}),
        (2, "-outer", {"other": True}),
    ],
)
def test_mode_and_mask(mode, mask, expected):
    assert python("program.py", GEN_CASE=mode, GEN_CASE_OP_NAME=mask).stdout.split() == ["18.0", "30.0", "42.0"]
    assert recorded() == expected


def test_internal_ops_name_their_parent():
    python("program.py", GEN_CASE=1, GEN_CASE_DUMP_INTERNAL="ON")
    outer, inner, other = rows("log")[:3]
    assert (inner["op"], inner["parent"], other["parent"]) == ("inner", outer["call"], None)


@pytest.mark.parametrize(
    ("variables", "small", "large"),
    [
        ({}, "hex", "file"),
        ({"GEN_CASE_DUMP_DATA": 1}, "numbers", "numbers"),
        ({"GEN_CASE_DUMP_DATA": 2}, "hex", "hex"),
        ({"GEN_CASE_DUMP_DATA_FILE": 1}, "file", "file"),
        ({"GEN_CASE_DUMP_DATA": 0}, "hex", "omitted"),
    ],
)
def test_encodings(variables, small, large):
    python("program.py", GEN_CASE=2, **variables)
    case = json.loads(optrace.load(".", "outer")[0].path.read_text())
    assert small in case["tensors"]["ids"]["values"]
    assert large in case["tensors"]["x"]["values"]
    assert ("omitted" in case["outcome"]["tensors"]["result"]["values"]) == (large == "omitted")


def test_outputs_can_be_left_out():
    python("program.py", GEN_CASE=2, GEN_CASE_DUMP_DATA_OUTPUT=0)
    assert {row["status"] for row in rows("replay", "--impl", "program.py", Path("gen_case").absolute(), status=2)} == {
        "ran"
    }


def test_limit_keeps_values_for_the_first_cases_and_counts_every_call():
    assert "GEN_CASE_LIMIT" in python("program.py", GEN_CASE=2, GEN_CASE_LIMIT=2).stderr
    listed = rows("ls", "--ops", "other")
    assert (sum(row["values"] for row in listed), sum(row["calls"] for row in listed)) == (2, 3)


def test_past_the_disk_limit_capture_goes_on_without_values():
    assert "goes on without values" in python("program.py", GEN_CASE=2, GEN_CASE_MAX_BYTES="20kB").stderr
    assert sum(path.stat().st_size for path in Path("gen_case").rglob("*.bin")) <= 20_000
    listed = rows("ls")
    assert sum(row["calls"] for row in listed) == 6
    assert {row["values"] for row in listed} == {True, False}


@pytest.mark.parametrize(
    ("name", "value", "valid"),
    [
        ("GEN_CASE", "on", "2 (cases with values)"),
        ("GEN_CASE_MAX_BYTES", "lots", "500MB"),
        ("GEN_CASE_LIMIT", "-1", "such as 3"),
    ],
)
def test_a_bad_variable_leaves_capture_off_with_one_message(name, value, valid):
    (message,) = python("program.py", **{"GEN_CASE": 2, name: value}).stderr.splitlines()
    assert name in message
    assert valid in message
    assert recorded() == {}


def test_the_same_mistake_in_an_argument_raises():
    for mistake in (
        lambda: optrace.set_mode(7),
        lambda: optrace.capture("2"),
        lambda: optrace.capture(1, hooks=["tf"]),
    ):
        with pytest.raises(optrace.UsageError):
            mistake()
    with pytest.raises(optrace.UsageError, match="did you mean weight"):
        optrace.op(args={"wieght": optrace.Arg()})(lambda weight: None)


def test_the_summary_names_misses_and_the_next_command():
    summary = python("program.py", GEN_CASE=1, GEN_CASE_OP_NAME="other;outr").stderr
    assert "recorded 3 calls as 1 case" in summary
    assert "'outr' matched no op (did you mean outer" in summary
    assert "next: optrace ls" in summary


def test_mode_3_prints_a_line_before_and_after():
    before, after = python("program.py", GEN_CASE=3, GEN_CASE_OP_NAME="other").stderr.splitlines()[:2]
    assert all(word in before for word in ("call other", "thread=", "scale=3", "x=float64[4] cpu @0x"))
    assert "return other" in after


def test_the_log_file_is_json_that_the_log_command_reads():
    assert python("program.py", GEN_CASE=3, GEN_CASE_LOG="log-{rank}.jsonl", RANK=5).stderr == ""
    assert json.loads(Path("log-5.jsonl").read_text().splitlines()[-1])["calls"] == 6
    assert [row["op"] for row in rows("log", "log-5.jsonl")] == ["outer", "other"] * 3


def test_commands_record_nothing_in_a_shell_that_has_capture_on():
    python("program.py", GEN_CASE=2)
    before = sorted(Path("gen_case").rglob("*"))
    assert "recorded" not in cli("replay", Path("gen_case").absolute(), "--impl", "program.py", GEN_CASE=2).stderr
    assert sorted(Path("gen_case").rglob("*")) == before


def test_secrets_on_the_command_line_stay_out_of_the_log():
    python("program.py", "--hf-token", "hunter2", "--api_key=hunter2", "https://me:hunter2@localhost/x", GEN_CASE=1)
    assert "hunter2" not in next(Path("gen_case").glob("calls-*")).read_text()
