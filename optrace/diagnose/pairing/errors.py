"""Measuring how far the tensor of run B is from its partner in run A.

A `TensorPair` has the two tensors as `a` and `b`. Its `layout` says how they must be cut or reordered to line up, and
is None if their shapes do not fit. A *row* is a line along the last axis of A's tensor, which is usually one token.

A *fingerprint* is the few numbers that `--stats` logs in place of a tensor's values. Its `projected_norm` leaves out
NaN, Inf and *mask values*, which are the hugely negative numbers that an attention mask has in place of -Inf.
"""

import math
from typing import NamedTuple

import numpy as np

from optrace.diagnose.pairing.likeness import TensorValues
from optrace.diagnose.pairing.pairs import TensorPair
from optrace.metrics.default.scale import MASK_MAGNITUDE
from optrace.metrics.rounding import round_to
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_SHORTEST_ROW = 16  # Shorter rows vary too much in size by chance.
_PIECE_ELEMENTS = 1 << 15  # Arrays are widened to float64 in pieces of about this size, which fit in the cache.
_NARROW_DTYPE_SAMPLES = 256  # how many values are tested for being exact in a 16-bit dtype
_SIMILAR_EXTREMES = 0.05  # Rounding to bfloat16 moves a minimum, a maximum or a norm by less than this share.
_TRANSPOSED_ERROR = 0.1  # A transposed tensor seems to have at least this error.


class PairErrors(NamedTuple):
    """The differences between the two tensors of a pair."""

    relative_error: float  # the norm of B - A over the norm of A
    cosine: float | None = None  # the cosine similarity of A and B
    largest_difference: float | None = None  # absolute; fingerprints do not show it
    # The relative error after the larger rows are scaled down to the median row. Language models give one token huge
    # values, which would hide an error in all the others.
    balanced_error: float = 0.0
    worst_row_error: float = 0.0  # the largest relative error of a row, after the same scaling
    scale_error: float = 0.0  # If B is about A times a factor, this is that factor minus 1.
    # A 16-bit dtype in which B's or A's values are exact, though they are stored in a wider dtype.
    narrow_dtype_of_values: str | None = None
    why_infinite: str = ""  # the reason if the error is infinite, such as shapes that do not fit
    is_from_fingerprints: bool = False
    # The fingerprints differ, but their minimum, maximum and norm agree. So B may only be A transposed.
    may_be_transposed: bool = False


_NO_ERRORS = PairErrors(relative_error=0.0, cosine=1.0, largest_difference=0.0)


def measure_errors(pair: TensorPair, values: TensorValues) -> PairErrors:
    """Return the differences between the pair's tensors, from their values or else from their fingerprints."""
    if pair.layout is None:
        return _infinite(f"its shape is {list(pair.a.shape)} in A and {list(pair.b.shape)} in B")
    if not (pair.a.has_values and pair.b.has_values):
        return _estimate_errors(pair, values)
    is_stored_alike = pair.a.operand.equality_key == pair.b.operand.equality_key
    if is_stored_alike and not pair.describe_layout():  # Nothing is cut or reordered.
        return _NO_ERRORS
    with np.errstate(all="ignore"):
        return _measure_arrays(*pair.read_aligned(values))


def _infinite(reason: str) -> PairErrors:
    return PairErrors(math.inf, balanced_error=math.inf, worst_row_error=math.inf, why_infinite=reason)


def _estimate_errors(pair: TensorPair, values: TensorValues) -> PairErrors:
    """Estimate the differences from the tensors' fingerprints."""
    a = values.fingerprint(pair.a)
    b = values.fingerprint(pair.b)
    assert a is not None and b is not None
    distance = a.distance_to(b)
    if distance == math.inf:
        return _infinite("it has NaN, Inf or masked values in other places")
    relative = distance / (a.projected_norm or b.projected_norm or 1)
    cosine = _cosine(a.projected_norm**2, b.projected_norm**2, distance**2)
    extremes_and_norms = ((a.min, b.min), (a.max, b.max), (a.norm, b.norm))
    has_similar_values = all(math.isclose(x, y, rel_tol=_SIMILAR_EXTREMES) for x, y in extremes_and_norms)
    may_be_transposed = has_similar_values and pair.a.shape != pair.b.shape and relative > _TRANSPOSED_ERROR
    return PairErrors(
        relative_error=relative,
        cosine=cosine,
        balanced_error=relative,
        worst_row_error=relative,
        is_from_fingerprints=True,
        may_be_transposed=may_be_transposed,
    )


