"""Choosing the rows that a call touches, for a case that does not say which they are.

A *pool* is a tensor that was recorded with `Arg(rows=...)`, such as a paged KV cache. A call touches only some rows of
its first dimension, and only those get values. A `Record` is the content of a case, and a `Tensor` describes a tensor
in it.
"""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.nodes import leaf_nodes
from optrace.model.record import Record, Rows, Tensor
from optrace.runtime.rows.indices import to_row_indices

_LARGEST_WHOLE_POOL = 32 << 20  # bytes; a pool up to this size gets values in all its rows, so no guess is needed


def lacks_row_indices(record: Record) -> bool:
    """Return whether an input is a pool whose touched rows are not known."""
    return any(tensor.rows is not None and tensor.rows.indices is None for tensor in record.tensors.values())


def guess_rows(record: Record, read_input: Callable[[str], Array]) -> Record:
    """Return the record with rows for each pool that lacks them. `read_input` returns an input's values by name.

    The guess is each row that one of the call's integers could mean, as the index of a page or of a slot in a page.
    """
    integers = _integers_of_call(record, read_input)
    tensors = dict(record.tensors)
    for name, tensor in record.tensors.items():
        if tensor.rows is not None and tensor.rows.indices is None:
            tensors[name] = replace(tensor, rows=_guess_for(tensor, integers))
    return replace(record, tensors=tensors)


def possible_page_sizes(pool: Tensor) -> list[int]:
    """Return the numbers by which an integer may have to be divided to give a row: 1, and each size of a row."""
    return list(dict.fromkeys(size for size in (1, *pool.shape[1:]) if size))


def is_index_tensor(tensor: Tensor) -> bool:
    """Return whether an input could have indices into a pool: it has integers that the call reads, and is no pool."""
    is_read = tensor.role not in ("out", "scratch")
    return DTYPES[tensor.dtype].kind in ("int", "uint") and is_read and tensor.rows is None


def _guess_for(pool: Tensor, integers: Array) -> Rows | None:
    """Return the rows that the integers could mean, or None if the pool is small enough to be filled whole."""
    if pool.nbytes <= _LARGEST_WHOLE_POOL:
        return None
    candidates = [integers // page_size for page_size in possible_page_sizes(pool)]
    return Rows(to_row_indices(candidates, pool.shape[0]), is_guess=True)


def _integers_of_call(record: Record, read_input: Callable[[str], Array]) -> Array:
    """Return the distinct values of the integer tensors, and of the integers among the other arguments."""
    arguments = [argument for _, argument in record.named_arguments]
    plain = [leaf for _, leaf in leaf_nodes(arguments) if type(leaf) is int and abs(leaf) < 2**63]
    arrays = [np.unique(read_input(name)) for name, tensor in record.tensors.items() if is_index_tensor(tensor)]
    return np.unique(np.concatenate([np.array(plain, np.int64), *(array.astype(np.int64) for array in arrays)]))
