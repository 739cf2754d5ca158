"""The gradients of pools. A *pool* is a tensor, such as a KV cache, of which a call touches only some rows.

A framework gives a gradient of the pool's full shape. Its touched rows are compared, and its other rows must be zeros.
A `Tensor` is a description, and a *live* tensor is the framework's own object. An `ObservedValue` has a description and
values.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.record import Tensor
from optrace.replay.calling.observing import observe_tensor
from optrace.replay.calling.pools.filler import UNTOUCHED_ROW_CLAUSE, first_wrong_untouched_row
from optrace.replay.calling.pools.rules import is_too_large_in_double
from optrace.replay.checking.observation import ObservedValue
from optrace.runtime import adapters
from optrace.store.case import Case


def check_gradients_fit_in_memory(case: Case, inputs: Iterable[str]) -> None:
    """Raise `Unsupported` if the case is in double precision, and these inputs' gradients would then be too large."""
    tensors = case.record.tensors
    # A tensor has `rows` only if it is a pool.
    if is_too_large_in_double(case, [tensors[name] for name in inputs if tensors[name].rows]):
        raise Unsupported("the gradient of its pool in float64 would take too much memory")


def observe_gradient(gradient: Any, tensor: Tensor) -> ObservedValue:
    """Return a copy of the live gradient of the input `tensor`. For a pool, the copy has only the touched rows."""
    if not _is_gradient_of_pool(gradient, tensor):
        return observe_tensor(gradient, copy=True)
    output = observe_tensor(gradient, rows=tensor.rows)
    output.description = output.description.cut_to_touched_rows if output.description else None
    return output


def find_stray_gradient(
    gradients: Mapping[str, Any], inputs: Mapping[str, Tensor], outputs: Iterable[Tensor]
) -> str | None:
    """Say which row of a pool got a gradient although the call does not touch it, if any did.

    If one of the `outputs` is a pool too, the gradients of its other rows rightly pass through to those of the input.
    """
    if any(output.rows for output in outputs):
        return None
    for name, gradient in gradients.items():
        if _is_gradient_of_pool(gradient, inputs[name]):
            described = replace(adapters.describe(gradient), rows=inputs[name].rows)
            row = first_wrong_untouched_row(gradient, described, _is_not_zero)
            if row is not None:
                return f"gave a gradient to row {row} of {name}, {UNTOUCHED_ROW_CLAUSE}"
    return None


def _is_gradient_of_pool(gradient: Any, tensor: Tensor) -> bool:
    if tensor.touched_rows is None:
        return False
    description = adapters.describe(gradient)
    return description.shape == tensor.shape and not description.unsupported


def _is_not_zero(rows: Array) -> Array:
    """Return, for each row, whether it has an element that is not zero. The bits are checked first, which is faster."""
    elements = rows.reshape(len(rows), -1)
    flags = elements.view("u1").any(axis=1)
    # A zero may have its sign bit set. A structured dtype only holds raw bits, and cannot be compared as numbers.
    if flags.any() and not rows.dtype.names:
        flags = (elements != 0).any(axis=1)
    return np.asarray(flags)
