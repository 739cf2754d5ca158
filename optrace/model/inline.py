"""Putting a tensor's values into its description, for test cases that are made in memory and have no files."""

from msgspec.structs import replace

from optrace.model.elements import Array, most_compact_order, pack_elements
from optrace.model.record import StoredValues, Tensor


def with_inline_values(tensor: Tensor, array: Array) -> Tensor:
    """Return a copy of the description `tensor` that contains the values of the NumPy array, as hex text."""
    order = most_compact_order(tensor)  # the order of elements that takes the fewest bytes
    packed = pack_elements(array, tensor, order)
    return replace(tensor, values=StoredValues(hex=packed.data.hex(), order=order))
