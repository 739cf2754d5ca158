"""Judging a result again, to see whether values that cancel or cross a threshold in the op explain its errors.

For that the op is *probed*: it runs again on changed inputs. A *nudge* (`InputNudge`) is one such change, and
`ProbeOutputs` has the op's result for each nudge. The probed function is the reference implementation in float64. If
there is no reference, the kernel itself is probed, and fewer errors are then accepted.

A `pair` has the actual and the expected array. `pair.compute_precision` is the result's dtype, or a less precise dtype
in which the op may be computed.
"""

from dataclasses import replace

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.probes import UNCHANGED_INPUTS, ProbeOutputs, probe_nudges
from optrace.metrics.default.scale import MASK_MAGNITUDE, sizes_ignoring_masks, typical_sizes_by_row_and_column
from optrace.metrics.default.simulation.runs import is_far_off
from optrace.metrics.default.tolerance import rounding_limits
from optrace.metrics.judge import judge_pair
from optrace.metrics.reruns.output_context import RunOnChangedInputs
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DType
from optrace.model.elements import Array

_MAX_PROBED_ELEMENTS = 2**23  # Eight results of this size in float64 take 500 MB.
_MAX_PURE_NOISE = 0.5  # as a share of the error that is allowed for the largest value among the call's outputs
_MAX_ERROR_OVER_SENSITIVITY = 12  # Correct kernels of real models reach 6.4. A skipped row has about 30 or more.

_NOTE_ONLY_NOISE = "one output is only rounding noise beside the call's other outputs, so its values were not compared"
_NOTE_KERNEL_PROBED = (
    "values were allowed the error of larger ones that cancel, or of a threshold that rounding crossed; "
    "a reference that runs in float64 would check them more closely"
)


def can_be_probed(dtype: DType, element_count: int) -> bool:
    """Return whether an output is a float of at least 16 bits, and small enough to compute several more times."""
    return dtype.is_float_or_complex and dtype.size >= 2 and element_count <= _MAX_PROBED_ELEMENTS


def judge_by_probing_reference(
    pair: ArrayPair, extra_results: ExtraResults, run_in_float64: RunOnChangedInputs
) -> Comparison | None:
    """Judge again after probing the reference. Return None if probing cannot help.

    `extra_results` has the reference's float64 results so far: on unchanged inputs, and on slightly changed ones.
    """
    # An op that only sums products, as a matmul does, has no intermediate values that probes could reveal.
    if extra_results.only_sums_products or is_far_off(pair.actual, extra_results.float64_result):
        return None
    known_result = extra_results.float64_result
    probes = _probe(pair, lambda nudge: known_result if nudge == UNCHANGED_INPUTS else run_in_float64(nudge))
    return judge_pair(pair, None, extra_results, probes) if probes else None


def judge_by_probing_kernel(
    pair: ArrayPair, run_kernel: RunOnChangedInputs, largest_output: float
) -> Comparison | None:
    """Judge again after probing the kernel. Return None if the kernel cannot be probed.

    `largest_output` is the largest expected value among all outputs of the call. A failure says whether rounding could
    still be its cause.
    """
    probes = _probe(pair, run_kernel)
    if probes is None:
        return None
    if _is_only_noise(pair, probes, largest_output):
        return Comparison(True, note=_NOTE_ONLY_NOISE)
    comparison = judge_pair(pair, None, None, probes)
    if comparison:
        return replace(comparison, note=_NOTE_KERNEL_PROBED)
    return replace(comparison, could_be_rounding=_is_within_sensitivity(pair, probes))


def largest_computed_size(values: Array) -> float:
    """Return the largest magnitude among float values. NaN, Inf and the huge values of attention masks are left out."""
    pair = ArrayPair(values, values)
    with np.errstate(all="ignore"):
        parts = (np.asarray(pair.expected[slices], pair.narrowest_exact_type) for slices in pair.tile_slices())
        return max((_largest_size_in_tile(part, pair.dtype) for part in parts), default=0.0)


def _largest_size_in_tile(values: Array, dtype: DType) -> float:
    largest = float(np.abs(values).max())
    if largest < MASK_MAGNITUDE:  # Most tiles have nothing to leave out, and this test is several times quicker.
        return largest
    return float(sizes_ignoring_masks(np.where(np.isfinite(values), values, 0), dtype).max())


def _probe(pair: ArrayPair, run: RunOnChangedInputs) -> ProbeOutputs | None:
    """Run a function for each nudge. Return None if a result is missing, or has another shape or kind."""
    results = {}
    for nudge in probe_nudges(pair.compute_precision):
        result = run(nudge)
        if not pair.has_same_shape_and_kind(result):
            return None
        results[nudge] = result
    return ProbeOutputs(results, pair.compute_precision)


def _is_within_sensitivity(pair: ArrayPair, probes: ProbeOutputs) -> bool:
    """Return whether each error is about as small as the one that rounding the op's inputs would cause there.

    That can be large where the op is steep, as a softmax of large scores is, or has thresholds, as a ReLU has. It does
    not prove the kernel right, since a real fault may be as small.
    """
    precision = pair.compute_precision
    for slices in pair.tile_slices():
        actual, expected = pair.read(slices, pair.double_precision_type)
        changes = probes.read(slices, pair.double_precision_type).changes_from_rounded_inputs()
        # A few probes cross only some of the thresholds, so an element also gets the change of its row and column.
        changes = np.maximum(changes, typical_sizes_by_row_and_column(changes))
        changes += precision.eps * np.maximum(np.abs(expected), precision.smallest_normal)
        with np.errstate(invalid="ignore"):  # Equal infinities have no difference.
            if (np.abs(actual - expected) > _MAX_ERROR_OVER_SENSITIVITY * changes).any():
                return False
    return True


def _is_only_noise(pair: ArrayPair, probes: ProbeOutputs, largest_output: float) -> bool:
    """Return whether the actual and the expected values are both just rounding noise in an output that should be zero.

    Such a result is tiny beside the call's other outputs, and changes completely when the inputs change a little. But
    it is the same when the inputs are the same, unlike the result of a race or of unwritten memory.
    """
    # `typical_rtol` is the error that rounding may make, as a share of the values around an element.
    largest_noise = _MAX_PURE_NOISE * rounding_limits(pair.compute_precision).typical_rtol * largest_output
    for slices in pair.tile_slices():
        actual, expected = pair.read(slices, pair.double_precision_type)
        part = probes.read(slices, pair.double_precision_type)
        is_tiny = np.abs(actual).max() <= largest_noise and np.abs(expected).max() <= largest_noise
        is_repeatable = np.array_equal(part.results[UNCHANGED_INPUTS], actual)
        if not (is_tiny and is_repeatable and part.changes_completely()):
            return False
    return True
