"""`optrace log` lists calls in order. `--nan` is tested in tests/diagnose/nan."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import optrace
from support import cli, python, rows, write

PROGRAM = """
    import os
    import numpy as np
    import optrace

    x, other = np.zeros(100, np.float32), np.zeros(8)
    print(x.ctypes.data, flush=True)
    optrace.op("head")(lambda x: None)(x[:10])
    optrace.op("other")(lambda x: None)(other)
    optrace.op("backwards")(lambda x: None)(x[::-1])
    optrace.op("fatal")(lambda x: os._exit(9))(x[50:])
"""


@pytest.fixture(params=["gen_case", "events.jsonl"])
def logged(request):
    """Where the program's calls are, and the address of its array."""
    variables = {"GEN_CASE": 1} if request.param == "gen_case" else {"GEN_CASE": 3, "GEN_CASE_LOG": request.param}
    return request.param, int(python(write("program.py", PROGRAM), check=False, **variables).stdout)


def ops(*args):
    return [row["op"] for row in rows("log", *args)]


def test_calls_come_in_order_and_the_fatal_one_last(logged):
    path, address = logged
    found = rows("log", path)
    assert [row["op"] for row in found] == ["head", "other", "backwards", "fatal"]
    assert [row["status"] for row in found] == ["ok", "ok", "ok", "unfinished"]
    (line,) = cli("log", path, "--tail", 1).stdout.splitlines()
    assert f"#4  fatal  x=float32[50]@{address + 200:#x}  UNFINISHED  program.py:10" in line


def test_the_tail_is_of_the_chosen_calls(logged):
    assert ops(logged[0], "--ops", "-fatal", "--tail", 2) == ["other", "backwards"]


def test_calls_whose_tensors_cover_an_address(logged):
    path, address = logged
    found = rows("log", path, "--address", hex(address + 39))
    assert [(row["op"], row["covers"]) for row in found] == [("head", {"x": 39}), ("backwards", {"x": 39 - 396})]
    assert ops(path, "--address", f"{address + 399:016X}") == ["backwards", "fatal"]


def test_an_overrun_names_the_nearest_tensor(logged):
    path, address = logged
    done = cli("log", path, "--address", hex(address + 404), "--ops", "-other")
    assert not done.stdout
    assert "4 bytes past the end of x, last seen in fatal #4" in done.stderr


def test_the_latest_run_unless_another_is_named():
    for name in ("first", "second"):
        python("-c", f"import optrace; optrace.op('{name}')(abs)(1)", GEN_CASE=1, GEN_CASE_RUN=name)
    assert (ops(), ops("--run", "first")) == (["second"], ["first"])
    assert "first, second" in cli("log", "--run", "third", status=2).stderr


def test_a_child_process_belongs_to_the_run():
    program = "import os, optrace\nf = lambda name: optrace.op(name)(abs)(1)\nf('before')\n"
    python("-c", program + "os.wait() if os.fork() else os._exit(f('child'))\nf('after')", GEN_CASE=1)
    assert ops() == ["before", "child", "after"]


def calls(*names):
    with optrace.capture(2, dir="."):
        for name in names:
            optrace.op(name)(np.negative)(np.ones(2))


def test_an_op_folder_or_a_case_stands_for_its_own_calls():
    calls("add", "addmm", "add")
    assert ops("gen_case/add") == ["add", "add"]
    assert ops(optrace.load(ops="addmm")[0].path) == ["addmm"]
    assert len(ops(next(Path("gen_case").glob("calls-*")))) == 3


def test_a_torn_line_and_a_deleted_case_lose_nothing_else():
    calls("kept", "deleted")
    optrace.load(ops="deleted")[0].path.unlink()
    with open(next(Path("gen_case").glob("calls-*")), "a") as log:
        log.write('{"is":"begin","ca')
    assert ops() == ["kept", "deleted"]


def test_a_reader_that_leaves_early_gets_no_complaint():
    calls(*["f"] * 2000)
    done = subprocess.run(f"'{sys.executable}' -m optrace log | head -n 1", shell=True, capture_output=True, text=True)
    assert (done.stdout.count("\n"), done.stderr) == (1, "")


def test_mistakes_are_named():
    calls("softmax")
    assert "hexadecimal" in cli("log", "--address", "here", status=2).stderr
    assert "neither --address nor --tail" in cli("log", "--nan", "--tail", 1, status=2).stderr
    assert "did you mean softmax" in cli("log", "--ops", "sofmax").stderr
    assert "no call log" in cli("log", write("notes.txt", "x"), status=2).stderr
