"""Ties at a cut: an op such as top-p keeps a row's largest values, and may rightly keep any of several equal ones.

An `OutputPair` pairs one output of the kernel (`actual`) with the output that is `expected`. An output's values are in
its `array`. `CallInputs` has the descriptions of the call's input tensors, and their values before the call.
"""

from dataclasses import replace

import numpy as np

from optrace.model.elements import Array
from optrace.replay.checking.matching import OutputPair
from optrace.replay.checking.observation import CallInputs

_FEWEST_DISTINCT_SCORES = 8  # An input with fewer is a mask or a constant, in which equal values mean nothing.
_MOST_ELEMENTS = 2**24


def with_ties_at_cut_reordered(pair: OutputPair, inputs: CallInputs) -> OutputPair:
    """Return the pair, with the kernel's values moved among tied positions to where the expected result has them."""
    actual, expected = pair.actual.array, pair.expected.array
    if actual is None or expected is None or not actual.ndim or not 0 < actual.size <= _MOST_ELEMENTS:
        return pair
    if actual.dtype.kind == "c" or expected.dtype.kind == "c" or actual.dtype.names:
        return pair
    for scores in inputs.floats_of_same_shape(pair.name, pair.actual):
        if (reordered := _reordered(actual, expected, scores.values)) is not None:
            return pair._replace(actual=replace(pair.actual, array=reordered))
    return pair


def _reordered(actual: Array, expected: Array, scores: Array) -> Array | None:
    """Return the actual values in the expected order among equal scores, or None if the op does not cut by them."""
    shape = (-1, actual.shape[-1])
    actual_rows, expected_rows, score_rows = (array.reshape(shape) for array in (actual, expected, scores))
    result = actual_rows.copy()
    has_tie = False
    for row in np.flatnonzero((actual_rows != expected_rows).any(1)):
        row_scores, row_expected = score_rows[row].astype(np.float64), expected_rows[row].astype(np.float64)
        expected_order = np.lexsort((row_expected, row_scores))
        sorted_scores, sorted_expected = row_scores[expected_order], row_expected[expected_order]
        is_same_score = sorted_scores[1:] == sorted_scores[:-1]
        grows_with_score = (sorted_expected[1:] >= sorted_expected[:-1]).all()
        if not grows_with_score or np.count_nonzero(~is_same_score) < _FEWEST_DISTINCT_SCORES - 1:
            return None
        # At the cut, equal scores have two results: a dropped value's, which is the lowest, and a kept value's.
        is_split = is_same_score & (sorted_expected[1:] != sorted_expected[:-1])
        if np.count_nonzero(is_split) == 1 and sorted_expected[is_split.argmax()] == sorted_expected[0]:
            positions = expected_order[sorted_scores == sorted_scores[is_split.argmax()]]
            tied_values = actual_rows[row, positions]
            result[row, positions] = tied_values[np.argsort(tied_values.astype(np.float64))]
            has_tie = True
    return result.reshape(actual.shape) if has_tie else None
