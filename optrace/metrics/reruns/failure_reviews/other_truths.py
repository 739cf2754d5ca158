"""Reviewing a failure when the reference's plain run on float64 inputs is not the only right result.

That run usually counts as the *truth*. But it can mislead in two ways:

- The reference computes some steps in float32 whatever its inputs are, such as the angles of a rotary embedding. Its
  errors in those steps then go unseen, and a more accurate kernel seems wrong.
- The reference computes a constant such as `1 - beta` in Python, and so in float64. A kernel gets `beta` as a float32.

A *nudge* (`InputNudge`) asks the op's framework for a run without one of these differences.
"""

import math
from dataclasses import replace

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.default.scale import sizes_ignoring_masks, spread_sample
from optrace.metrics.default.simulation.runs import is_far_off
from optrace.metrics.default.tolerance import allowed_errors_of
from optrace.metrics.judge import judge
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.reruns.probing import can_be_probed, largest_computed_size
from optrace.metrics.reruns.with_truth import judge_with_truth
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_NO_FLOAT32 = InputNudge(seed=0, step=DTYPES["float32"].eps, kind="no float32")
_FLOAT32_CONSTANTS = InputNudge(seed=0, step=DTYPES["float32"].eps, kind="float32 constants")
OTHER_TRUTHS = (_NO_FLOAT32, _FLOAT32_CONSTANTS)

_MAX_ERROR_OVER_SHIFT = 32  # If the kernel's error is this many times the shift of the truth, the shift cannot help.
# These limit the kernel's errors, as multiples of the reference's.
_MAX_LARGEST_ERROR_RATIO = 16  # of the largest in the same row
_MAX_MEAN_ERROR_RATIO = 2
_NOTE_CONSTANTS = "it differs as a constant such as 1 - beta does when beta is rounded to float32"


def review_by_other_truths(pair: ArrayPair, failure: Comparison, context: OutputContext) -> Comparison:
    """Return a pass if another truth explains the errors of a float result. Otherwise return `failure`."""
    truth = context.run_in_float64(None)
    if truth is None or failure.metrics["max_abs_error"] == math.inf:
        return failure
    if not can_be_probed(pair.dtype, pair.actual.size) or is_far_off(pair.actual, truth):
        return failure
    with np.errstate(all="ignore"):
        return (
            _judge_without_float32(pair, truth, context) or _judge_by_float32_constants(pair, truth, context) or failure
        )


def _judge_without_float32(pair: ArrayPair, truth: Array, context: OutputContext) -> Comparison | None:
    """Judge again by the reference's result with every step in float64. Return None if that would change nothing."""
    exact = context.run_in_float64(_NO_FLOAT32)
    if not (pair.has_same_shape_and_kind(exact) and _could_explain_errors(pair, truth, exact)):
        return None
    shift = np.nan_to_num(exact - truth, posinf=0, neginf=0)

    def run_in_float64(nudge: InputNudge | None) -> Array | None:
        """Return a result of the reference, with its errors from float32 taken out unless it simulates errors."""
        result = context.run_in_float64(nudge)
        is_shifted = pair.has_same_shape_and_kind(result) and not (nudge and nudge.is_simulated)
        return result + shift if is_shifted else result

    comparison = judge_with_truth(pair, context._replace(run_in_float64=run_in_float64))
    if not comparison and _errs_like_reference(pair, exact, shift):
        return Comparison(True, {"max_abs_error": largest_computed_size(pair.actual - exact), "bad_elements": 0.0})
    return comparison


def _errs_like_reference(pair: ArrayPair, exact: Array, shift: Array) -> bool:
    """Return whether the reference's own steps in float32 make large errors, and the kernel's errors are no larger.

    The two need not err at the same elements. Each has its own error in the frequency of each column, for example.
    """
    for slices in pair.tile_slices():
        true_values = np.atleast_1d(exact)[slices]
        sizes = sizes_ignoring_masks(true_values, pair.dtype)
        allowed_errors = allowed_errors_of(true_values, sizes, pair.compute_precision)
        # All errors are measured as multiples of the allowed ones.
        kernel_errors = np.abs(pair.actual[slices].astype(true_values.dtype) - true_values) / allowed_errors
        expected_errors = np.abs(pair.expected[slices].astype(true_values.dtype) - true_values) / allowed_errors
        float32_errors = np.abs(np.atleast_1d(shift)[slices]) / allowed_errors
        limit_of_row = 1 + _MAX_LARGEST_ERROR_RATIO * float32_errors.max(-1, keepdims=True)
        is_mean_small = kernel_errors.mean() <= _MAX_MEAN_ERROR_RATIO * expected_errors.mean()
        if not (float32_errors.max() > 1 / 2 and is_mean_small and (kernel_errors <= limit_of_row).all()):
            return False
    return True


def _judge_by_float32_constants(pair: ArrayPair, truth: Array, context: OutputContext) -> Comparison | None:
    """Compare with the reference's result from constants in float32. Return None if that would change nothing."""
    if pair.compute_precision != DTYPES["float32"]:
        return None
    other = context.run_in_float64(_FLOAT32_CONSTANTS)
    if not (pair.has_same_shape_and_kind(other) and _could_explain_errors(pair, truth, other)):
        return None
    # The other truth must explain most of the error, because two arrays alone are judged with wide limits.
    if _distance(pair.actual, other) > _distance(pair.actual, truth) / 4:
        return None
    return replace(judge(pair.actual.reshape(pair.shape), other, dtype=pair.dtype.name), note=_NOTE_CONSTANTS)


def _could_explain_errors(pair: ArrayPair, truth: Array, other_truth: Array) -> bool:
    return _MAX_ERROR_OVER_SHIFT * _distance(other_truth, truth) > _distance(pair.actual, truth)


def _distance(first: Array, second: Array) -> float:
    """Return the norm of the finite differences, in a sample of the elements."""
    differences = spread_sample(first).astype(np.complex128) - spread_sample(second)
    return float(np.linalg.norm(differences[np.isfinite(differences)]))
