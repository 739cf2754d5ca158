"""Putting values into a tensor's description, for cases that are made in memory."""

from msgspec.structs import replace

from optrace.model.elements import Array, most_compact_order, pack_elements
from optrace.model.record import StoredValues, Tensor


def with_inline_values(tensor: Tensor, array: Array) -> Tensor:
    """Return a copy of the description that contains the values of `array` as hex, and so needs no other file."""
    order = most_compact_order(tensor)
    packed = pack_elements(array, tensor, order)
    return replace(tensor, values=StoredValues(hex=packed.data.hex(), order=order))
