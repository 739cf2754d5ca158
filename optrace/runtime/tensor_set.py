"""A grid of tensors in one packed buffer, as recurrent networks keep their weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from optrace.model.descriptor import Descriptor
from optrace.model.errors import UsageError
from optrace.model.packing import Packing
from optrace.model.record import Tensor
from optrace.runtime.adapters import adapter_of
from optrace.runtime.types import register_type

BUFFER_SUFFIX = ".packed_bytes"  # ends the name of a set's buffer in a case


class TensorSet(Packing):
    """Descriptors over `buffer`, a contiguous tensor of any framework: by default, NumPy zeros."""

    def __init__(self, members: Iterable[Descriptor], grid: Sequence[int] | None = None, buffer: Any = None) -> None:
        super().__init__(members, grid)
        self.buffer = np.zeros(self.nbytes, np.uint8) if buffer is None else buffer
        adapter = adapter_of(type(self.buffer))
        if adapter is None:
            raise UsageError(f"a tensor set's buffer must be a tensor, not {type(buffer).__name__}")
        described = adapter.describe(self.buffer)
        if described.nbytes < self.nbytes or not described.is_contiguous:
            raise UsageError(f"this tensor set needs {self.nbytes} contiguous bytes, not {described}")

    def view(self, *index: int) -> Any:
        """The member at this place in the grid, sharing the buffer's memory."""
        return self._view(self.descriptor(*index))

    def views(self) -> list[Any]:
        return [self._view(member) for member in self.members]

    def __getitem__(self, index: int | tuple[int, ...]) -> Any:
        return self.view(*index) if isinstance(index, tuple) else self.view(index)

    def _view(self, member: Descriptor) -> Any:
        adapter = adapter_of(type(self.buffer))
        assert adapter
        return adapter.view(self.buffer, Tensor(**asdict(member)), member.offset)


def _flatten(tensors: TensorSet) -> dict[str, Any]:
    # The views make each member a tensor of the case, to be generated and judged in its own dtype.
    members = msgspec.to_builtins(tensors.members)
    return {"grid": tensors.grid, "descriptors": members, BUFFER_SUFFIX[1:]: tensors.buffer, "members": tensors.views()}


def _unflatten(parts: dict[str, Any]) -> TensorSet:
    return TensorSet(msgspec.convert(parts["descriptors"], list[Descriptor]), parts["grid"], parts[BUFFER_SUFFIX[1:]])


register_type(TensorSet, _flatten, _unflatten, "optrace.TensorSet")
