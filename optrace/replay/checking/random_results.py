"""Judging a random result by statistics, since its elements cannot be compared one by one.

The statistics are its range, its share of zeros, its mean and its spread. Each is the mean of a *feature*: a number
between 0 and 1 that each element has, such as whether it is zero. The *trusted* result is the reference's or the
recorded one, and a right kernel differs from it in those means only by chance. A *draw* is one call of the function. An
`ObservedCall` holds all that one call returned or changed.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from optrace.model.elements import Array
from optrace.replay.checking.observation import ObservedCall
from optrace.replay.checking.verdict import Verdict

_ALLOWED_STANDARD_DEVIATIONS = 6  # Chance exceeds this about once in 500 million times.
_ELEMENTS_ALLOWED_TO_DIFFER = 10  # A rare feature is not normally distributed, so it needs this extra allowance.
_DRAWS_TO_CONFIRM = 64
_MOST_ELEMENTS = 1 << 20  # A larger result is judged by an evenly spaced sample of this many elements.

Draw: TypeAlias = Callable[[], ObservedCall]  # calls a function once more on the same inputs


class _Feature(NamedTuple):
    per_element: Callable[[Array], Array]  # gives the feature of each element
    describe: Callable[[Array], str]  # says what the statistic is for these values


def find_wrong_distribution(
    actual: ObservedCall,
    trusted: ObservedCall,
    draw_kernel: Draw,
    draw_trusted: Draw | None,
    has_finite_inputs: bool,
    is_layer: bool,
) -> Verdict | None:
    """Return a failure if an output is not distributed as the trusted one is.

    The functions are called again only to confirm a difference that their first results show.
    `is_layer` says that the op is a layer of a model. A layer may make one rare choice for its whole result, such as to
    skip a block, so a single trusted draw says nothing about its distribution.
    """
    trusted_outputs = _sampled_outputs(trusted)
    for position, (name, values) in enumerate(_sampled_outputs(actual)):
        if position >= len(trusted_outputs) or values is None:
            continue
        _, expected = trusted_outputs[position]
        if expected is None or expected.shape != values.shape or not expected.size:
            continue
        nan_count = np.count_nonzero(np.isnan(values))
        if nan_count and has_finite_inputs and np.isfinite(expected).all():
            return Verdict("fail", f"{name}: {nan_count:,} of {values.size:,} random values are NaN", cause="values")
        if is_layer and draw_trusted is None:
            continue
        for feature in _features(expected):
            if _differs_in_one_draw(feature.per_element(values), feature.per_element(expected)):
                kernel_means = _means_of_draws(feature, position, draw_kernel)
                trusted_means = _means_of_draws(feature, position, draw_trusted) if draw_trusted else []
                first_trusted_mean = feature.per_element(expected).mean()
                if _differs_in_many_draws(kernel_means, [first_trusted_mean, *trusted_means], values.size):
                    reason = (
                        f"{name}: {feature.describe(values)}, where {feature.describe(expected)} in the trusted result"
                    )
                    return Verdict("fail", reason, cause="values")
    return None


def _sampled_outputs(observation: ObservedCall) -> list[tuple[str, Array | None]]:
    """Return each output's values as real doubles, or None for an output that has none, or is only workspace.

    The outputs are what the call returned, or if that is nothing, the inputs that it changed.
    """
    sampled: list[tuple[str, Array | None]] = []
    for name, output in (observation.returned_values or observation.changed_inputs).items():
        # `declared_in_case` is the case's description of the output, and `description` is the one that was observed.
        description = output.declared_in_case or output.description
        if output.array is None or (description and description.role == "scratch"):
            sampled.append((name, None))
            continue
        array = np.atleast_1d(output.array)
        step = math.ceil((array.size / _MOST_ELEMENTS) ** (1 / array.ndim)) if array.size > _MOST_ELEMENTS else 1
        sample = array[(slice(None, None, step),) * array.ndim]
        sampled.append((name, (sample.real if sample.dtype.kind == "c" else sample).astype(np.float64)))
    return sampled


def _features(expected: Array) -> Iterator[_Feature]:
    finite = expected[np.isfinite(expected)]
    if not finite.size:
        return
    low, high = float(finite.min()), float(finite.max())
    margin = (high - low) / 64  # The trusted result may have been rounded differently.

    def is_outside(values: Array) -> Array:
        return np.asarray(~((values >= low - margin) & (values <= high + margin)), float)

    def scaled_to_trusted_range(values: Array) -> Array:
        """Clip the values to the trusted range and scale it to 0..1, so that one outlier cannot decide a mean."""
        return np.asarray((np.clip(np.nan_to_num(values), low, high) - low) / ((high - low) or 1))

    middle = scaled_to_trusted_range(finite).mean()
    yield _Feature(is_outside, lambda values: f"the random values range from {values.min():.4g} to {values.max():.4g}")
    yield _Feature(lambda values: np.asarray(values == 0, float), lambda values: f"{np.mean(values == 0):.1%} are zero")
    yield _Feature(scaled_to_trusted_range, lambda values: f"the mean is {values.mean():.4g}")
    yield _Feature(
        lambda values: np.abs(scaled_to_trusted_range(values) - middle),
        lambda values: f"the standard deviation is {values.std():.4g}",
    )


def _differs_in_one_draw(actual: Array, expected: Array) -> bool:
    """Return whether two arrays of a feature differ in their means by more than their own scatter explains."""
    differences = actual - expected
    variance_of_mean = differences.var() / differences.size
    # An op may make one random choice for a whole row or channel. Then only the rows or channels are independent.
    for axis, length in enumerate(differences.shape):
        slice_means = np.moveaxis(differences, axis, 0).reshape(length, -1).mean(axis=1)
        variance_of_mean = max(variance_of_mean, slice_means.var() / length)
    largest_difference_by_chance = (
        _ALLOWED_STANDARD_DEVIATIONS * math.sqrt(variance_of_mean) + _ELEMENTS_ALLOWED_TO_DIFFER / differences.size
    )
    return bool(abs(differences.mean()) > largest_difference_by_chance)


def _means_of_draws(feature: _Feature, position: int, draw: Draw) -> list[float]:
    outputs = (_sampled_outputs(draw()) for _ in range(_DRAWS_TO_CONFIRM))
    drawn = (each[position][1] for each in outputs if position < len(each))
    return [float(feature.per_element(values).mean()) for values in drawn if values is not None and values.size]


def _differs_in_many_draws(kernel_means: list[float], trusted_means: list[float], element_count: int) -> bool:
    """Return whether the means of many draws differ by more than chance explains.

    One draw is not enough for an op that makes a single random choice for its whole result.
    """
    kernel_variance = float(np.var(kernel_means))
    trusted_variance = float(np.var(trusted_means)) if len(trusted_means) > 1 else kernel_variance
    deviation = math.sqrt(kernel_variance / len(kernel_means) + trusted_variance / len(trusted_means))
    difference = abs(np.mean(kernel_means) - np.mean(trusted_means))
    return bool(difference > _ALLOWED_STANDARD_DEVIATIONS * deviation + _ELEMENTS_ALLOWED_TO_DIFFER / element_count)
