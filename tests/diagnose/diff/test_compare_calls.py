"""What `optrace diff` says of a call that is random, did not return, or cannot be compared."""

from pathlib import Path

import numpy as np
import pytest

import optrace
from diff_support import PROGRAM, START, adding, called, capture, found, network
from support import cli, python, rows, write


def test_a_case_that_was_edited_under_its_old_name_is_read():
    for folder in "ab":
        capture(folder, called(np.negative, np.float32([1, 2])))
    (case,) = Path("b/gen_case/f").glob("*.json")
    case.write_text(case.read_text().replace("000080bf", "000080c0"))  # -1 becomes -4
    assert found() == [("cause", "f")]


def test_a_random_op_is_called_random():
    for folder in "ab":
        capture(folder, optrace.op("draw", random=True)(adding(ord(folder))), START)
    assert found() == [("random", "draw")]


@pytest.mark.parametrize("modes", [(1, 1), (2, 1)])
def test_values_that_were_not_kept_are_never_equal(modes):
    for folder, mode in zip("ab", modes, strict=True):
        capture(folder, network, mode=mode)
    assert {status for status, _ in found(status=2)} == {"unknown"}
    assert "not known to agree: 12 calls could not be compared" in cli("diff", "a", "b", status=2).stdout


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_a_lost_case_is_unknown_and_stops_nothing(damage):
    capture("a", network)
    capture("b", network)
    damage(optrace.load("b", ops="tanh")[0].path)
    assert found(status=2) == [("unknown", "tanh")]


@pytest.mark.parametrize(("fault", "words"), [("1 / 0", "raised ZeroDivisionError"), ("os._exit(9)", "never finished")])
def test_a_call_that_did_not_return(fault, words):
    python(write("program.py", PROGRAM), GEN_CASE=2, GEN_CASE_DIR="a")
    python("program.py", GEN_CASE=2, GEN_CASE_DIR="b", FAULT=fault, check=False)
    cause, missing = rows("diff", "a", "b", status=1)
    assert (cause["status"], missing["status"]) == ("cause", "only_a")
    assert f"in A it returned; in B it {words}" in cause["reason"]


def test_calls_that_have_no_values_prove_nothing():
    for folder in "ab":
        capture(folder, optrace.op("log")(lambda text: None), "step")
    assert "None of these calls has values" in cli("diff", "a", "b", status=2).stdout
