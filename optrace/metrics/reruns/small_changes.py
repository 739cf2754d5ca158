"""Finding a wrong change in an op that only changes one of its inputs a little, as an optimiser's step does.

The allowed error of such a result follows from the size of its values, and may be larger than the whole change. A step
in the wrong direction would then pass. So the change is judged at its own size, in the elements that are small enough
to show it. The *start* is the input that the op changes, and a *change* is a result minus the start.

An op may also give its input back with nothing but rounding noise, as an FFT and its inverse do. Such noise changes at
random with the inputs, and a real change does not. So the kernel runs on *nudged* (slightly changed) inputs before it
fails. The *truth* is the reference implementation's result from float64 inputs.
"""

from dataclasses import replace

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.probes import opposite_nudges
from optrace.metrics.default.scale import spread_sample
from optrace.metrics.default.tolerance import rounding_limits
from optrace.metrics.reruns.mixed_precision import at_precision_of_products, may_have_16_bit_products
from optrace.metrics.reruns.output_context import FloatInput, OutputContext
from optrace.metrics.rounding import round_to
from optrace.metrics.tiles import ArrayPair
from optrace.model.elements import Array

_MAX_SMALL_CHANGE = 1 / 3  # as a share of the values. The usual limits are strict enough for a larger change.
_SAMPLE_SIZE = 2**18  # An output of twice this size or more is sampled.
TAIL_LENGTH = 256  # The last elements are always in the sample, because a loop that stops early leaves them out.

_EPS_OF_OWN_ROUNDINGS = 3.5  # A kernel may round each value seven times.
_EPS_OF_CHANGE = 4  # A change may err by this many eps of its size, in the least precise dtype of the call.
# This share of the change is allowed even in float32, because a constant such as 1 - 0.999 loses most of its digits.
_MIN_CHANGE_RTOL = 1e-3
_MAX_ERROR_OVER_NOISE = 4
_MAX_NOISE_IN_EPS = 64  # The expected result's noise may be this many eps of the start's size.

_FEWEST_WRONG = 8
# An *agreement* is the mean product of the signs of two arrays.
_MIN_AGREEMENT_OF_SCALING = 0.9  # If nearly all values grow, or nearly all shrink, the op may be scaling its input.
_MAX_AGREEMENT_OF_NOISE = 0.2
_CHANCE_DEVIATIONS = 3

_NOTE_CHANGES_DIFFER = "its small changes to {} differ from the recorded ones; a reference would show which are right"
_NOTE_NOT_RERUN = "its small changes to {} differ from the expected ones; it could not run on other inputs to show why"


def check_small_change(pair: ArrayPair, passed: Comparison, context: OutputContext) -> Comparison:
    """Return a failure if the op changes an input a little, and the kernel's change is wrong. Else return a pass."""
    if pair.dtype.kind != "float" or pair.dtype.size < 2 or pair.actual.size < _FEWEST_WRONG:
        return passed
    with np.errstate(all="ignore"):
        start = _find_start(pair, context.inputs_of_same_shape())
        if start is None:
            return passed
        changes = _Changes(pair, start, context)
        suspect_count = changes.wrong_count()
        if suspect_count < _FEWEST_WRONG:
            return passed
        # Each measure of noise misses some elements by chance. If it explains most errors, the rest count as noise too.
        fewest_wrong = max(_FEWEST_WRONG, suspect_count / 2)
        truth = context.run_in_float64(None)
        has_truth = pair.has_same_shape_and_kind(truth)
        if truth is not None and has_truth:
            changes.accept_values_near(truth)
        if changes.wrong_count() >= fewest_wrong and not changes.accept_kernels_noise():
            return replace(passed, note=_NOTE_NOT_RERUN.format(start.name))
        if changes.wrong_count() < fewest_wrong:
            return passed
        if not has_truth and changes.could_be_noise_of_expected():
            return replace(passed, note=_NOTE_CHANGES_DIFFER.format(start.name))
        metrics = passed.metrics | {"bad_elements": float(changes.wrong_count())}
        return Comparison(False, metrics, changes.describe(), could_be_rounding=not has_truth)


def _find_start(pair: ArrayPair, candidates: list[FloatInput]) -> FloatInput | None:
    """Return the input that is nearest to the expected result, if the op changes it only a little."""
    if not candidates:
        return None
    expected = spread_sample(pair.expected).astype(np.float64)
    nearest, least_change = None, _MAX_SMALL_CHANGE * _median_size(expected)
    for candidate in candidates:
        change = _median_size(expected - spread_sample(candidate.values).astype(np.float64))
        if change < least_change:
            nearest, least_change = candidate, change
    return nearest


