"""Small programs to record into the folders `a` and `b`, and ways to ask `optrace diff` about them."""

import numpy as np

import optrace
from support import rows

ORIGINS = ("cause", "inputs", "random", "unexplained")
WEIGHTS = np.random.default_rng(0).standard_normal((6, 32, 32)) / 6
START = np.random.default_rng(1).standard_normal((8, 32))
PROGRAM = """
    import os
    import numpy as np
    import optrace

    @optrace.op
    def double(x):
        exec(os.environ.get("FAULT", ""))
        return x * int(os.environ.get("FACTOR", 2))

    double(double(np.arange(4.0) + int(os.environ.get("RANK", 0))))
"""


def network(faults=None, extra=(), dtype=np.float32, start=START):
    """Six layers. `faults` changes the products of some, and `extra` names those that make one more."""

    @optrace.op
    def matmul(x, w):
        return (faults or {}).get(layer, np.asarray)(x @ w)

    x, tanh = start.astype(dtype), optrace.op("tanh")(lambda x: np.tanh(x))
    for layer, w in enumerate(WEIGHTS.astype(dtype)):
        if layer in extra:
            matmul(x * 3, w.T)
        x = tanh(matmul(x, w))


def capture(folder, program, *args, mode=2, **kwargs):
    with optrace.capture(mode, dir=folder):
        program(*args, **kwargs)


def called(function, *args, **kwargs):
    return lambda: optrace.op("f")(function)(*args, **kwargs)


def adding(error):
    return lambda x: x + error


def stale(y):
    y[3, 5] = 0
    return y


def found(*args, status=1):
    return [(row["status"], row["op"]) for row in rows("diff", "a", "b", *args, status=status)]


def blamed(*args):
    return [row for row in rows("diff", "a", "b", *args, status=1) if row["status"] in ORIGINS]


def layer_of(step):
    ((_, weight), _) = optrace.load(step["path"])[0].arguments()
    return next(i for i, w in enumerate(WEIGHTS) if np.array_equal(w.astype(weight.dtype), weight))
