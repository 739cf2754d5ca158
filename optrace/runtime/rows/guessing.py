"""Guessing which rows of a large tensor a call touches, for a case that does not say which they are.

A *pool* is a tensor of which a call touches only some rows of the first dimension, as the user has declared with
`Arg(rows=...)`. An example is a paged KV cache, in which each row is a page with several slots. At replay, only the
touched rows get values. A case that was recorded without values does not have their indices.

A `Record` is the content of a case file, and a `Tensor` is the description of a tensor in it.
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
    """Return the record with row indices for each pool that lacks them. `read_input` returns an input's values.

    The guess includes every row that one of the call's integers could refer to, either as the index of a page or as the
    index of a slot.
    """
    integers = _integers_of_call(record, read_input)
    tensors = dict(record.tensors)
    for name, tensor in record.tensors.items():
        if tensor.rows is not None and tensor.rows.indices is None:
            tensors[name] = replace(tensor, rows=_guess_for(tensor, integers))
    return replace(record, tensors=tensors)


def possible_page_sizes(pool: Tensor) -> list[int]:
    """Return the numbers by which an integer may have to be divided to give the index of a row.

    They are 1, for an integer that is a page's index, and the size of each other axis, for one that is a slot's index.
    """
    return list(dict.fromkeys(size for size in (1, *pool.shape[1:]) if size))


def is_index_tensor(tensor: Tensor) -> bool:
    """Return whether an input could hold indices into a pool: the call reads its integers, and it is not a pool."""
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
    plain_integers = [leaf for _, leaf in leaf_nodes(arguments) if type(leaf) is int and abs(leaf) < 2**63]
    arrays = [np.unique(read_input(name)) for name, tensor in record.tensors.items() if is_index_tensor(tensor)]
    parts = [np.array(plain_integers, np.int64), *(array.astype(np.int64) for array in arrays)]
    return np.unique(np.concatenate(parts))
