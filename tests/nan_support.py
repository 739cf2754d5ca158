"""Ops that make masks and NaNs, and a way to ask `optrace log --nan` about them."""

import numpy as np

import optrace
from support import rows

X = np.random.default_rng(0).standard_normal((4, 4), np.float32)
FUTURE = np.triu(np.ones((4, 4), bool), 1)


def op(name, function, *args):
    return optrace.op(name)(function)(*args)


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def attention(mask):
    return op("softmax", softmax, op("add", np.add, X, mask))


def spoiled(value, dtype=np.float32):
    return op("spoil", lambda x: np.where(x == X[1, 2], value, x).astype(dtype), X)


def found(status=0):
    return [(row["kind"], row["op"]) for row in rows("log", "--nan", status=status)]


MASKS = {
    "filled in": lambda: op("fill", lambda where, value: np.where(where, value, X), FUTURE, -np.inf),
    "made by an op": lambda: op("causal", lambda where: np.where(where, -np.inf, X), FUTURE),
    "a logarithm": lambda: op("log", np.log, np.float32(~FUTURE)),
    "from outside": lambda: np.where(FUTURE, -np.inf, X),
    "negated": lambda: op("negative", np.negative, op("fill", lambda v: np.where(FUTURE, v, X), np.inf)),
    "overflowing": lambda: op("twice", np.add, *[FUTURE * np.finfo(np.float32).min] * 2),
}