class _Changes:
    """The kernel's changes and the expected ones, in a sample of the elements, and which of them are wrong so far."""

    def __init__(self, pair: ArrayPair, start: FloatInput, context: OutputContext) -> None:
        self._pair = pair
        self._start = start
        self._context = context
        # The change may be computed from values that are less precise than the result.
        self._precision = (at_precision_of_products(pair) if may_have_16_bit_products(pair) else pair).compute_precision
        self._positions = _sampled_positions(pair.actual.size)
        self._start_values = self._sample_of(start.values)
        self._actual = self._changes_in(pair.actual)
        self._expected = self._changes_in(pair.expected)
        self._sizes = np.maximum(np.abs(self._actual), np.abs(self._expected))
        own_roundings = self._errors_from_own_size()
        typical_size = _median_size(self._sizes[self._sizes > own_roundings])
        change_rtol = max(_MIN_CHANGE_RTOL, _EPS_OF_CHANGE * self._precision.eps)
        self._allowed_errors = own_roundings + change_rtol * np.maximum(self._sizes, typical_size)
        self._errors = self._actual - self._expected
        self._is_wrong = np.abs(self._errors) > self._allowed_errors

    def _sample_of(self, values: Array) -> Array:
        sample: Array = values.reshape(-1)[self._positions].astype(np.float64)
        return sample

    def _changes_in(self, result: Array) -> Array:
        changes: Array = self._sample_of(result) - self._start_values
        return changes

    def _errors_from_own_size(self) -> Array:
        """Return the error that each element may have because its value, and not only its change, is rounded."""
        dtype = self._pair.dtype
        rtol = _EPS_OF_OWN_ROUNDINGS * dtype.eps
        if abs(_agreement(self._expected, self._start_values)) > _MIN_AGREEMENT_OF_SCALING:
            # A scale may come from a long sum, such as a norm, whose error all elements share.
            rtol = rounding_limits(dtype).value_rtol
        errors: Array = rtol * (np.abs(self._start_values) + np.abs(self._expected) + dtype.smallest_normal)
        return errors

    def wrong_count(self) -> int:
        return int(np.count_nonzero(self._is_wrong))

    def accept_values_near(self, truth: Array) -> None:
        """Accept the changes that are near the true ones, or not much further from them than the expected ones."""
        true_changes = self._changes_in(truth)
        noise = self._own_or_typical_size(self._expected - true_changes)
        self._is_wrong &= np.abs(self._actual - true_changes) > self._allowed_errors + _MAX_ERROR_OVER_NOISE * noise

    def accept_kernels_noise(self) -> bool:
        """Accept the errors that are no larger than the kernel's noise. Return False if that cannot be measured."""
        moves = []
        for nudge in opposite_nudges(self._precision):
            result = self._context.kernel_result(nudge)
            if not self._pair.has_same_shape_and_kind(result):
                # A kernel that has skipped its whole update gives no result either, and it has no noise.
                return self._start.is_written and not self._actual.any()
            nudged_start = self._sample_of(nudge.apply(self._start.name, self._start.values.astype(np.float64)))
            changes = self._sample_of(result) - round_to(nudged_start, self._start.dtype)
            moves.append(changes - self._actual)
        up, down = moves
        # Where the change depends strongly on the nudge, the op normalises its input, and does not add a step to it.
        self._is_wrong &= np.abs(up - down) <= self._sizes
        # Opposite nudges move a smooth value by the same amount in opposite directions, so their sum is noise.
        self._is_wrong &= np.abs(self._errors) > _MAX_ERROR_OVER_NOISE * self._own_or_typical_size(up + down)
        return True

    def _skips_update(self) -> bool:
        """Return whether the op updates the start in place, and the kernel has left the wrong elements as they were."""
        return self._start.is_written and not self._actual[self._is_wrong].any()

    def could_be_noise_of_expected(self) -> bool:
        """Return whether the errors are small and have no pattern, so that they may be the expected result's noise."""
        dtype, errors = self._pair.dtype, self._errors[self._is_wrong]
        # A result of mixed precision may have passed with errors far beyond the noise of its own dtype.
        max_noise = _MAX_NOISE_IN_EPS * dtype.eps * _median_size(self._start_values)
        if self._precision.eps > dtype.eps and _median_size(errors) > max_noise:
            return False
        patterns = [self._actual]
        # The errors of a wrong decay follow the start. In 16 bits, so do those of a formula that loses small values.
        if self._start.is_written or dtype.size > 2:
            patterns.append(self._start_values)
        return not (self._skips_update() or any(_are_related(errors, pattern[self._is_wrong]) for pattern in patterns))

    def _own_or_typical_size(self, noise: Array) -> Array:
        """Return the size of each element's noise, or the median size among the wrong elements if that is larger."""
        sizes: Array = np.maximum(np.abs(noise), _median_size(noise[self._is_wrong]))
        return sizes

    def describe(self) -> str:
        """Say that the change is wrong, and give a typical wrong element as an example."""
        wrong = np.flatnonzero(self._is_wrong)
        example = wrong[np.argsort(np.abs(self._errors[wrong]))[wrong.size // 2]]
        index = np.unravel_index(self._positions[example], self._pair.shape)
        return (
            f"the values differ only a little from the input {self._start.name}, and at least {wrong.size:,} of those "
            f"changes are wrong; the change at {list(map(int, index))} is {self._actual[example]:+.4g}, "
            f"expected {self._expected[example]:+.4g}"
        )


def _agreement(first: Array, second: Array) -> float:
    """Return the mean product of the signs, from -1 to 1, among the elements where neither value is zero or NaN."""
    products = np.sign(np.nan_to_num(first * second))
    return float(products.sum() / max(1, np.count_nonzero(products)))


def _are_related(first: Array, second: Array) -> bool:
    """Return whether the signs of two arrays agree, or disagree, clearly more often than by chance."""
    count = int(np.count_nonzero(second))
    return count > 0 and abs(_agreement(first, second)) > _MAX_AGREEMENT_OF_NOISE + _CHANCE_DEVIATIONS / count**0.5


def _sampled_positions(size: int) -> Array:
    """Return the row-major positions of the elements that are judged."""
    step = (size // _SAMPLE_SIZE) | 1  # An even step would often visit only a few of the columns.
    tail_start = max(0, size - TAIL_LENGTH)
    return np.concatenate([np.arange(0, tail_start, step), np.arange(tail_start, size)])


def _median_size(values: Array) -> float:
    """Return the median of the finite absolute values, or zero if there are none."""
    sizes = np.abs(values[np.isfinite(values)])
    return float(np.partition(sizes, sizes.size // 2)[sizes.size // 2]) if sizes.size else 0.0
