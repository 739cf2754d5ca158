"""Reading and writing some rows of a tensor, without touching its other rows.

A row is one index of the tensor's first dimension. A *live* tensor is a framework's own object, and a `Tensor` is its
description. The description has `rows` if the user has declared that a call touches only some rows, as with the pages
of a KV cache. Its `touched_rows` then has their indices, or None if they are not known.

An adapter is optrace's plugin for one framework. Some adapters have their own `read_rows` and `write_rows`.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.protocols import RowReading, RowWriting
from optrace.model.record import Tensor
from optrace.runtime import adapters


def read_elements(live: Any, tensor: Tensor) -> Array:
    """Return the tensor's touched rows as a NumPy array, or all its elements if its description has no `rows`.

    The result may be a view of the tensor. Raises `Unsupported` if the elements cannot be read.
    """
    if tensor.rows is None:
        return adapters.load(tensor.framework).read(live)
    if tensor.touched_rows is None:
        raise Unsupported("only some of its rows may be read, and it is not known which")
    return read_rows(live, tensor.touched_rows)


def read_rows(live: Any, indices: Sequence[int]) -> Array:
    """Return a copy of these rows as a NumPy array. Raises `Unsupported` if they cannot be read."""
    tensor = adapters.describe(live)
    if not indices or not tensor.count:
        return np.empty((len(indices), *tensor.shape[1:]), numpy_dtype(tensor.dtype))
    adapter = adapters.load(tensor.framework)
    index_array = np.array(indices, np.int64)
    if hasattr(adapter, "read_rows"):
        return cast("RowReading", adapter).read_rows(live, index_array)
    return adapter.read(live)[index_array]


def write_rows(live: Any, indices: Sequence[int], rows: Array) -> None:
    """Write back rows that `read_rows` returned. A tensor that cannot change, such as JAX's, is left alone."""
    tensor = adapters.describe(live)
    adapter = adapters.load(tensor.framework)
    if not rows.size:
        return
    index_array = np.array(indices, np.int64)
    if hasattr(adapter, "write_rows"):
        cast("RowWriting", adapter).write_rows(live, index_array, rows)
    elif isinstance(live, np.ndarray) and live.flags.writeable:
        live[index_array] = rows
