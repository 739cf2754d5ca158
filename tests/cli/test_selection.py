"""Choosing steps, modules and ranks among recorded calls, in `log`, `ls`, `replay` and `export`."""

import optrace
from scope_support import LOOP, logged_steps, run_steps
from support import ROOT, cli, python, rows, write


def test_each_command_takes_the_cases_of_the_chosen_steps():
    with optrace.capture(2):
        run_steps()
    ids = sorted(row["id"] for row in rows("log") if row["step"] in (1, 4))
    assert len(ids) == 2
    assert logged_steps("--steps", "1,4", "--ranks", 0) == [1, 4]
    for command in (["ls"], ["replay", "--impl", ROOT / "tests/scope_support.py"], ["export", "-o", "kept"]):
        assert sorted(row["id"] for row in rows(*command, "--steps", "1,4")) == ids
    assert "no call log here" in cli("ls", "kept", "--steps", 1, status=2).stderr


def test_an_entry_that_matches_nothing_is_an_error_that_says_what_was_recorded():
    with optrace.capture(1, steps="1-3"):
        run_steps()
    done = cli("ls", "--steps", "2,5", status=2)
    assert "--steps 5 matches no recorded call (the recorded steps: 1-3)" in done.stderr
    assert "not recorded: the calls outside --steps 1-3" in done.stdout
    assert "'attn' matches no recorded call" in cli("replay", "--modules", "attn", status=2).stderr
    assert "--ranks 1 matches no recorded call" in cli("log", "--ranks", 1).stderr


def test_the_command_that_captures_a_crash_names_its_step():
    program = write("program.py", LOOP.replace("return x * factor", "x.size < 4 or __import__('os')._exit(1)"))
    python(program, check=False, GEN_CASE=1)
    assert "GEN_CASE_OP_NAME='+scale;-*' GEN_CASE_STEPS=3 <your command>" in cli("ls").stdout
