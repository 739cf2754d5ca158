"""Small operations on NumPy arrays of any dtype, for studying a call's inputs and deriving new ones."""

import math

import numpy as np
from numpy.random import Generator

from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_SAMPLE_SIZE = 4096
# Summing in another order may change a result by this many times its dtype's eps, but by no more than
# `_LARGEST_SHARE_FROM_ROUNDING` of its largest value.
_EPS_OF_REORDERED_SUM = 1000
_LARGEST_SHARE_FROM_ROUNDING = 0.1


def as_double(values: Array) -> Array:
    """Return the values as float64, or as complex128 if they are complex."""
    is_complex = values.dtype.name in DTYPES and DTYPES[values.dtype.name].kind == "complex"
    with np.errstate(all="ignore"):
        return values.astype(np.complex128 if is_complex else np.float64)


def root_mean_square(values: Array) -> float:
    """Return the root mean square of a sample of the finite values, or 0 if there are none."""
    sample = np.abs(as_double(sample_of(values)))
    finite = sample[np.isfinite(sample)]
    return float(np.hypot.reduce(finite) / math.sqrt(finite.size)) if finite.size else 0.0


def sample_of(values: Array) -> Array:
    """Return all the values as a flat array, or a random sample of a few thousand if there are more."""
    if values.size <= _SAMPLE_SIZE:
        return values.reshape(-1)
    return np.asarray(values.flat[np.random.default_rng(0).integers(0, values.size, _SAMPLE_SIZE)])


def are_close(first: Array, second: Array) -> bool:
    """Return whether two arrays differ by no more than summing in another order could explain."""
    if first.shape != second.shape:
        return False
    share = min(_EPS_OF_REORDERED_SUM * DTYPES[first.dtype.name].eps, _LARGEST_SHARE_FROM_ROUNDING)
    first, second = as_double(first), as_double(second)
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    return bool(np.allclose(first, second, rtol=0, atol=share * largest, equal_nan=True))


def shuffled(values: Array, generator: Generator) -> Array:
    """Return the same values in random places."""
    return np.asarray(values.reshape(-1)[generator.permutation(values.size)].reshape(values.shape))


def stretched(values: Array, shape: tuple[int, ...]) -> Array:
    """Return the values scaled to another shape, like an image. A pattern, such as a triangle, is kept."""
    positions = [np.arange(new) * old // new for new, old in zip(shape, values.shape, strict=True)]
    return np.asarray(values[np.ix_(*positions)])
