"""Which values a case keeps, and in which encoding."""

import json
from pathlib import Path

import numpy as np
import pytest

import optrace
from disk_support import run_with_ops
from recording_support import run_program
from support import record, rows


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
    run_program(GEN_CASE=2, **variables)
    case = json.loads(optrace.load(".", "outer")[0].path.read_text())
    assert small in case["tensors"]["ids"]["values"]
    assert large in case["tensors"]["x"]["values"]
    assert ("omitted" in case["outcome"]["tensors"]["result"]["values"]) == (large == "omitted")


def test_outputs_can_be_left_out():
    run_program(GEN_CASE=2, GEN_CASE_DUMP_DATA_OUTPUT=0)
    assert {row["status"] for row in rows("replay", "--impl", "program.py", Path("gen_case").absolute(), status=2)} == {
        "ran"
    }


def test_limit_keeps_values_for_the_first_cases_and_counts_every_call():
    assert "GEN_CASE_LIMIT" in run_program(GEN_CASE=2, GEN_CASE_LIMIT=2).stderr
    listed = rows("ls", "--ops", "other")
    assert (sum(row["values"] for row in listed), sum(row["calls"] for row in listed)) == (2, 3)


def test_mode_1_keeps_no_returned_numbers():
    case = record(lambda x: (float(x.sum()), x.sum(), str(x)), np.array([1234.5]), mode=1)
    assert "1234" not in case.path.read_text().replace(case.id, "")


def test_a_forked_child_has_a_limit_of_its_own():
    program = """
        step(np.zeros(2))
        os.wait() if os.fork() else step(np.ones(2))
    """
    run_with_ops(program, GEN_CASE=2, GEN_CASE_LIMIT=1)
    assert [row["values"] for row in rows("ls")] == [True, True]


def test_an_input_that_only_a_later_call_reshapes_counts_as_changed():
    @optrace.op
    def reshape_if_positive(x):
        if x[0] > 0:
            x.shape = (2, 2)

    with optrace.capture(2):
        for value in (-1.0, -2.0, 3.0):
            reshape_if_positive(np.full(4, value))
    changes = {case.arguments()[0][0][0]: case.record.outcome.changed for case in optrace.load()}
    assert changes[-1.0] == changes[-2.0] == {}
    assert changes[3.0]["x"].shape == (2, 2)
