"""Measuring how much one operand, a tensor or a plain value, differs between run A and run B.

An `Operand` is an argument or a result of a call. Its `tensor` is a tensor's description, or None for a plain value. It
has `touched_rows` if only those rows of it were recorded. *Criteria* are the user's limits on the error. If there are
none, values may differ by as much as rounding explains.

A *mask value* is a number below `-MASK_MAGNITUDE`, which a program uses in place of minus infinity, as for attention.
"""

import math
from collections.abc import Hashable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from optrace.diagnose.operands import Operand
from optrace.metrics.default.scale import MASK_MAGNITUDE
from optrace.metrics.judge import judge
from optrace.metrics.rounding import dtype_of
from optrace.metrics.tiles import ArrayPair
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.runtime.bounded_cache import BoundedCache

# "close" values are not equal, but meet the criteria. "unknown" says that one of the runs did not record the values.
Agreement: TypeAlias = Literal["same", "close", "differs", "unknown"]

_GROSS_ERROR = 1e-3  # No rounding in float32 explains such a relative error.
_MOST_QUICK_VALUES = 1 << 18  # `_measure_if_gross` copies its arrays whole, so it takes none that is larger.
_FLOAT32_AND_FLOAT64 = "fd"  # NumPy's letters for these dtypes


class OperandDifference(NamedTuple):
    """How one operand of run B compares with that of run A."""

    agreement: Agreement
    reason: str = ""
    error: float = 0.0  # the root mean square of B - A; infinite for a NaN, a shape or a text that does not match
    magnitude: float = 0.0  # the root mean square of A's values
    element_count: int = 1
    has_whole_numbers: bool = False  # All values are whole numbers, such as indices or flags.
    is_only_cast: bool = False  # One run's values are exactly the other's, rounded to another dtype.

    @property
    def relative_error(self) -> float:
        if not self.error:
            return 0.0
        return self.error / self.magnitude if self.magnitude else math.inf


NO_DIFFERENCE = OperandDifference("same")


def coarsest_dtype(*dtypes: str | None) -> str | None:
    """Return the least precise of these dtypes, or None if none of them is a float or complex dtype."""
    inexact = [name for name in dtypes if name is not None and DTYPES[name].is_float_or_complex]
    return max(inexact, key=lambda name: DTYPES[name].eps, default=None)


class OperandComparer:
    """Compares operands. It reads values only if their hashes differ, and caches results, so a weight is read once."""

    def __init__(self) -> None:
        self._measured: BoundedCache[Hashable, OperandDifference] = BoundedCache(1 << 16)

    def compare(
        self,
        a: Operand | None,
        b: Operand | None,
        criteria: Criteria,
        earlier_dtype: str | None,
        is_short_reason_enough: bool = False,
    ) -> OperandDifference:
        """Return how the operands differ. None stands for an operand that the call of that run does not have.

        `earlier_dtype` is a dtype that an earlier call may have rounded the values to. If `is_short_reason_enough`, the
        reason for a very large difference gives only its size, and does not say which elements are wrong.
        """
        if a is None or b is None:
            return OperandDifference("differs", f"only {'A' if a else 'B'} has it", math.inf)
        if a.shape != b.shape:
            return OperandDifference("differs", _describe_both(a, b), math.inf)
        if not a.has_values:
            return _not_kept(a, "A")
        if not b.has_values:
            return _not_kept(b, "B")
        if a.equality_key == b.equality_key:  # The stored bytes, the dtypes and the layouts are the same.
            return NO_DIFFERENCE
        if not (a.is_numeric and b.is_numeric):
            return OperandDifference("differs", _describe_both(a, b), math.inf)
        if a.touched_rows is not None and b.touched_rows is not None and a.touched_rows != b.touched_rows:
            return OperandDifference("differs", _describe_other_rows(a.touched_rows, b.touched_rows), math.inf)
        return self._compare_numbers(a, b, criteria, earlier_dtype, is_short_reason_enough)

    def _compare_numbers(
        self, a: Operand, b: Operand, criteria: Criteria, earlier_dtype: str | None, is_short_reason_enough: bool
    ) -> OperandDifference:
        are_plain_numbers = a.tensor is None and b.tensor is None
        if are_plain_numbers:
            # A Python float often comes from a float32 tensor's `item()`.
            earlier_dtype = coarsest_dtype(earlier_dtype, "float32")
        key = (a.equality_key, b.equality_key, earlier_dtype, is_short_reason_enough, *criteria.items())
        if key in self._measured:
            return self._measured[key]
        with np.errstate(all="ignore"):
            values_a = _read_shared_rows(a, b)
            values_b = _read_shared_rows(b, a)
            may_measure_quickly = is_short_reason_enough and not (criteria or earlier_dtype)
            gross = _measure_if_gross(values_a, values_b) if may_measure_quickly else None
            difference = gross or _compare_arrays(values_a, values_b, criteria, earlier_dtype)
        if are_plain_numbers:
            difference = difference._replace(reason=_describe_both(a, b))
        return self._measured.put(key, difference)


def _describe_both(a: Operand, b: Operand) -> str:
    return f"{a} in A, {b} in B"


def _describe_other_rows(rows_a: tuple[int, ...], rows_b: tuple[int, ...]) -> str:
    row = min(set(rows_a) ^ set(rows_b))
    return f"the calls touch other rows of it, such as row {row} only in {'A' if row in rows_a else 'B'}"


def _read_shared_rows(operand: Operand, other: Operand) -> Array:
    """Return an operand's values. If the other run has kept only some rows of it, return just those."""
    values = operand.read()
    if operand.touched_rows is None and other.touched_rows is not None:
        return values[list(other.touched_rows)]
    return values


