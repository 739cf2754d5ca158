"""The values that a float dtype can represent, worked out by arithmetic so that ml_dtypes is not needed."""

from functools import cache
from typing import Any

import numpy as np

from optrace.model.dtypes import DType, dtype_named
from optrace.model.elements import Array


@cache
def dtype_of(numpy_dtype: np.dtype[Any]) -> DType:
    """Return the `DType` that describes a NumPy dtype. Extended precision counts as double."""
    extended: dict[type, str] = {np.longdouble: "float64", np.clongdouble: "complex128"}
    return dtype_named(extended.get(numpy_dtype.type, numpy_dtype.name))


def can_represent(dtype: DType, other: DType) -> bool:
    """Return whether `other` is a float type, and `dtype` has at least its precision and range."""
    return other.is_float_or_complex and dtype.eps <= other.eps and dtype.max >= other.max


def _exponents(values: Array, dtype: DType) -> Array:
    """Return the binary exponent of each value. Subnormals and zero get that of the smallest normal number."""
    _, exponents = np.frexp(np.maximum(np.abs(values), dtype.smallest_normal))
    ieee_exponents: Array = exponents - 1  # the mantissa of `frexp` starts at 0.5, and not at 1
    return ieee_exponents


def gap_between_values(values: Array, dtype: DType) -> Array:
    """Return the distance between neighbouring values of `dtype`, at the size of each value."""
    spacings: Array = np.ldexp(dtype.eps, _exponents(values, dtype))
    return spacings


def round_to(values: Array, dtype: DType) -> Array:
    """Return doubles rounded as a cast to `dtype` would round them: ties to even, with overflow and underflow."""
    if values.dtype.kind == "c":
        rounded = np.empty_like(values)
        rounded.real = round_to(values.real, dtype)
        rounded.imag = round_to(values.imag, dtype)
        return rounded
    if dtype.name == "float32":
        return values.astype(np.float32).astype(np.float64)
    spacings = gap_between_values(values, dtype)
    rounded = np.rint(values / spacings) * spacings
    return np.where(np.abs(rounded) > dtype.max, np.copysign(_overflow_value(dtype), values), rounded)


def _overflow_value(dtype: DType) -> float:
    """Return what a cast makes of a number that is too large for the dtype."""
    if dtype.bits < 8:  # Such a dtype has neither Inf nor NaN.
        return dtype.max
    has_infinity = "fn" not in dtype.name  # "fn" stands for "finite"
    return np.inf if has_infinity else np.nan


def steps_between(first: Array, second: Array, dtype: DType) -> Array:
    """Return how many steps along the values of `dtype` lead from each element of `first` to that of `second`."""
    # A value's position among the dtype's values is `exponent / eps`, plus its mantissa counted in steps. The two parts
    # are subtracted separately, since a float64 could not hold their sum exactly.
    exponent_difference = _signed_exponents(first, dtype) - _signed_exponents(second, dtype)
    mantissa_difference = first / gap_between_values(first, dtype) - second / gap_between_values(second, dtype)
    steps: Array = np.abs(exponent_difference / dtype.eps + mantissa_difference)
    return steps


def _signed_exponents(values: Array, dtype: DType) -> Array:
    """Return how far each value's exponent is above the dtype's lowest, with the sign of the value."""
    signed: Array = np.sign(values) * (_exponents(values, dtype) - np.log2(dtype.smallest_normal))
    return signed
