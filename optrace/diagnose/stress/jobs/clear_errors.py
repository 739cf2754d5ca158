"""Judging the values of a derived call, where only a clear error counts.

The default criterion is made for a model's own values. Stress makes hundreds of calls with far worse ones, on which
correct kernels differ more. So before an element counts as wrong, its error must exceed all of these:

- how far the result moves if the inputs are *nudged*: changed by a few times their own rounding
- several times the reference's own error, as its *precise* result from float64 inputs shows
- a floor, if the caller gives one, for results that are tiny beside the usual ones

An `OutputContext` runs the reference for those results. A `Comparison` is true if the arrays agree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from optrace.diagnose.stress.valid_inputs.arrays import as_double
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.escalation import OutputContext, judge_with_escalation
from optrace.metrics.judge import judge
from optrace.metrics.rounding import dtype_of
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array
from optrace.model.record import Tensor

_NUDGE_SEEDS = (2, 3)
_FEWEST_EPS_IN_A_NUDGE = 32
_MOST_EPS_IN_A_NUDGE = 4096
_TERMS_PER_EPS = 2  # A sum of equal terms rounds the same way each time, so its error grows with their number.
_EPS_IN_A_16_BIT_NUDGE = 2  # Sums are not kept in 16 bits, so only a few roundings count.
_SHARE_LOST_PER_TERM = DTYPES["float32"].eps / 16  # by a running sum of a great many terms
_TIMES_REFERENCES_ERROR = 8
_SHARE_OF_LARGEST_IN_DOUBLE = DTYPES["float32"].eps  # Nothing is more precise than float64, so this share is allowed.
_CLEAR_ERROR_RATIO = 2  # times what the default criterion allows
# Among this many floats, one may be so near a border that it rounds to the next integer, although no nudge moves it.
_FLOATS_PER_STRAY_INTEGER = 2048


@dataclass(frozen=True)
class ClearErrorJudge:
    """Compares a kernel's array with the expected one, as replay does, and then passes all but clear errors."""

    inputs: Sequence[Tensor]  # the descriptions of the call's inputs
    # An error counts only if it is more than some roundings of a value of this size.
    typical_result_magnitude: float = 0.0

    def __call__(
        self, actual: Array, expected: Array, criteria: Criteria, context: OutputContext, dtype: str | None
    ) -> Comparison:
        # This is replay's usual comparison. `criteria` are the user's or the case's thresholds for errors.
        comparison = judge_with_escalation(actual, expected, criteria, context, dtype)
        if comparison or "exact" in criteria or actual.shape != expected.shape:
            return comparison
        # This is the output's dtype, or a less precise one in which the kernel is allowed to compute.
        precision = context.arithmetic.precision_of(DTYPES[dtype] if dtype else dtype_of(actual.dtype))
        with np.errstate(all="ignore"):
            errors = np.abs(as_double(actual) - as_double(expected))
            room = self._room(as_double(expected), context, precision)
            is_doubtful = (errors <= room) & (room > 0)
            if not precision.is_float_or_complex and self._are_stray_integers(errors[~is_doubtful]):
                return Comparison(True, comparison.metrics)
            cleared = np.where(is_doubtful, expected.astype(actual.dtype), actual)
        remaining = judge(cleared, expected, dtype=dtype, arithmetic=context.arithmetic)
        return remaining if _is_clear(remaining, precision) else Comparison(True, comparison.metrics)

    @property
    def _longest_axis(self) -> int:
        """The most terms that a sum over one axis has."""
        return max((size for tensor in self.inputs for size in tensor.shape), default=0)

    def _are_stray_integers(self, errors: Array) -> bool:
        """Return whether a few integers are off by one, as rounding may leave them among a great many floats."""
        float_count = sum(tensor.count for tensor in self.inputs if DTYPES[tensor.dtype].is_float_or_complex)
        most_strays = 2 * math.isqrt(float_count // _FLOATS_PER_STRAY_INTEGER)
        return bool(errors.max(initial=0) == 1 and np.count_nonzero(errors) <= most_strays)

    def _room(self, expected: Array, context: OutputContext, precision: DType) -> Array:
        """Return the room of each element: the error that it may have without counting as wrong."""
        coarsest_eps = max(precision.eps, *(DTYPES[tensor.dtype].eps for tensor in self.inputs), 0.0)
        eps = min(coarsest_eps, DTYPES["bfloat16"].eps)
        step = _nudge_step(eps, self._longest_axis)
        results = _precise_and_nudged(context, step, expected.shape)
        if len(results) < 2:
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            return np.asarray(largest * max(step, _SHARE_OF_LARGEST_IN_DOUBLE) if precision.is_float_or_complex else 0)
        precise, *nudged = results
        movement = np.max([_distance(result, precise) for result in nudged], axis=0)
        references_error = _distance(expected, precise)
        if not precision.is_float_or_complex:
            room = movement + references_error
            may_be_index = precision.size >= 4
            return np.where(room > 0, np.inf, 0) if may_be_index else np.asarray(room)
        room = _at_least_row_mean(movement + _TIMES_REFERENCES_ERROR * references_error)
        size = np.nan_to_num(np.abs(precise), posinf=0)
        floor = 2 * _nudge_step(eps, term_count=0) * self.typical_result_magnitude
        room = room + floor + self._longest_axis * _SHARE_LOST_PER_TERM * size
        return np.where((size > 0) & (size + room > precision.max), np.inf, room)


def _nudge_step(eps: float, term_count: int) -> float:
    """Return the relative size of a nudge that moves a sum about as far as adding its terms in turn may."""
    if eps >= DTYPES["float16"].eps:
        return _EPS_IN_A_16_BIT_NUDGE * eps
    return eps * min(max(term_count // _TERMS_PER_EPS, _FEWEST_EPS_IN_A_NUDGE), _MOST_EPS_IN_A_NUDGE)


def _precise_and_nudged(context: OutputContext, step: float, shape: tuple[int, ...]) -> list[Array]:
    """Return the precise result and then the nudged ones, as far as the reference gives them."""
    nudges = [InputNudge(seed, sign * step) for seed in _NUDGE_SEEDS for sign in (1, -1)]
    results = map(context.precise_result, (None, *nudges) if step else ())
    return [as_double(result) for result in results if result is not None and result.shape == shape]


def _distance(first: Array, second: Array) -> Array:
    """Return how far apart the elements are. Two NaNs, or two equal infinities, are not apart at all."""
    are_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(are_equal, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))


def _at_least_row_mean(room: Array) -> Array:
    """Return the room, raised to the mean of its row. A few nudges may, by chance, not move an element."""
    if not room.ndim:
        return room
    return np.asarray(np.maximum(room, np.where(np.isfinite(room), room, 0).mean(-1, keepdims=True)))


def _is_clear(comparison: Comparison, precision: DType) -> bool:
    """Return whether a comparison has failed by a clear margin."""
    if comparison:
        return False
    is_finite = np.isfinite(comparison.metrics.get("max_abs_error", np.inf))
    return (
        not (precision.is_float_or_complex and is_finite)
        or comparison.metrics.get("error_ratio", 0) > _CLEAR_ERROR_RATIO
    )
