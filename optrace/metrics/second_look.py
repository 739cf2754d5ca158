"""A second look at a result that has failed, for errors that come from values hidden inside the op.

The op is *probed*: it runs again on changed inputs. An `InputNudge` is one such change, and `ProbeOutputs` has the op's
result for each nudge. The nudge `UNCHANGED` leaves the inputs as they are. `ExtraResults` holds the reference's results
from float64 inputs. Where there are none, the kernel itself is probed, and that excuses less.

An `ArrayPair` has the whole actual and expected arrays. Its `dtype` is that of the result, and its `precision` is that
dtype or a coarser one that the case allows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.evidence import ExtraResults
from optrace.metrics.default.nudges import InputNudge, is_sum_of_products
from optrace.metrics.default.probes import UNCHANGED, ProbeOutputs, probe_nudges
from optrace.metrics.default.scale import unmasked_sizes
from optrace.metrics.default.simulation.runs import is_far_off
from optrace.metrics.default.tolerance import limits_of
from optrace.metrics.judge import judge_pair
from optrace.metrics.tiles import ArrayPair
from optrace.model.elements import Array

# Returns one output of a function on changed inputs, or None if the function gives none.
ChangedResult: TypeAlias = Callable[[InputNudge], Array | None]

_MOST_PURE_NOISE = 0.5  # as a share of the error that is allowed for the largest value among the call's outputs

_ONLY_NOISE = "one output is only rounding noise beside the call's other outputs, so its values were not compared"
_BY_KERNEL = (
    "values were allowed the error of larger ones that cancel, or of a threshold that rounding crossed; "
    "a reference would check them more closely"
)


def judge_by_probing_reference(pair: ArrayPair, evidence: ExtraResults, in_double: ChangedResult) -> Comparison | None:
    """Judge again after probing the reference, which `in_double` runs in float64. Return None if that cannot help."""
    # An op that only sums products, as a matmul does, hides no values.
    if is_sum_of_products(evidence.nudged) or is_far_off(pair.actual, evidence.precise):
        return None
    probes = _probe(pair, lambda nudge: evidence.precise if nudge == UNCHANGED else in_double(nudge))
    return judge_pair(pair, None, evidence, probes) if probes else None


def judge_by_probing_kernel(pair: ArrayPair, kernel: ChangedResult, largest_output: float) -> Comparison | None:
    """Judge again after probing the kernel. Return None if the kernel cannot be probed.

    `largest_output` is the largest expected value among all outputs of the call.
    """
    probes = _probe(pair, kernel)
    if probes is None:
        return None
    if _is_only_noise(pair, probes, largest_output):
        return Comparison(True, note=_ONLY_NOISE)
    comparison = judge_pair(pair, None, None, probes)
    return replace(comparison, note=_BY_KERNEL)


def largest_computed_size(values: Array) -> float:
    """Return the largest magnitude among float values. NaN, Inf and the huge values of attention masks are left out."""
    pair = ArrayPair(values, values)
    with np.errstate(all="ignore"):
        parts = (np.asarray(pair.expected[window], pair.cheapest_type) for window in pair.windows())
        finite_parts = (np.where(np.isfinite(part), part, 0) for part in parts)
        return max((float(unmasked_sizes(part, pair.dtype).max()) for part in finite_parts), default=0.0)


def _probe(pair: ArrayPair, result_of: ChangedResult) -> ProbeOutputs | None:
    """Run a function for each nudge. Return None if a result is missing, or has another shape or kind."""
    results = {}
    for nudge in probe_nudges(pair.precision):
        result = result_of(nudge)
        if not pair.fits(result):
            return None
        results[nudge] = result
    return ProbeOutputs(results, pair.precision)


def _is_only_noise(pair: ArrayPair, probes: ProbeOutputs, largest_output: float) -> bool:
    """Return whether both results are what rounding leaves of an output that is zero in theory.

    Such a result is tiny beside the other outputs, and changes wholly when the inputs change a little. Unlike what a
    race or unwritten memory leaves, it is the same when the inputs are the same.
    """
    # `typical_rtol` is the error that rounding may make, as a share of the values around an element.
    largest_noise = _MOST_PURE_NOISE * limits_of(pair.precision).typical_rtol * largest_output
    for window in pair.windows():  # Each is the tuple of slices that selects one piece of the arrays.
        actual, expected = pair.read(window, pair.double_type)
        part = probes.read(window, pair.double_type)
        is_tiny = np.abs(actual).max() <= largest_noise and np.abs(expected).max() <= largest_noise
        is_repeatable = np.array_equal(part.results[UNCHANGED], actual)
        if not (is_tiny and is_repeatable and part.changes_wholly()):
            return False
    return True
