"""Reviewing a failure of indices that the op chooses by scores, which it gets from a product of 16-bit matrices.

Examples are the experts that a router picks, and the token with the largest logit. If two scores are nearly equal,
rounding decides between them, and both choices are right.

The reference implementation runs several times in float64, with random errors in its products that are a few times
as large as those of rounding. A *nudge* (`InputNudge`) asks for one such run. An index is right if one of those runs
gives it. The *truth* is the result of the run without errors.
"""

import math

import numpy as np

from optrace.metrics.arithmetic import Arithmetic
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DType
from optrace.model.elements import Array

_MOST_ELEMENTS = 2**22
_MOST_RUNS = 48  # A run gives a close choice at least one time in eight, so this many runs seldom miss one.
_FIRST_RUNS = 8  # If these runs give under half of the kernel's choices, no more runs are made.
_CHANCE_DEVIATIONS = 2

_NOTE_CHOICES = "some indices differ where the scores behind them are so close that rounding to 16 bits decides"


def nudges_for_choices(dtype: DType, element_count: int, arithmetic: Arithmetic) -> tuple[InputNudge, ...]:
    """Return the nudges that `review_choices` may ask for. There are none unless the output could hold such indices."""
    half = arithmetic.product_dtype
    if half is None or dtype.kind not in ("int", "uint") or dtype.size < 2 or element_count > _MOST_ELEMENTS:
        return ()
    return tuple(InputNudge(seed, half.eps, "noisy products") for seed in range(_MOST_RUNS))


def review_choices(pair: ArrayPair, failure: Comparison, context: OutputContext) -> Comparison:
    """Return a pass if each wrong integer is a choice between nearly equal scores. Otherwise return `failure`."""
    nudges = nudges_for_choices(pair.dtype, pair.actual.size, pair.arithmetic)
    if not nudges or (_has_repeats(pair.actual) and not _has_repeats(pair.expected)):
        return failure
    truth = context.run_in_float64(None)
    if not pair.has_same_shape_and_kind(truth):
        return failure
    # An op may turn autocast off for its scores. So autocast counts only if the expected indices show its rounding.
    if not pair.arithmetic.half_input_dtype and (pair.expected == truth).all():
        return failure
    if not _do_runs_give_choices(pair, truth, nudges, context):
        return failure
    return Comparison(
        True, {"max_abs_error": failure.metrics["max_abs_error"], "bad_elements": 0.0}, note=_NOTE_CHOICES
    )


def _do_runs_give_choices(
    pair: ArrayPair, truth: Array, nudges: tuple[InputNudge, ...], context: OutputContext
) -> bool:
    """Return whether each of the kernel's other choices occurs in a run, and the runs make at least as many of them."""
    is_unexplained = pair.actual != pair.expected
    difference_count = np.count_nonzero(is_unexplained)
    is_unexplained &= pair.actual != truth
    changed_counts = []
    for nudge in nudges:
        result = context.run_in_float64(nudge)
        if not pair.has_same_shape_and_kind(result):
            return False
        is_unexplained &= pair.actual != result
        changed_counts.append(np.count_nonzero(result != truth))
        if len(changed_counts) < _FIRST_RUNS:
            continue
        usual_count = float(np.mean(changed_counts))
        is_too_often = difference_count > usual_count + _CHANCE_DEVIATIONS * math.sqrt(usual_count + 1)
        if is_too_often or not usual_count or 2 * np.count_nonzero(is_unexplained) > difference_count + 1:
            return False
        if not is_unexplained.any():
            return True
    return False


def _has_repeats(indices: Array) -> bool:
    """Return whether a row names one index twice, as a faulty top-k does if two scores are equal."""
    return indices.ndim > 1 and bool((np.diff(np.sort(indices)) == 0).any())
