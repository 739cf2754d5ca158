"""Simplifying the aliasing, strides and values of a failing case, and saying which of them the failure needs.

A *variant* is a changed copy of the case, and `state.simplest_failing` is the simplest variant so far that still fails
in the same way. `state.adopt_if_same_failure` runs a variant, and makes it the simplest if it fails in that way too.
*Plain* values are small, regular numbers that are easy to read.
"""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from optrace.diagnose.reduce.state import ReductionState, is_same_failure
from optrace.diagnose.variants.layout import with_contiguous_strides, with_smallest_gaps
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array, apply_conj_and_neg_flags
from optrace.model.record import Tensor
from optrace.runtime.memory import ALIGNMENT, storage_groups

_MOST_TRIES_PER_TENSOR = 48
_MOST_ELEMENTS_NAMED = 3

# An error ratio is the error divided by the largest error that would pass. An error may be only rounding if its ratio
# has shrunk by a factor of more than `_MOST_ERROR_SHRINKAGE`, and is now below `_CLEAR_ERROR_RATIO`.
_MOST_ERROR_SHRINKAGE = 1000
_CLEAR_ERROR_RATIO = 16


def simplify_layouts(state: ReductionState) -> Iterator[str]:
    """Remove the aliasing, strides and misalignment that the failure does not need. Yield a text for each need."""
    variant = state.simplest_failing
    # `layouts` has each tensor's strides and offset, and its `group` of tensors that share memory. Immovable tensors
    # are packed into one buffer, so their layouts cannot be changed.
    layouts = {name: variant.layouts[name] for name in variant.record.tensors if name not in variant.immovable_tensors}
    for group in storage_groups(layouts):
        separated = {name: replace(tensor, group=None) for name, tensor in group.items()}
        if len(group) > 1 and not state.adopt_if_same_failure(state.simplest_failing.with_layouts(separated)):
            yield f"needs {' and '.join(group)} to share memory"
            continue
        for name in group:
            yield from _simplify_layout(state, name)


def _simplify_layout(state: ReductionState, name: str) -> Iterator[str]:
    """Try to make one tensor contiguous, and then aligned. Yield what the failure needs of its layout."""

    def try_layout(layout: Tensor) -> bool:
        variant = state.simplest_failing
        return layout == variant.layouts[name] or state.adopt_if_same_failure(variant.with_layouts({name: layout}))

    if not try_layout(with_contiguous_strides(state.simplest_failing.layouts[name])):
        try_layout(with_smallest_gaps(state.simplest_failing.layouts[name]))
        tensor = state.simplest_failing.tensors[name]
        if tensor.is_contiguous:  # Only axes of one element have unusual strides.
            yield f"needs the strides {list(tensor.element_strides)} in {name}"
        else:
            yield f"needs a non-contiguous {name}"
    if not try_layout(replace(state.simplest_failing.layouts[name], offset=0)):
        misalignment = state.simplest_failing.layouts[name].offset % ALIGNMENT
        yield f"needs {name} to start {misalignment} bytes past an aligned address"


def simplify_values(state: ReductionState) -> Iterator[str]:
    """Replace the values that the failure does not need by plain ones. Yield texts that name the needed values."""
    tensors = {
        name: state.simplest_failing.tensors[name]
        for name, values in state.simplest_failing.values.items()
        if values.size
    }
    has_floats = any(DTYPES[tensor.dtype].is_float_or_complex for tensor in tensors.values())
    for number, (name, tensor) in enumerate(tensors.items()):
        dtype = DTYPES[tensor.dtype]
        # `tensor.real` says that the op needs the recorded values, so others cannot be made up. The same goes for
        # booleans, and for integers in a call that also has floats, since those are indices, lengths and the like.
        if tensor.real or dtype.kind == "bool" or (has_floats and not dtype.is_float_or_complex):
            needed = [range(tensor.count)] if _passes_with_zeros(state, name) else []
        else:
            plain = _plain_values(tensor, number).astype(state.simplest_failing.values[name].dtype)
            needed = _replace_values(state, name, plain.reshape(-1))
        # The message shows the values as the kernel sees them: after any overlap, conjugation or negation.
        seen_values = apply_conj_and_neg_flags(state.simplest_failing.values_seen_by_kernel()[name], tensor)
        yield from _describe_needed_values(name, needed, seen_values)


