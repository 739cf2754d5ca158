"""Arrays for the tests of the default criterion."""

import ml_dtypes
import numpy as np
import pytest

in_each_float = pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])


def seeded_normal():
    """Return a function that draws float32 arrays of any shape, from a new generator with a fixed seed."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, dtype=np.float32)


def changed(values, where, value):
    """Return a copy of `values` with `value` at `where`."""
    values = values.copy()
    values[where] = value
    return values


def in_turn(a, b):
    """Return `a @ b`, with the terms added one after another."""
    return sum(np.outer(column, row) for column, row in zip(a.T, b, strict=True))