def _not_kept(operand: Operand, run: str) -> OperandDifference:
    reason = f"not kept in {run}"
    if operand.tensor is not None:
        reason += f": {operand.tensor.stored_values.omitted}"  # the recorded reason why there are no values
    return OperandDifference("unknown", reason)


def _measure_if_gross(a: Array, b: Array) -> OperandDifference | None:
    """Return the difference between small, finite arrays if it is far beyond rounding, and else None. This is quick."""
    if a.dtype != b.dtype or a.dtype.char not in _FLOAT32_AND_FLOAT64 or not 1 < a.size <= _MOST_QUICK_VALUES:
        return None
    values = a.astype(np.float64).ravel()
    errors = values - b.ravel()
    magnitude = math.sqrt(values.dot(values) / a.size)
    error = math.sqrt(errors.dot(errors) / a.size)
    # With mask values, the magnitude would be far too large.
    if not _GROSS_ERROR * magnitude < error < math.inf or values.item(values.argmin()) <= -MASK_MAGNITUDE:
        return None
    relative_error = error / magnitude if magnitude else math.inf
    return OperandDifference("differs", f"relative error {relative_error:.1e}", error, magnitude, a.size)


def _compare_arrays(a: Array, b: Array, criteria: Criteria, earlier_dtype: str | None) -> OperandDifference:
    if a.dtype == b.dtype and np.array_equal(a, b):
        return NO_DIFFERENCE
    dtype_a = dtype_of(a.dtype)
    dtype_b = dtype_of(b.dtype)
    judged_dtype = None
    if dtype_a.is_float_or_complex and dtype_b.is_float_or_complex:
        judged_dtype = coarsest_dtype(dtype_a.name, dtype_b.name, earlier_dtype)
    if judged_dtype and dtype_a.kind == dtype_b.kind == "float" and (dtype_a != dtype_b or earlier_dtype):
        a, b = _zero_masked_elements(a, b, judged_dtype)

    error, magnitude, has_whole_numbers = _measure_error(ArrayPair(b, a, "float64" if judged_dtype else None))
    if not error:
        return NO_DIFFERENCE
    comparison = judge(actual=b, expected=a, criteria=criteria, dtype=judged_dtype)  # true if B meets the criteria
    if error == math.inf:
        # An overflow in the narrower dtype is a difference too, though the criteria would call it correctly rounded.
        return OperandDifference("differs", _describe_non_finite(a, b) or comparison.reason, error, magnitude, a.size)
    is_only_cast = dtype_a != dtype_b and (_is_cast_of(a, b) or _is_cast_of(b, a))
    agreement: Agreement = "close" if comparison else "differs"
    return OperandDifference(agreement, comparison.reason, error, magnitude, a.size, has_whole_numbers, is_only_cast)


def _is_cast_of(result: Array, source: Array) -> bool:
    return np.array_equal(source.astype(result.dtype), result)


def _describe_non_finite(a: Array, b: Array) -> str:
    """Say how many elements are NaN or Inf in each run. Return an empty text if the counts are equal."""
    count_a = a.size - np.count_nonzero(np.isfinite(a))
    count_b = b.size - np.count_nonzero(np.isfinite(b))
    if count_a == count_b:
        return ""
    return f"{count_a:,} of {a.size:,} elements are NaN or Inf in A, and {count_b:,} in B"


def _zero_masked_elements(a: Array, b: Array, dtype: str) -> tuple[Array, Array]:
    """Return the arrays with 0 wherever both have a hugely negative value, as an attention mask has.

    Programs mask with the lowest number of their dtype, so runs in different dtypes differ there on purpose.
    """
    largest = min(DTYPES[dtype].max, DTYPES["float32"].max)
    threshold = -max(largest / 2, MASK_MAGNITUDE)
    is_masked = (a.astype(float) <= threshold) & (b.astype(float) <= threshold)
    if not is_masked.any():
        return a, b
    a = a.copy()
    b = b.copy()
    a[is_masked] = 0
    b[is_masked] = 0
    return a, b


def _measure_error(pair: ArrayPair) -> tuple[float, float, bool]:
    """Return the root mean squares of the error and of the expected values, and whether all values are whole.

    `pair` has B's values as `actual`, and A's as `expected`. It is read in pieces, called tiles, which have zeros in
    place of NaN and Inf. A tile's `distance` is `|actual - expected|`.
    """
    error_norm = 0.0
    values_norm = 0.0
    has_whole_numbers = True
    for tile in pair.tiles():
        has_unmatched_nan_or_inf = tile.has_unmatched_nan_or_inf.any()
        error_norm = math.inf if has_unmatched_nan_or_inf else math.hypot(error_norm, _norm(tile.distance))
        # An attention mask's hugely negative values would hide all others, so they are left out where the runs agree.
        is_counted = (tile.distance > 0) | (tile.expected.real > -MASK_MAGNITUDE)
        values_norm = math.hypot(values_norm, _norm(np.abs(tile.expected * is_counted)))
        has_whole_numbers = has_whole_numbers and _is_whole(tile.expected) and _is_whole(tile.actual)
    root_of_count = math.sqrt(max(pair.actual.size, 1))
    return error_norm / root_of_count, values_norm / root_of_count, has_whole_numbers


def _is_whole(values: Array) -> bool:
    return np.array_equal(values, values.round())


def _norm(magnitudes: Array) -> float:
    """Return the Euclidean norm. The magnitudes are scaled first, so that their squares cannot overflow."""
    largest = float(magnitudes.max())
    if largest == 0:
        return 0.0
    return largest * float(np.linalg.norm(magnitudes / largest))
