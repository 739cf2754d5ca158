"""Inputs and ops that the tests of replay share."""

import numpy as np

import optrace
from optrace import Arg


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


X = normal(8, 35)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@optrace.op(args={"out": Arg(role="out")})
def into(x, out):
    out[...] = x * 2


def record_forty_cases():
    """Record the op `double` on arrays that are filled with 1, with 2, and so on up to 40."""
    with optrace.capture(2):
        for i in range(40):
            optrace.op("double")(lambda x: x * 2)(np.full(3, i + 1.0))


def record_double_and_shift(mode=2):
    """Record six cases each of `double` and `shift`, whose inputs are large enough to go into value files."""
    with optrace.capture(mode):
        for size in range(600, 1200, 100):
            optrace.op("shift")(lambda x: x + 1)(optrace.op("double")(lambda x: x * 2)(normal(size)))
