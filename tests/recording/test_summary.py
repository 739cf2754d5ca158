"""The summary at exit."""

from pathlib import Path

import pytest

from recording_support import run_program
from support import cli, python, write


def test_the_summary_names_misses_and_the_next_command():
    summary = run_program(GEN_CASE=1, GEN_CASE_OP_NAME="other;outr").stderr
    assert "recorded 3 calls as 1 case" in summary
    assert "'outr' matched no op (did you mean outer" in summary
    assert "next: optrace ls" in summary
    assert "Traceback" not in summary


def test_a_run_without_calls_is_not_mistaken_for_an_older_one():
    run_program(GEN_CASE=1)
    assert "recorded no calls" in python("-c", "import optrace", GEN_CASE=1).stderr
    assert len(list(Path("gen_case").glob("calls-*"))) == 2


def test_a_hook_is_suggested_only_to_a_run_that_has_none():
    pytest.importorskip("torch")
    program = write("program.py", "import sys, torch; sys.exit(1)")
    assert "use optrace run --hook torch" in cli("run", program, status=1).stderr
    summary = cli("run", "--hook", "torch", program, status=1).stderr
    assert "recorded no calls" in summary
    assert "next:" not in summary
