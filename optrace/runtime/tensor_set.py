"""`TensorSet`: a grid of tensors that are packed into one buffer, as recurrent networks keep their weights.

A `Descriptor` has a tensor's dtype and shape, but no values. An adapter is optrace's plugin for one framework.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from optrace.model.descriptor import Descriptor
from optrace.model.errors import UsageError
from optrace.model.packing import PackedLayout
from optrace.model.record import Tensor
from optrace.runtime.adapters import adapter_of
from optrace.runtime.types import register_type

_BUFFER_FIELD = "packed_bytes"
BUFFER_SUFFIX = f".{_BUFFER_FIELD}"  # in a case, the name of a tensor set's buffer ends with this


class TensorSet(PackedLayout):
    """A grid of tensors, called the members, which lie one after another in `buffer`.

    `members` describes the tensors in row-major order, and `grid` is the shape of the grid, such as (layers, weights of
    a layer). The buffer is a contiguous tensor of any framework. By default it is a new NumPy array of zeros. The base
    class works out each member's `offset` in the buffer, and the total size `nbytes`.
    """

    def __init__(self, members: Iterable[Descriptor], grid: Sequence[int] | None = None, buffer: Any = None) -> None:
        super().__init__(members, grid)
        self.buffer = np.zeros(self.nbytes, np.uint8) if buffer is None else buffer
        adapter = adapter_of(type(self.buffer))
        if adapter is None:
            raise UsageError(f"a tensor set's buffer must be a tensor, not {type(buffer).__name__}")
        description = adapter.describe(self.buffer)
        if description.nbytes < self.nbytes or not description.is_contiguous:
            raise UsageError(f"this tensor set needs {self.nbytes} contiguous bytes, not {description}")

    def view(self, *index: int) -> Any:
        """Return the member at this place in the grid, as a view of the buffer."""
        return self._view(self.descriptor(*index))

    def views(self) -> list[Any]:
        """Return all members in row-major order, as views of the buffer."""
        return [self._view(member) for member in self.members]

    def __getitem__(self, index: int | tuple[int, ...]) -> Any:
        return self.view(*index) if isinstance(index, tuple) else self.view(index)

    def _view(self, member: Descriptor) -> Any:
        adapter = adapter_of(type(self.buffer))
        assert adapter
        return adapter.view(self.buffer, Tensor(**asdict(member)), member.offset)


def _flatten(tensor_set: TensorSet) -> dict[str, Any]:
    """Return the values by which a tensor set is recorded in a case. `_unflatten` rebuilds it from them."""
    return {
        "grid": tensor_set.grid,
        "descriptors": msgspec.to_builtins(tensor_set.members),
        _BUFFER_FIELD: tensor_set.buffer,
        # With these views, each member is recorded as a tensor too. Replay generates and compares it in its own dtype.
        "members": tensor_set.views(),
    }


def _unflatten(fields: dict[str, Any]) -> TensorSet:
    members = msgspec.convert(fields["descriptors"], list[Descriptor])
    return TensorSet(members, fields["grid"], fields[_BUFFER_FIELD])


register_type(TensorSet, _flatten, _unflatten, "optrace.TensorSet")
