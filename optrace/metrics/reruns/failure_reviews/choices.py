"""Reviewing a failure of indices that the op chooses by scores, which it gets from a product of 16-bit matrices.

Examples are the experts that a router picks, and the token with the largest logit. If two scores are nearly equal,
rounding decides between them, and both choices are right.

The reference implementation runs several times in float64, with random errors in its products that are twice as
large as those of rounding. A *nudge* (`InputNudge`) asks for one such run. An index is right if one of those runs
gives it. The *truth* is the result of the run without errors.
"""

import math

import numpy as np

from optrace.metrics.arithmetic import Arithmetic
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.nudges import InputNudge, NudgeKind
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DType
from optrace.model.elements import Array

_MOST_ELEMENTS = 2**22
_ERROR_FACTOR = 2
# If rounding can swap two scores, at least one run in eight swaps them. So this many runs seldom miss a swap.
_MOST_RUNS = 48
_FIRST_RUNS = 8  # If these runs explain under half of the wrong indices, no more runs are made.
_CHANCE_DEVIATIONS = 2

_NOTE_CHOICES = "some indices differ where the scores behind them are so close that rounding to 16 bits decides"


def nudges_for_choices(dtype: DType, element_count: int, arithmetic: Arithmetic) -> tuple[InputNudge, ...]:
    """Return the nudges that `review_choices` may ask for. There are none unless the output could hold such indices."""
    half = arithmetic.product_dtype
    if half is None or dtype.kind not in ("int", "uint") or dtype.size < 2 or element_count > _MOST_ELEMENTS:
        return ()
    kind: NudgeKind = "autocast" if arithmetic.autocast_dtype else "products"
    return tuple(InputNudge(seed, _ERROR_FACTOR * half.eps, kind) for seed in range(_MOST_RUNS))


def review_choices(pair: ArrayPair, failure: Comparison, context: OutputContext) -> Comparison:
    """Return a pass if each wrong integer is a choice between nearly equal scores. Otherwise return `failure`."""
    nudges = nudges_for_choices(pair.dtype, pair.actual.size, pair.arithmetic)
    if not nudges:
        return failure
    truth = context.run_in_float64(None)
    if not pair.has_same_shape_and_kind(truth):
        return failure
    # An op may turn autocast off for its scores. So autocast counts only if the expected indices show its rounding.
    if not pair.arithmetic.half_input_dtype and (pair.expected == truth).all():
        return failure
    if not _explain_by_runs(pair, truth, nudges, context):
        return failure
    return Comparison(
        True, {"max_abs_error": failure.metrics["max_abs_error"], "bad_elements": 0.0}, note=_NOTE_CHOICES
    )


def _explain_by_runs(pair: ArrayPair, truth: Array, nudges: tuple[InputNudge, ...], context: OutputContext) -> bool:
    """Run the reference until each wrong index of the kernel has occurred. Return whether that explains them."""
    is_unexplained = (pair.actual != pair.expected) & (pair.actual != truth)
    wrong_count = np.count_nonzero(pair.actual != pair.expected)
    runs = []
    for nudge in nudges:
        result = context.run_in_float64(nudge)
        if not pair.has_same_shape_and_kind(result):
            return False
        runs.append(np.atleast_1d(result))
        is_unexplained &= pair.actual != result
        if len(runs) >= _FIRST_RUNS and not is_unexplained.any():
            return _is_like_runs(pair.actual, np.atleast_1d(truth), runs)
        if len(runs) >= _FIRST_RUNS and 2 * np.count_nonzero(is_unexplained) > wrong_count + 1:
            return False
    return False


def _is_like_runs(actual: Array, truth: Array, runs: list[Array]) -> bool:
    """Return whether the kernel's integers, taken together, differ from the truth only as those of the runs do."""
    usual_count = float(np.mean([np.count_nonzero(run != truth) for run in runs]))
    max_count = usual_count + _CHANCE_DEVIATIONS * math.sqrt(usual_count + 1)
    if not usual_count or np.count_nonzero(actual != truth) > max_count:
        return False
    # The total cannot change if the integers are an order of all elements, or the numbers of tokens for each expert.
    if actual.sum() != truth.sum() and all(run.sum() == truth.sum() for run in runs):
        return False
    # A faulty top-k names one index twice where two scores are equal.
    return _count_new_repeats(actual, truth) <= max(_count_new_repeats(run, truth) for run in runs)


def _count_new_repeats(indices: Array, truth: Array) -> int:
    """Return how many indices equal the one before them, at places where the true ones do not."""
    return int(np.count_nonzero((np.diff(indices) == 0) & (np.diff(truth) != 0)))
