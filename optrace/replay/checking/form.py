"""The checks that come before values are compared: dtypes, shapes, and whether each element was written.

Each check raises `FormMismatch` if it fails. An `OutputPair` is a name, with the actual and the expected output of that
name. *Poison* is the value that an output buffer is filled with before the call, so that unwritten elements can be
found.

An `ObservedValue` is one value that a call gave. A tensor or a number has a `description` and values (`array`), and any
other value has only `printed_form`. `declared_in_case` is the case's own description of the output.
"""

import numpy as np

from optrace.metrics.bad_elements import describe_flagged
from optrace.metrics.error_map import error_map
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.replay.checking.matching import FormMismatch, OutputPair
from optrace.replay.checking.observation import ObservedValue
from optrace.replay.checking.poison import has_unmistakable_poison, still_poisoned


def check_dtype(pair: OutputPair, coarsest_allowed: str | None = None) -> None:
    """Check that the dtypes are equal. The actual float may be less precise, down to the dtype `coarsest_allowed`."""
    name, actual, expected = pair
    if (
        actual.description is None
        or expected.description is None
        or actual.is_python_number
        or expected.is_python_number
    ):
        return
    if numpy_dtype(actual.description.dtype) == numpy_dtype(expected.description.dtype):
        return
    got, wanted = DTYPES[actual.description.dtype], DTYPES[expected.description.dtype]
    if coarsest_allowed and got.kind == wanted.kind and wanted.eps < got.eps <= DTYPES[coarsest_allowed].eps:
        return
    raise FormMismatch("dtype", f"{name} is {actual}, expected {expected}")


def check_shape(pair: OutputPair) -> None:
    """Check that the shapes are equal. A value that is not a tensor has no shape, so it never matches a tensor."""
    name, actual, expected = pair
    # `unsupported` names a kind of tensor that optrace cannot read, such as a sparse one.
    if expected.description and not expected.description.unsupported and not expected.is_python_number:
        if actual.description is None and actual.why_no_values:
            raise FormMismatch("structure", f"{name} is no tensor ({actual.why_no_values}), expected {expected}")
        if actual.description and actual.description.unsupported:
            raise FormMismatch("structure", f"{name} is {actual.description.unsupported}, expected a plain {expected}")
    are_both_known = (actual.description or actual.printed_form) and (expected.description or expected.printed_form)
    if are_both_known and _shape_of(actual) != _shape_of(expected):
        raise FormMismatch("shape", f"{name} is {actual}, expected {expected}")
    # Of a large tensor, such as an updated copy of a KV cache, only the rows that the call touches may have been read.
    if actual.array is not None and expected.array is not None and _rows_of(actual) != _rows_of(expected):
        raise FormMismatch(
            "values", f"{name} differs from the expected one in the rows that Arg(rows=...) does not name"
        )


def _rows_of(output: ObservedValue) -> tuple[int, ...] | None:
    return output.description.touched_rows if output.description else None


def _shape_of(output: ObservedValue) -> tuple[int, ...] | None:
    return output.description.shape if output.description else None


def check_written(name: str, actual: ObservedValue, expected: ObservedValue | None, wants_error_maps: bool) -> None:
    """Check that no element of an output still holds the poison that its buffer was filled with before the call.

    With `wants_error_maps`, a failure also shows where in the tensor the unwritten elements lie.
    """
    unwritten = _unwritten_elements(actual, expected)
    if unwritten is None or not unwritten.any():
        return
    first = [int(index) for index in np.unravel_index(unwritten.argmax(), unwritten.shape)]
    mismatch = FormMismatch(
        "unwritten", f"{name}: {describe_flagged(unwritten, 'left unwritten')}; the first is at {first}"
    )
    if wants_error_maps:
        # Compared with zeros, each unwritten element counts as an error.
        mismatch.verdict.error_map = error_map(unwritten, np.zeros_like(unwritten))
    raise mismatch


def _unwritten_elements(actual: ObservedValue, expected: ObservedValue | None) -> Array | None:
    """Return, for each element, whether it is unwritten. Return None if poison cannot be told from a right result."""
    if actual.array is None or actual.description is None:
        return None
    dtype = actual.description.dtype
    poisoned = still_poisoned(actual.array, dtype)
    if expected is None or expected.array is None or expected.array.shape != poisoned.shape:
        return poisoned if has_unmistakable_poison(dtype) else None
    # Poison in the expected values means that the reference did not write there either, or that it is the right answer.
    with np.errstate(all="ignore"):
        return np.asarray(poisoned & ~still_poisoned(expected.array.astype(actual.array.dtype), dtype))


def is_wholly_unwritten(output: ObservedValue) -> bool:
    """Return whether this is an output buffer (its role is "out") that still holds nothing but poison."""
    if (
        output.array is None
        or not output.array.size
        or output.declared_in_case is None
        or output.declared_in_case.role != "out"
    ):
        return False
    dtype = output.declared_in_case.dtype
    return has_unmistakable_poison(dtype) and bool(still_poisoned(output.array, dtype).all())
