"""Putting values into a tensor's description, for cases that are made in memory."""

from msgspec.structs import replace

from optrace.model.elements import Array, best_order, pack
from optrace.model.record import Tensor, Values


def with_inline_values(tensor: Tensor, array: Array) -> Tensor:
    """The tensor with these values in it, for a case that is made in memory."""
    order = best_order(tensor)
    return replace(tensor, values=Values(hex=pack(array, tensor, order).data.hex(), order=order))
