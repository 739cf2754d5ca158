"""Reviewing a failure of 8-bit integers that the op has rounded from floats, as a quantiser does.

Such an integer is a *code*. A small error in the float flips its code to a neighbour if the float lies near a rounding
boundary. On average a code then errs by as much as the float does, so many codes together show that error.

The op runs on *nudged* (slightly changed) inputs. That shows whether the integers are codes at all, and gives each
one's *slope*: how far it moves, divided by the relative change of the inputs. The op is the reference implementation in
float64, whose result is the *truth*. Without a reference it is the kernel itself.
"""

from dataclasses import replace

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.nudges import SMALL_NUDGES, distance_to_nearest_nudged_result
from optrace.metrics.default.probes import opposite_nudges
from optrace.metrics.default.scale import spread_sample
from optrace.metrics.reruns.output_context import OutputContext, RunOnChangedInputs
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

QUANTISED_PROBES = opposite_nudges(DTYPES["bfloat16"])  # They are large enough to change inputs of any float dtype.

_MOST_ELEMENTS = 2**24
_MAX_FLIP_OF_PACKED_CODES = 17  # A byte may hold two codes of 4 bits.
_MAX_FLIP = 2  # In bfloat16, neighbouring values near 127 are half a code apart.
_MIN_MOVING_SHARE = 1 / 32  # The probes must move at least this share of the codes.
_MAX_SHARE_OF_BOUNDARIES = 1 / 64  # This share of the values may lie on a boundary, if the inputs have few digits.

_MIN_OPPOSITE_OVER_SAME = 8  # Opposite probes must move this many times as many codes in opposite directions as alike.
_MAX_BIAS_IN_CODES = 0.25  # Rounding down, in place of rounding to the nearest, gives twice this mean error.

# These limit a sum of errors, as a multiple of eps times the sum of the slopes. One rounding to 16 bits gives 0.12.
_MAX_ERROR_OVER_SLOPES = 0.6
_MAX_ERROR_OVER_SLOPES_IN_GROUP = 1.5  # The values of a row or a column may share the rounding errors of a scale.
_MAX_BIAS_OVER_SLOPES = 0.4
_MIN_ERROR_OVER_SLOPES = 0.01

_CHANCE_DEVIATIONS = 4
_FEWEST_FLIPS = 8

_NOTE_FLIPS = "some integers were rounded to a neighbour, as happens if the floats behind them differ by rounding"


def may_be_quantised(dtype: DType) -> bool:
    return dtype.size == 1 and dtype.kind in ("int", "uint")


def review_quantised(pair: ArrayPair, failure: Comparison, context: OutputContext) -> Comparison:
    """Return a pass if rounding errors in floats explain the wrong integers. Otherwise return a failure."""
    max_error = failure.metrics["max_abs_error"]
    if max_error > _MAX_FLIP_OF_PACKED_CODES or pair.actual.size > _MOST_ELEMENTS:
        return failure
    truth = context.run_in_float64(None)
    has_truth = pair.has_same_shape_and_kind(truth)
    center = truth if truth is not None and has_truth else pair.actual
    trusted = _as_floats(center if has_truth else pair.expected)
    errors = _as_floats(pair.actual) - trusted
    if _largest_bias(errors, trusted) > max(_FEWEST_FLIPS, _MAX_BIAS_IN_CODES * errors.size):
        return failure
    slopes = _slopes_of_codes(pair, center, context.run_in_float64 if has_truth else context.kernel_result)
    if slopes is None:
        return failure
    passed = Comparison(True, {"max_abs_error": max_error, "bad_elements": 0.0}, note=_NOTE_FLIPS)
    if half := pair.arithmetic.product_dtype:
        # With the truth, flips on a boundary have been accepted already. A few other flips are no sign of rounding.
        is_widespread = np.count_nonzero(errors) >= max(_FEWEST_FLIPS, _MIN_ERROR_OVER_SLOPES * half.eps * slopes.sum())
        if (is_widespread or not has_truth) and _are_flips_explained(errors, trusted, half.eps * slopes):
            return passed
    if has_truth:
        return failure
    if _does_kernel_flip_too(pair, context.kernel_result):
        return passed
    return replace(failure, could_be_rounding=bool((errors != 0).mean() <= _MAX_SHARE_OF_BOUNDARIES))


