"""Turning what a user gives as `Arg(rows=...)` into the indices of the rows that a call touches.

With that hint, the user names the only rows of a tensor that need recording, such as some pages of a KV cache. A row is
one index of the tensor's first dimension, and an *entry* is one of the integers that the user gave.
"""

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from optrace.model.elements import Array
from optrace.model.errors import UsageError
from optrace.runtime import adapters


def to_row_indices(given: Any, row_count: int) -> tuple[int, ...]:
    """Return the distinct rows, in ascending order, that `given` names in a tensor with `row_count` rows.

    A page table is often padded with entries that are negative or too large. Correct code may read a row for such an
    entry and then ignore it. So the result also has each row that such code could read: the row that a negative index
    means in Python, and the first or last row, to which the entry would be clamped.

    Raises `Unsupported` if a tensor of indices cannot be read.
    """
    if row_count == 0:
        return ()
    entries = np.concatenate([np.empty(0, np.int64), *_entries_in(given, row_count)])
    from_the_end = entries[(entries < 0) & (entries >= -row_count)] + row_count
    clamped = np.clip(entries, 0, row_count - 1)
    return tuple(np.union1d(clamped, from_the_end).tolist())


def _entries_in(given: Any, row_count: int) -> Iterator[Array]:
    """Yield all the indices in a tensor, an integer, a slice, or nested collections of these, as flat int64 arrays."""
    if adapter := adapters.adapter_of(type(given)):  # It is a tensor of some framework.
        yield _entries_of_array(adapter.read(given))
    elif isinstance(given, Integral):
        yield np.array([given], np.int64)
    elif isinstance(given, slice):
        yield np.arange(*given.indices(row_count), dtype=np.int64)
    elif isinstance(given, Iterable) and not isinstance(given, str | Iterator):
        items = list(given)
        if items and all(isinstance(item, int) for item in items):
            yield _entries_of_array(np.array(items))
        else:
            for item in items:
                yield from _entries_in(item, row_count)
    else:
        raise UsageError(f"Arg(rows=...) takes integers in a tensor or in lists, not a {type(given).__name__}")


def _entries_of_array(array: Array) -> Array:
    if array.dtype == bool:
        return np.flatnonzero(array)
    if array.dtype.kind not in "iu" and array.size:
        raise UsageError(f"Arg(rows=...) takes integers, not {array.dtype}")
    return array.astype(np.int64).ravel()


def some_other_rows(indices: tuple[int, ...], row_count: int) -> list[int]:
    """Return the first and the last row that are not among `indices`. The list is empty if there is no such row."""
    named = set(indices)
    if len(named) == row_count:
        return []
    first = next(row for row in range(row_count) if row not in named)
    last = next(row for row in reversed(range(row_count)) if row not in named)
    return sorted({first, last})
