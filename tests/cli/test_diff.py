"""How `optrace diff` chooses its runs, and what it prints."""

import os
import shutil

from diff_support import (
    PROGRAM,
    blamed,
    capture,
    network,
    stale,
)
from support import cli, python, rows, write


def test_the_text_names_the_call_and_its_cases():
    capture("a", network)
    capture("b", network, {3: stale})
    text, (row,) = cli("diff", "a", "b", status=1).stdout, blamed()
    assert f"The runs part at matmul #{row['b']['call']} at {row['site']}" in text
    assert f"A: {row['a']['path']}\n  B: {row['b']['path']}" in text
    assert "worst at [3, 5]" in text
    assert "12 calls: 6 identical, 1 causing a difference, 5 inheriting a difference." in text


def test_an_op_folder_stands_for_that_op():
    capture("a", network)
    capture("b", network, {5: stale})
    assert [row["op"] for row in rows("diff", "a/gen_case/tanh", "b/gen_case/tanh", status=1)] == ["tanh"]


def test_runs_in_one_folder():
    python(write("program.py", PROGRAM), GEN_CASE=2, GEN_CASE_RUN="first")
    assert "only one run" in cli("diff", ".", status=2).stderr
    python("program.py", GEN_CASE=2, GEN_CASE_RUN="second")
    python("program.py", GEN_CASE=2, GEN_CASE_RUN="third", FACTOR=3)
    assert cli("diff", ".", status=1).stdout.startswith("A: run second in gen_case, 2 calls\nB: run third")
    cli("diff", ".", "--run", "first", "--run", "second")
    assert "first" in cli("diff", ".", "--run", "frist", status=2).stderr


def test_what_cannot_be_compared_is_named():
    capture("a", network)
    os.mkdir("empty")
    assert "empty: there is no call log" in cli("diff", "a", "empty", status=2).stderr
    assert "b: no such file" in cli("diff", "a", "b", status=2).stderr
    capture("b", network)
    assert "no call matches 'conv'" in cli("diff", "a", "b", "--ops", "conv", status=2).stderr


def test_a_run_does_not_agree_with_itself():
    python(write("program.py", PROGRAM), GEN_CASE=2, GEN_CASE_DIR="a", GEN_CASE_RUN="only")
    os.symlink("a", "link")
    for arguments in (["a", "a"], ["a", "a/gen_case"], ["a", "link"], ["a", "--run", "only", "--run", "only"]):
        assert "A and B are both run only" in cli("diff", *arguments, status=2).stderr
    shutil.copytree("a", "copy")
    assert "B is a copy of A" in cli("diff", "a", "copy", status=2).stdout


def test_agreement_on_some_ops_is_not_agreement_on_all():
    capture("a", network)
    capture("c", network)
    assert "the selected calls, which leave out 6 calls" in cli("diff", "a", "c", "--ops", "tanh").stdout
    assert "No call matches 'matmull'" in cli("diff", "a", "c", "--ops", "tanh;matmull", status=2).stdout


def test_a_latest_run_without_calls_is_not_replaced_by_an_older_one():
    for folder in "ab":
        python(write("program.py", PROGRAM), GEN_CASE=2, GEN_CASE_DIR=folder)
    python("-c", "import optrace, no_such_module", GEN_CASE=2, GEN_CASE_DIR="b", check=False)
    assert "recorded no calls" in cli("diff", "a", "b", status=2).stderr
    assert "recorded no calls" in cli("log", "b", "--nan", status=2).stderr


# The log cannot grow while the faulty call is made, and can again afterwards.
PROGRAM_WITH_GAP = """
    import resource, sys
    import numpy as np
    import optrace

    scale = optrace.op("scale")(lambda x: x * (float(sys.argv[1]) if step == 300 else 1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in range(600):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]) if 100 <= step < 500 else limits)
        scale(np.ones(4))
"""


def test_nothing_is_called_clean_across_a_gap():
    for folder, factor in (("a", 1), ("b", "nan")):
        python(write("program.py", PROGRAM_WITH_GAP), factor, GEN_CASE=2, GEN_CASE_DIR=folder)
    for arguments in (["diff", "a", "b"], ["log", "b", "--nan"]):
        text = cli(*arguments, status=2).stdout
        assert "calls are missing" in text
        assert "not known to" in text
        assert "calls are missing" in cli(*arguments, "--json", status=2).stderr
