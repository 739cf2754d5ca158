"""A program with steps, for the tests of choosing steps, modules and ranks."""

import numpy as np

import optrace
from support import rows

LOOP = """
    import sys, numpy as np, optrace

    @optrace.op
    def scale(x, factor=2): return x * factor

    for step in range(6):
        scale(np.ones(step + 1))
        optrace.step()
"""


@optrace.op
def scale(x, factor=2.0):
    return x * factor


def run_steps(count=6, factors=None):
    """Call `scale` once in each step, on a tensor with one element more than the step's number."""
    for step in range(count):
        scale(np.ones(step + 1), (factors or {}).get(step, 2.0))
        optrace.step()


def logged_steps(*args):
    return [row["step"] for row in rows("log", *args)]
