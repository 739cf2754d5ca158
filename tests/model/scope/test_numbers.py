"""The ways to write a choice of steps or ranks."""

import numpy as np
import pytest

import optrace
from scope_support import run_steps
from support import cli, write


def recorded_steps(steps):
    with optrace.capture(1, steps=steps):
        run_steps()
    return sorted(case.record.tensors["x"].shape[0] - 1 for case in optrace.load("."))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("1-2,4", [1, 2, 4]),
        (" 1 - 2 ; 4, ", [1, 2, 4]),
        ("1\N{EN DASH}2\N{NO-BREAK SPACE}4\r\n", [1, 2, 4]),
        ("4-", [4, 5]),
        ("", [0, 1, 2, 3, 4, 5]),
        (0, [0]),
        (range(1, 3), [1, 2]),
        ([4, np.int64(1)], [1, 4]),
    ],
)
def test_spellings_of_steps(steps, expected):
    assert recorded_steps(steps) == expected


@pytest.mark.parametrize("steps", ["-1", "3-1", "1..3", "1:3", "1,000", "1.5", "last", "1 - 2 - 3", -1, 1.5, [], [-2]])
def test_steps_that_could_be_misread_are_refused(steps):
    with pytest.raises(optrace.UsageError, match="step"):
        optrace.capture(1, steps=steps)


def test_a_mistake_stops_the_command_before_the_program_starts():
    program = write("program.py", "print('ran')")
    done = cli("run", "--ranks", "signal", program, status=2)
    assert "'signal' is not a rank" in done.stderr
    assert "GEN_CASE_STEPS='9-3' is not valid" in cli("run", program, status=2, GEN_CASE_STEPS="9-3").stderr
    assert not done.stdout