def _measure_arrays(a: Array, b: Array) -> PairErrors:
    length = a.shape[-1] if a.ndim and a.shape[-1] >= _SHORTEST_ROW else a.size
    rows_a = a.reshape(-1, length)
    rows_b = b.reshape(-1, length)
    step = max(_PIECE_ELEMENTS // length, 1)
    pieces = [_sum_rows(rows_a[at : at + step], rows_b[at : at + step]) for at in range(0, len(rows_a), step)]
    squares_a, squares_b, squared_errors, products, largest = np.concatenate(pieces, axis=1)
    if not np.isfinite(largest).all():
        return _infinite(f"{np.count_nonzero(~np.isfinite(largest)):,} of its rows have NaN or Inf in other places")
    if not squared_errors.any():
        return _NO_ERRORS
    if not squares_a.any():
        squares_a = squares_b  # A is all zeros. Measured against B, the relative error is 1.
    sizes = np.maximum(squares_a, np.median(squares_a[squares_a > 0]))
    weighted_squares = (squares_a / sizes).sum()
    return PairErrors(
        relative_error=math.sqrt(squared_errors.sum() / squares_a.sum()),
        cosine=_cosine(squares_a.sum(), squares_b.sum(), squared_errors.sum()),
        largest_difference=float(largest.max()),
        balanced_error=math.sqrt((squared_errors / sizes).sum() / weighted_squares),
        worst_row_error=math.sqrt((squared_errors / sizes).max()),
        scale_error=float((products / sizes).sum() / weighted_squares),
        narrow_dtype_of_values=_find_narrow_dtype(b) or _find_narrow_dtype(a),
    )


def _sum_rows(a: Array, b: Array) -> Array:
    """Return an array of shape (5, rows): each row's |A|², |B|², |B - A|², A·(B - A) and largest difference.

    Places at which both tensors have a mask value, a NaN or the same Inf are left out.
    """
    wide_type = np.complex128 if np.iscomplexobj(a) or np.iscomplexobj(b) else np.float64
    a = a.astype(wide_type)
    b = b.astype(wide_type)
    if not np.abs(a).max() < MASK_MAGNITUDE:
        mask_limit = -max(MASK_MAGNITUDE, 16 * float(np.where(np.isfinite(a), a.real, 0).max()))
        is_left_out = ((a.real < mask_limit) & (b.real < mask_limit)) | (np.isnan(a) & np.isnan(b))
        is_left_out |= np.isinf(a) & (a == b)
        a[is_left_out] = 0
        b[is_left_out] = 0
    error = b - a
    sums = [np.einsum("ij,ij->i", x.conj(), y).real for x, y in ((a, a), (b, b), (error, error), (a, error))]
    return np.stack([*sums, np.abs(error).max(axis=1)])


def _cosine(squares_a: float, squares_b: float, squared_error: float) -> float | None:
    if not (squares_a and squares_b):
        return None
    return float(min(max((squares_a + squares_b - squared_error) / (2 * math.sqrt(squares_a * squares_b)), -1), 1))


def _find_narrow_dtype(values: Array) -> str | None:
    """Return a 16-bit dtype in which a sample of these wider values is exact, as it is after `x.float()`."""
    if values.dtype.kind != "f" or values.dtype.itemsize <= 2:
        return None
    sample = values.flat[:: max(values.size // _NARROW_DTYPE_SAMPLES, 1)].astype(np.float64)
    for name in ("bfloat16", "float16"):
        # A cast to bfloat16 would import ml_dtypes, which takes longer than comparing two small runs.
        is_exact = np.array_equal(round_to(sample, DTYPES[name]), sample)
        # Whole numbers and halves are exact in any dtype, so the sample must have many different fractions.
        if is_exact and len(np.unique(sample % 1)) > _SHORTEST_ROW:
            return name
    return None
