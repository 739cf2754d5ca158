"""The few facts about a tensor that a log shows."""

from typing import Self

import msgspec

from optrace.model.descriptor import Descriptor


class TensorSummary(msgspec.Struct, frozen=True, cache_hash=True, omit_defaults=True, gc=False):
    """What a log shows of a tensor, except for its address, which changes from call to call."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: str
    # The range of bytes that the elements lie in, counted from the first element.
    relative_byte_range: tuple[int, int] = msgspec.field(name="extent")
    strides: tuple[int, ...] | None = None  # in elements; None if the tensor is contiguous in row-major order

    @classmethod
    def of(cls, name: str, tensor: Descriptor) -> Self:
        """Return the summary of a tensor's full description."""
        return cls(name, tensor.dtype, tensor.shape, tensor.device, tensor.relative_byte_range, tensor.strides)
