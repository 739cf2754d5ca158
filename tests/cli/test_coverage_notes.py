"""What a choice of steps left out never passes for agreement, or for a run without NaN."""

import numpy as np

import optrace
from scope_support import run_steps
from support import cli


def record(folder, factors=None, **choices):
    with optrace.capture(2, dir=folder, **choices):
        run_steps(factors=factors)


def test_diff_says_which_steps_it_has_not_seen():
    record("a", steps="1-2")
    record("b", {4: 3.0}, steps="1-2")
    assert "leave out the unrecorded calls outside --steps 1-2" in cli("diff", "a", "b").stdout
    assert "--steps 4 matches no recorded call" in cli("diff", "a", "b", "--steps", "1,4", status=2).stdout
    assert "--steps 4 matches no recorded call" in cli("diff", "a", "b", "--steps", 4, status=2).stderr


def test_runs_that_recorded_different_steps_are_compared_where_both_have_calls():
    record("all")
    record("same", steps="2-3")
    record("other", {3: 3.0}, steps="2-3")
    assert "B with --steps 2-3" in cli("diff", "all", "same", status=2).stdout
    cli("diff", "all", "same", "--steps", "2-3")
    assert "step 3" in cli("diff", "all", "other", status=1).stdout


def test_the_search_for_nan_says_which_steps_it_has_not_seen():
    record(".", {4: np.nan}, steps="1-2")
    assert "outside --steps 1-2" in cli("log", "--nan").stdout
    assert "not known to be free of NaN" in cli("log", "--nan", "--steps", "2,4", status=2).stdout