def _slopes_of_codes(pair: ArrayPair, center: Array, run: RunOnChangedInputs) -> Array | None:
    """Return each code's slope, or None if the integers do not follow the inputs smoothly, as indices do not.

    `center` is the result of `run` for the case's own inputs.
    """
    up, down = map(run, QUANTISED_PROBES)
    if not (pair.has_same_shape_and_kind(up) and pair.has_same_shape_and_kind(down)):
        return None
    move_up, move_down = _as_floats(up) - _as_floats(center), _as_floats(down) - _as_floats(center)
    moving_count = np.count_nonzero(move_up - move_down)
    # Opposite changes of the inputs move a code in opposite directions, if they move it both times.
    opposite_count, same_count = np.count_nonzero(move_up * move_down < 0), np.count_nonzero(move_up * move_down > 0)
    if moving_count < _MIN_MOVING_SHARE * up.size or opposite_count <= _MIN_OPPOSITE_OVER_SAME * same_count:
        return None
    slopes: Array = np.abs(move_up - move_down) / (2 * QUANTISED_PROBES[0].step)
    return slopes


def _are_flips_explained(errors: Array, trusted: Array, units: Array) -> bool:
    """Return whether the errors are as few, as small and as balanced as those of rounding the floats to 16 bits.

    `trusted` has the right codes. `units` has each code's slope times the eps of 16 bits.
    """
    distances = np.abs(errors)
    if distances.max() > _MAX_FLIP or _exceeds(distances.sum(), _MAX_ERROR_OVER_SLOPES * units.sum()):
        return False
    # A fault may hit only one row, one column, or one value of the codes, such as zero or the largest.
    codes = (trusted - trusted.min()).astype(np.intp).ravel()

    def sums_of_groups(values: Array) -> Array:
        rows = values.reshape(-1, values.shape[-1])
        return np.concatenate([rows.sum(0), rows.sum(1), np.bincount(codes, values.ravel())])

    if _exceeds(sums_of_groups(distances), _MAX_ERROR_OVER_SLOPES_IN_GROUP * sums_of_groups(units)):
        return False
    return not _exceeds(_largest_bias(errors, trusted), _MAX_BIAS_OVER_SLOPES * units.sum())


def _largest_bias(errors: Array, trusted: Array) -> Array:
    """Return how far the errors add up in one direction: upwards, downwards, towards zero or away from it."""
    away_from_zero = errors * np.sign(trusted - np.median(spread_sample(trusted)))  # The code of zero need not be 0.
    bias: Array = np.abs([errors.sum(), away_from_zero.sum()]).max()
    return bias


def _exceeds(flip_counts: Array, limits: Array | float) -> bool:
    """Return whether any count of flips is above its limit by more than chance explains."""
    return bool((flip_counts > limits + _CHANCE_DEVIATIONS * np.sqrt(limits + 1)).any())


def _does_kernel_flip_too(pair: ArrayPair, run_kernel: RunOnChangedInputs) -> bool:
    """Return whether the kernel gives each expected code that it has missed, if its inputs change by a tiny amount."""
    nudged = {nudge: result for nudge in SMALL_NUDGES if pair.has_same_shape_and_kind(result := run_kernel(nudge))}
    if len(nudged) < len(SMALL_NUDGES):
        return False
    distances = distance_to_nearest_nudged_result(_as_floats(pair.expected), nudged)
    return not distances[pair.actual != pair.expected].any()


def _as_floats(codes: Array) -> Array:
    return np.atleast_1d(codes).astype(np.float32)
