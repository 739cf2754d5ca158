"""Stressing small NumPy functions in the test's own process, and in workers through the command line."""

import numpy as np

import optrace
from support import record, rows, write

# Each family's list of tries ends by itself, so with this budget no test depends on the machine's speed.
AMPLE_BUDGET = 600


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def stress(reference, kernel, *args, **options):
    """Record a call of the reference, check that the kernel passes its replay, and return the verdict of stress."""
    case = record(reference, *args)
    assert optrace.check(case, kernel, ref=reference), "the recorded call must be a friendly one"
    return optrace.stress(case, kernel, **{"ref": reference, "budget": AMPLE_BUDGET} | options)


def calls_made(reference, *args, **options):
    """Return copies of the arguments of each call that stress makes of a kernel that is right."""
    calls = []

    def kernel(*given):
        calls.append([np.array(value) if isinstance(value, np.ndarray) else value for value in given])
        return reference(*given)

    verdict = stress(reference, kernel, *args, **options)
    assert verdict, verdict.reason
    return calls


def write_kernel(source):
    """Write kernel.py, which may use NumPy, ctypes and os without importing them."""
    return write("kernel.py", f"import ctypes, os\nimport numpy as np\n{write('kernel.py', source).read_text()}")


def stress_rows(*args, status=0, **variables):
    """Run `optrace stress` on kernel.py, and return its rows by family."""
    found = rows("stress", "--impl", "kernel.py", "--budget", AMPLE_BUDGET, *args, status=status, **variables)
    return {row["family"]: row for row in found}