def _passes_with_zeros(state: ReductionState, name: str) -> bool:
    """Return whether the kernel passes with zeros in this input, although the expected result is not trivial."""
    if not state.has_reference:
        return False
    variant = state.simplest_failing
    verdict = state.judge(variant.with_values({name: np.zeros_like(variant.values[name])}))
    return verdict.passed and not verdict.could_hardly_fail


def _plain_values(tensor: Tensor, tensor_number: int) -> Array:
    """Return the numbers 1 to 7 again and again, from a different start in each tensor.

    A constant would hide misplaced elements. For floats the numbers are divided by 8, which also suits logarithms and
    probabilities.
    """
    one_to_seven = np.roll(np.arange(1, 8, dtype=np.float32), -2 * tensor_number)
    counting = np.resize(one_to_seven, tensor.shape)
    return np.asarray(counting / 8 if DTYPES[tensor.dtype].is_float_or_complex else counting)


def _replace_values(state: ReductionState, name: str, plain: Array) -> list[range]:
    """Replace as many elements by plain values as possible, while the kernel still fails.

    A range of elements that cannot be replaced is split in two, and each half is tried. Return the ranges, counted in
    row-major order, that had to stay as they were.
    """

    def try_range(elements: range, new_values: Array | int) -> bool:
        values = state.simplest_failing.values[name].copy()
        values.reshape(-1)[elements.start : elements.stop] = new_values
        return _fails_with_values(state, state.simplest_failing.with_values({name: values}))

    # A single element gets a second try with this, in case its plain value hides the bug by chance.
    other_plain_value = 1 if DTYPES[state.simplest_failing.tensors[name].dtype].is_float_or_complex else 8
    pending = deque([range(plain.size)])
    needed = []
    for _ in range(_MOST_TRIES_PER_TENSOR):
        if not pending:
            break
        elements = pending.popleft()
        if try_range(elements, plain[elements.start : elements.stop]):
            continue
        if len(elements) > 1:
            middle = len(elements) // 2
            pending += [elements[:middle], elements[middle:]]
        elif not try_range(elements, other_plain_value):
            needed.append(elements)
    return [*needed, *pending]


def _fails_with_values(state: ReductionState, variant: Variant) -> bool:
    """Return whether the kernel clearly fails on this variant too. If the failure looks the same, adopt the variant."""
    old, new = state.verdict.metrics, state.judge(variant).metrics
    old_ratio, new_ratio = old.get("error_ratio", math.inf), new.get("error_ratio", math.inf)
    if new_ratio < min(_CLEAR_ERROR_RATIO, old_ratio / _MOST_ERROR_SHRINKAGE):
        return False  # What is left of the error may be only rounding.
    if math.isfinite(old.get("max_abs_error", 0)) != math.isfinite(new.get("max_abs_error", 0)):
        # The old values are not needed, but they stay: a NaN and a wrong number may come from different bugs.
        return is_same_failure(state.judge(variant), state.verdict) and state.is_accepted_by_reference(variant)
    return state.adopt_if_same_failure(variant)


def _describe_needed_values(name: str, needed: list[range], values: Array) -> Iterator[str]:
    """Yield a text for each element that the failure needs, or one for the whole tensor if there are many."""
    if sum(map(len, needed)) > _MOST_ELEMENTS_NAMED:
        yield f"needs the values of {name}"
        return
    for position in sorted(position for elements in needed for position in elements):
        index = [int(coordinate) for coordinate in np.unravel_index(position, values.shape)]
        element = f"{name}{index}" if index else name
        yield f"needs {element} = {values[tuple(index)]!s}"
