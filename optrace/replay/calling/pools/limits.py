"""The rules for running a reference on a case that has pools.

A *pool* is a tensor of which a call touches only some rows, the *named* ones. On the host, its other rows cost no
memory. On a device, and in a copy or a gradient of the pool, they do, and in float64 they cost up to eight times as
much. A `Record` is the content of a case, and an `Observation` holds all that one call returned or changed.
"""

from collections.abc import Iterable

import numpy as np

from optrace.model.errors import Unsupported
from optrace.model.record import Record, Tensor
from optrace.replay.checking.observation import Observation, Output

_MOST_BYTES_IN_DOUBLE = 1 << 30
_KEEP_THE_ROWS = "the case does not say which rows the call touches; capture it with GEN_CASE=2"


def are_too_large_in_double(tensors: Iterable[Tensor]) -> bool:
    """Return whether the pools among these tensors, which are in double precision, are too large to exist in full."""
    return sum(tensor.nbytes for tensor in tensors if tensor.rows is not None) > _MOST_BYTES_IN_DOUBLE


def check_copies_fit_in_double(record: Record) -> None:
    """Raise `Unsupported` if a call in double precision would return a new tensor that is as large as its pool."""
    pool_shapes = {tensor.shape for tensor in record.tensors.values() if tensor.rows is not None}
    results = record.outcome.tensors.values() if record.outcome else ()
    if sum(result.nbytes for result in results if result.shape in pool_shapes) > _MOST_BYTES_IN_DOUBLE:
        raise Unsupported("a copy of its pool in float64 would take too much memory")


def has_guessed_rows(record: Record) -> bool:
    """Return whether replay has had to choose the named rows of a pool, because the case does not have them."""
    return any(tensor.rows is not None and tensor.rows.is_guess for tensor in record.tensors.values())


def check_guess_was_right(reference: Observation) -> None:
    """Raise `Unsupported` if a reference seems to have read a row that was not among the guessed ones.

    Those rows had NaN in them, so a NaN in what the reference gave is taken to come from there.
    """
    if any(map(_has_nan, (reference.result | reference.changed | reference.stored).values())):
        raise Unsupported(f"it gives NaN, and {_KEEP_THE_ROWS}")


def _has_nan(output: Output) -> bool:
    with np.errstate(invalid="ignore"):
        return output.array is not None and bool((output.array != output.array).any())
