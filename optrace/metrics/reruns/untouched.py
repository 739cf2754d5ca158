"""Leaving out the elements that an op only keeps from an input, as it keeps most of a cache that it writes to.

Such *untouched* elements are exact in every kernel. Among many of them, the errors of the few computed elements would
seem small on average, and their sizes would seem to be those of the old values. So the untouched elements are set to
zero in every result, since the default criterion ignores zeros.

A `pair` has the actual and the expected array. `context` gives other versions of the same output.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from optrace.metrics.default.scale import spread_sample
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.tiles import ArrayPair
from optrace.model.elements import Array

_MIN_UNTOUCHED_SHARE = 2 / 3  # Fewer untouched elements hide little.


def without_untouched_elements(pair: ArrayPair, context: OutputContext) -> tuple[ArrayPair, OutputContext] | None:
    """Return the pair and the context with zeros for the untouched elements, or None unless most are untouched."""
    is_untouched = _find_untouched(pair, context) if pair.dtype.kind == "float" else None
    if is_untouched is None:
        return None

    def with_zeros(result: Array) -> Array:
        return np.where(is_untouched, np.zeros((), result.dtype), result)

    def zeroing(get_result: Callable[..., Array | None]) -> Callable[..., Array | None]:
        def get_with_zeros(*arguments: Any) -> Array | None:
            result = get_result(*arguments)
            return with_zeros(result) if pair.has_same_shape_and_kind(result) else None

        return get_with_zeros

    return (
        ArrayPair(with_zeros(pair.actual), with_zeros(pair.expected), pair.dtype.name, pair.arithmetic),
        context._replace(
            run_in_float64=zeroing(context.run_in_float64),
            recorded_result=zeroing(context.recorded_result),
            kernel_result=zeroing(context.kernel_result),
        ),
    )


def _find_untouched(pair: ArrayPair, context: OutputContext) -> Array | None:
    """Flag the elements in which both results equal one input, if that holds for most of the nonzero elements."""
    expected_sample = spread_sample(pair.expected)
    for candidate in context.inputs_of_same_shape():
        is_kept = (spread_sample(candidate.values) == expected_sample) & (expected_sample != 0)
        if np.count_nonzero(is_kept) > _MIN_UNTOUCHED_SHARE * np.count_nonzero(expected_sample):
            is_untouched: Array = (pair.expected == candidate.values) & (pair.actual == candidate.values)
            # An op that only keeps values or fills in zeros, as a ReLU does, computes nothing that could be hidden.
            return is_untouched if pair.expected[~is_untouched].any() else None
    return None
