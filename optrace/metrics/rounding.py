"""The values that a float format can hold, worked out in arithmetic so that ml_dtypes is not needed."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from optrace.model.dtypes import DType, dtype_named

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


@cache
def dtype_of(held_as: np.dtype[Any]) -> DType:
    """The element type of a host array. Extended precision counts as double."""
    extended: dict[type, str] = {np.longdouble: "float64", np.clongdouble: "complex128"}
    return dtype_named(extended.get(held_as.type, held_as.name))


def holds(dtype: DType, other: DType) -> bool:
    """Whether every value of the float type `other` is also a value of `dtype`."""
    return other.inexact and dtype.eps <= other.eps and dtype.max >= other.max


def binade(values: Array, dtype: DType) -> Array:
    """The exponent of each value. Subnormals and zero share that of the smallest normal number."""
    exponents: Array = np.frexp(np.maximum(np.abs(values), dtype.smallest_normal))[1] - 1
    return exponents


def spacing(values: Array, dtype: DType) -> Array:
    """The distance from each value to the next larger one that `dtype` holds."""
    gaps: Array = np.ldexp(dtype.eps, binade(values, dtype))
    return gaps


def rounded(values: Array, dtype: DType) -> Array:
    """Doubles as a cast to `dtype` leaves them: ties to even, with overflow and underflow."""
    if values.dtype.kind == "c":
        result = np.empty_like(values)
        result.real, result.imag = rounded(values.real, dtype), rounded(values.imag, dtype)
        return result
    if dtype.name == "float32":
        return values.astype(np.float32).astype(np.float64)
    gaps = spacing(values, dtype)
    result = np.rint(values / gaps) * gaps
    return np.where(np.abs(result) > dtype.max, np.copysign(_overflow(dtype), values), result)


def _overflow(dtype: DType) -> float:
    if dtype.name == "float4_e2m1fn":  # it has neither Inf nor NaN
        return dtype.max
    return np.nan if "fn" in dtype.name else np.inf


def steps_between(first: Array, second: Array, dtype: DType) -> Array:
    """How many steps along the values of `dtype` lead from one array's values to the other's."""
    lowest = np.log2(dtype.smallest_normal)
    # Whole binades are subtracted apart from the places within them: their sum would not fit a float64.
    binades = [np.sign(values) * (binade(values, dtype) - lowest) for values in (first, second)]
    places = [values / spacing(values, dtype) for values in (first, second)]
    steps: Array = np.abs((binades[0] - binades[1]) / dtype.eps + (places[0] - places[1]))
    return steps
