"""Running `optrace bench` on an op whose honest work takes a known time, because it sleeps."""

import json
import textwrap

import numpy as np

import optrace
from support import python, record, write

WORK_SECONDS = 0.02
X = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)

# Each kernel's module starts with this. `f` is the op, and `work` is its honest implementation.
PRELUDE = f"""
import itertools, os, sys, threading, time
import numpy as np
import optrace
calls = itertools.count()
kept = {{}}
def compute(x): return x * x + x
def work(x):
    time.sleep({WORK_SECONDS})
    return compute(x)
"""


def record_f(x=X):
    return record(optrace.op("f")(lambda x: x * x + x), x)


def module(path, source):
    return write(path, PRELUDE + textwrap.dedent(source))


def bench(case, kernel, reference="def f(x): return work(x)", *flags, status=0):
    """Return the row of one case. `kernel` and `reference` are source code, and the reference may be None.

    `status` is the exit status to expect, or None for any.
    """
    modules = ["--impl", module("kernel.py", kernel)]
    if reference:
        modules += ["--ref", module("reference.py", reference)]
    done = python("-m", "optrace", "bench", case.path, *modules, "--json", "--seconds", 0, *flags, check=False)
    assert status in (None, done.returncode) and "Traceback" not in done.stderr, done.stdout + done.stderr
    (row,) = json.loads(done.stdout)
    return row


def kernel_seconds_for_speed_up(row):
    """Return the time of the kernel from which its speed-up was computed."""
    return row["ref_median"] / row["speedup"]
