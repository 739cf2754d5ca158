"""An op and a program for the tests of the recorder."""

import json
from pathlib import Path

import optrace
from support import python, write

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


@optrace.op
def double(x):
    return x * 2


def run_program(*args, **variables):
    """Write `PROGRAM` to `program.py`, and run it with these environment variables."""
    return python(write("program.py", PROGRAM), *args, **variables)


def recorded():
    """Return each recorded op, and whether its cases have values."""
    return {case.op: case.record.has_exact_inputs for case in optrace.load(".")} if Path("gen_case").exists() else {}


def logged_calls(folder="."):
    """Return the `begin` line of each call in the folder's log, in order."""
    lines = [line for path in Path(folder, "gen_case").glob("calls-*") for line in path.read_text().splitlines()]
    return [entry for entry in map(json.loads, filter(str.strip, lines)) if entry["is"] == "begin"]


def logged_ops(folder="."):
    return [call["op"] for call in logged_calls(folder)]
