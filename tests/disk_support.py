"""Programs and measurements for the tests of what reaches the disk."""

import os
import re
from pathlib import Path

from support import cli, python, write

# `step` crashes its process if it is told to.
OPS = """
    import ctypes, os, shutil, sys
    from pathlib import Path
    import numpy as np
    import optrace

    @optrace.op
    def step(x, rate=1, fatal=False):
        if fatal:
            ctypes.string_at(0)
        return x * rate
"""

EVENT_LOG = "out/events.jsonl"


def run_with_ops(program, *args, **variables):
    """Run a program that can use all the names of `OPS`."""
    write("ops.py", OPS)
    path = write("program.py", program)
    path.write_text("from ops import *\n" + path.read_text())
    return python(path, *args, **variables)


def mode_variables(mode):
    """Return the variables that make a mode write into `out`, and the path that `optrace log` takes for it."""
    if mode == 3:
        return {"GEN_CASE": 3, "GEN_CASE_LOG": EVENT_LOG}, EVENT_LOG
    return {"GEN_CASE": mode, "GEN_CASE_DIR": "out"}, "out"


def disk_use(path):
    """Return the bytes in the disk blocks of a folder, as `du` counts them."""
    statuses = [os.lstat(entry) for entry in (Path(path), *Path(path).rglob("*"))]
    return sum({status.st_ino: status.st_blocks * 512 for status in statuses}.values())


def listed_and_missing(path):
    """Return the lines that `optrace log` lists, and the number of calls that it says it lacks."""
    done = cli("log", path)
    gap_lines = [line for line in done.stderr.splitlines() if "logged without a case" not in line]
    counts = re.findall(r"([\d,]+) calls? (?:is|are) missing", "\n".join(gap_lines))
    return done.stdout.splitlines(), sum(int(count.replace(",", "")) for count in counts)
