"""Tied indices: where an input has equal values, an op such as `topk` or `argmax` may rightly pick any of them.

An `OutputPair` pairs one output of the kernel (`actual`) with the output that is `expected`. An output's values are in
its `array`. `CallInputs` has the descriptions of the call's input tensors, and their values before the call.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from optrace.model.elements import Array
from optrace.replay.checking.matching import OutputPair
from optrace.replay.checking.observation import CallInputs

_SELECTS_BY_VALUE = re.compile(r"arg_?(max|min)|top_?k|sort", re.IGNORECASE)  # as part of an op's name


def with_tied_indices_replaced(op: str, pairs: list[OutputPair], inputs: CallInputs) -> list[OutputPair]:
    """Return the pairs, with the kernel's indices replaced by the expected ones where both pick equal input values."""
    expected_arrays = [pair.expected.array for pair in pairs if pair.expected.array is not None]
    resolved = []
    for pair in pairs:
        actual, expected = pair.actual.array, pair.expected.array
        if actual is not None and expected is not None and _are_tied(op, actual, expected, expected_arrays, inputs):
            pair = pair._replace(actual=replace(pair.actual, array=expected))
        resolved.append(pair)
    return resolved


def _are_tied(op: str, actual: Array, expected: Array, all_expected: list[Array], inputs: CallInputs) -> bool:
    """Return whether two different arrays of indices pick the same values from an input that the op ranks."""
    if actual.dtype.kind not in "iu" or expected.dtype.kind not in "iu" or np.array_equal(actual, expected):
        return False
    other_results = [array for array in all_expected if array is not expected]
    # The op does not read its output buffers or its workspace.
    read_inputs = [name for name, tensor in inputs.tensors.items() if tensor.role not in ("out", "scratch")]
    for name in read_inputs:
        for values, axis, shape in _ways_to_index(inputs.values_before(name), expected.shape):
            picked_by_kernel = _gather(values, actual.reshape(shape), axis)
            picked_values = _gather(values, expected.reshape(shape), axis)
            if picked_values is None or picked_by_kernel is None or not _are_equal(picked_values, picked_by_kernel):
                continue
            # Equal values alone prove nothing: in a mask, say, nearly all are equal. There must also be a sign that the
            # op chooses its indices by these values: it returns them too, or they are the largest or the smallest.
            is_also_returned = _may_be_ranked_by_op(op, values) and any(
                _are_equal(picked_values, out) for out in other_results
            )
            is_chosen_by_value = (
                len(read_inputs) == 1
                and _may_be_ranked_by_op(op, values)
                and _are_extremes(picked_values, values, axis)
            )
            if (is_also_returned or is_chosen_by_value) and not _has_repeats(actual.reshape(shape), axis):
                return True
    return False


def _may_be_ranked_by_op(op: str, values: Array) -> bool:
    """Return whether the op may rank these values. Masks and ids are full of equal values, and are seldom ranked."""
    if _SELECTS_BY_VALUE.search(op):
        return True
    return values.dtype.kind not in "biu" and np.unique(_comparable(values)).size > 2


def _ways_to_index(values: Array, index_shape: tuple[int, ...]) -> Iterator[tuple[Array, int, tuple[int, ...]]]:
    """Yield each way in which indices of this shape could point into the values.

    A way is the array that is indexed, the axis, and the shape that the indices need for `np.take_along_axis`.
    """
    if all(size == 1 for size in index_shape):
        yield values.reshape(-1), 0, (1,)
    for axis in range(values.ndim):
        other_sizes = values.shape[:axis] + values.shape[axis + 1 :]
        if index_shape == other_sizes:  # The op has dropped the axis, as `argmax` does.
            yield values, axis, (*other_sizes[:axis], 1, *other_sizes[axis:])
        elif len(index_shape) == values.ndim and index_shape[:axis] + index_shape[axis + 1 :] == other_sizes:
            yield values, axis, index_shape


def _gather(values: Array, indices: Array, axis: int) -> Array | None:
    """Return the values at the indices, or None if an index is out of range."""
    if indices.min() < 0 or indices.max() >= values.shape[axis]:
        return None
    return _comparable(np.take_along_axis(values, indices.astype(np.intp), axis))


def _comparable(values: Array) -> Array:
    """Return the values in a dtype that NumPy can sort. The types of ml_dtypes become doubles."""
    return values if values.dtype.kind in "biufc" else values.astype(np.float64)


def _are_equal(first: Array, second: Array) -> bool:
    return first.size == second.size and np.array_equal(first.ravel(), _comparable(second).ravel(), equal_nan=True)


def _are_extremes(picked_values: Array, values: Array, axis: int) -> bool:
    """Return whether the picked values are the smallest, or the largest, of each line along the axis."""
    count = picked_values.shape[axis]
    in_order = np.moveaxis(np.sort(_comparable(values), axis), axis, -1)
    picked_in_order = np.moveaxis(np.sort(picked_values, axis), axis, -1)
    return _are_equal(picked_in_order, in_order[..., :count]) or _are_equal(picked_in_order, in_order[..., -count:])


def _has_repeats(indices: Array, axis: int) -> bool:
    return bool((np.diff(np.sort(indices, axis), axis=axis) == 0).any())
