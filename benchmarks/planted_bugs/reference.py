"""What the kernels should compute."""

import numpy as np


def row_sum(x):
    return x.sum(1)


def scale(x, factor):
    return x * factor


def negate(x):
    return -x


def add_bias(x, bias):
    return x + bias


def row_max(x):
    return x.max(1)


def double(x, out):
    np.multiply(x, 2, out=out)


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x.astype(np.float64), -1, keepdims=True)).astype(x.dtype)


def move(target, source):
    target[...] = source


def matmul(a, b):
    return a @ b


def scatter_add(table, ids, updates):
    for row, update in zip(ids, updates, strict=True):
        table[row] += update
