"""`optrace.step()`, and recording only the chosen steps."""

from pathlib import Path

import numpy as np
import pytest

import optrace
from scope_support import LOOP, logged_steps, run_steps, scale
from support import cli, python, write


@pytest.mark.parametrize(("mode", "log"), [(2, ""), (3, "log.jsonl")])
def test_only_the_chosen_steps_are_logged_and_the_summary_says_what_matched_nothing(mode, log):
    done = cli("run", "--mode", mode, "--steps", "1-2,4,90", write("loop.py", LOOP), GEN_CASE_LOG=log)
    assert logged_steps(log or ".") == [1, 2, 4]
    summary = Path(log).read_text() if log else done.stderr
    assert "counted 6 steps by optrace.step()" in summary
    assert "--steps 90 matched no call" in summary
    assert "--steps 4 matched" not in summary


def test_a_program_without_steps_is_told_how_to_have_them():
    program = write("program.py", LOOP.replace("optrace.step()", ""))
    done = python(program, GEN_CASE=1, GEN_CASE_STEPS=3)
    assert "recorded no calls" in done.stderr
    assert "--steps 3 matched no call: no step ended; call optrace.step()" in done.stderr
    assert "decorate" not in done.stderr


def test_each_block_counts_from_0_and_an_inner_block_goes_on_with_the_count():
    with optrace.capture(1, steps=1):
        run_steps(3)
    with optrace.capture(1, steps=1):
        run_steps(3)
        with optrace.capture(1, steps="4-"):
            run_steps(3)
    assert logged_steps() == [1, 1, 4, 5]


def test_steps_that_end_outside_the_blocks_number_them_all():
    for _ in range(4):
        with optrace.capture(1, steps="2-"):
            scale(np.ones(1))
        optrace.step()
    assert logged_steps() == [2, 3]


def test_with_capture_off_a_step_loads_only_the_standard_library():
    code = "import sys, optrace; optrace.step(); print({'numpy', 'wrapt', 'msgspec'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"
