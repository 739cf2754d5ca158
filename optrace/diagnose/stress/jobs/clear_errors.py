"""Judging a kernel's values in a stress test, where only a clear error counts.

The default comparison is made for the values that a model really has. A stress test makes hundreds of calls with far
more extreme values, on which correct kernels differ more. So each element has an *allowance*: the error that it may
have without counting as wrong. The allowance covers:

- how far the result moves if the inputs are *nudged*: changed by a few times their own rounding error
- several times the reference's own error, which its *precise* result from float64 inputs shows
- the rounding of a typical result, if the caller gives its magnitude, for results that are far smaller than usual

An `OutputContext` runs the reference to get the nudged and the precise results. A `Comparison` is true if the arrays
agree. A dtype's `eps` is its relative rounding step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from optrace.diagnose.stress.valid_inputs.arrays import as_double
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.judge import judge
from optrace.metrics.reruns.escalation import judge_with_escalation
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.rounding import dtype_of
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array
from optrace.model.record import Tensor

_NUDGE_SEEDS = (2, 3)
_FEWEST_EPS_IN_A_NUDGE = 32
_MOST_EPS_IN_A_NUDGE = 4096
# The step of a nudge is one eps for every so many terms of a sum. Equal terms round the same way each time, so their
# errors add up.
_TERMS_PER_EPS = 2
_EPS_IN_A_16_BIT_NUDGE = 2  # Kernels do not add up in 16 bits, so only a few roundings count.
_RELATIVE_ERROR_PER_TERM = DTYPES["float32"].eps / 16  # the relative error that each term adds to a very long sum
_REFERENCE_ERROR_FACTOR = 8
# Without a precise result, as for float64 inputs, this share of the largest expected value is allowed.
_SHARE_ALLOWED_WITHOUT_PRECISE_RESULT = DTYPES["float32"].eps
_CLEAR_ERROR_RATIO = 2  # An error is clear if it is this many times what the default comparison allows.
# Among this many floats, one may be so near a rounding boundary that it rounds to the next integer, although no nudge
# moves it. Such an integer is called *stray*.
_FLOATS_PER_STRAY_INTEGER = 2048


@dataclass(frozen=True)
class ClearErrorJudge:
    """Compares a kernel's array with the expected one, as replay does, and then passes all but clear errors."""

    inputs: Sequence[Tensor]  # the descriptions of the call's inputs
    # An error does not count if it is within a few rounding steps of a result of this magnitude.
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
            allowance = self._allowance(as_double(expected), context, precision)
            is_excused = (errors <= allowance) & (allowance > 0)
            if not precision.is_float_or_complex and self._are_stray_integers(errors[~is_excused]):
                return Comparison(True, comparison.metrics)
            without_excused_errors = np.where(is_excused, expected.astype(actual.dtype), actual)
        remaining = judge(without_excused_errors, expected, dtype=dtype, arithmetic=context.arithmetic)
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

    def _allowance(self, expected: Array, context: OutputContext, precision: DType) -> Array:
        """Return the error that each element may have without counting as wrong."""
        coarsest_eps = max(precision.eps, *(DTYPES[tensor.dtype].eps for tensor in self.inputs), 0.0)
        eps = min(coarsest_eps, DTYPES["bfloat16"].eps)
        step = _nudge_step(eps, self._longest_axis)
        results = _precise_and_nudged(context, step, expected.shape)
        if len(results) < 2:
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            return np.asarray(
                largest * max(step, _SHARE_ALLOWED_WITHOUT_PRECISE_RESULT) if precision.is_float_or_complex else 0
            )
        precise, *nudged = results
        movement = np.max([_distance(result, precise) for result in nudged], axis=0)
        reference_error = _distance(expected, precise)
        if not precision.is_float_or_complex:
            allowance = movement + reference_error
            # An index that rounding can change at all, such as an argmax, can change by any amount.
            may_be_index = precision.size >= 4
            return np.where(allowance > 0, np.inf, 0) if may_be_index else np.asarray(allowance)
        allowance = _at_least_row_mean(movement + _REFERENCE_ERROR_FACTOR * reference_error)
        magnitude = np.nan_to_num(np.abs(precise), posinf=0)
        floor = 2 * _nudge_step(eps, term_count=0) * self.typical_result_magnitude
        allowance = allowance + floor + self._longest_axis * _RELATIVE_ERROR_PER_TERM * magnitude
        # A result that may overflow within its allowance can have any error.
        return np.where((magnitude > 0) & (magnitude + allowance > precision.max), np.inf, allowance)


def _nudge_step(eps: float, term_count: int) -> float:
    """Return the relative size of a nudge, which is about the rounding error of a sum of this many terms."""
    if eps >= DTYPES["float16"].eps:
        return _EPS_IN_A_16_BIT_NUDGE * eps
    return eps * min(max(term_count // _TERMS_PER_EPS, _FEWEST_EPS_IN_A_NUDGE), _MOST_EPS_IN_A_NUDGE)


def _precise_and_nudged(context: OutputContext, step: float, shape: tuple[int, ...]) -> list[Array]:
    """Return the precise result and then the nudged ones. Any that the reference cannot give are left out."""
    nudges = [InputNudge(seed, sign * step) for seed in _NUDGE_SEEDS for sign in (1, -1)]
    results = map(context.run_in_float64, (None, *nudges) if step else ())
    return [as_double(result) for result in results if result is not None and result.shape == shape]


def _distance(first: Array, second: Array) -> Array:
    """Return how far apart the elements are. Two NaNs, or two equal infinities, are not apart at all."""
    are_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(are_equal, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))


def _at_least_row_mean(allowance: Array) -> Array:
    """Return each allowance, raised to the mean of its row. By chance, none of the few nudges may move an element."""
    if not allowance.ndim:
        return allowance
    return np.asarray(np.maximum(allowance, np.where(np.isfinite(allowance), allowance, 0).mean(-1, keepdims=True)))


def _is_clear(comparison: Comparison, precision: DType) -> bool:
    """Return whether a comparison has failed by a clear margin."""
    if comparison:
        return False
    is_finite = np.isfinite(comparison.metrics.get("max_abs_error", np.inf))
    return (
        not (precision.is_float_or_complex and is_finite)
        or comparison.metrics.get("error_ratio", 0) > _CLEAR_ERROR_RATIO
    )
