"""Descriptors, which give a tensor's dtype, shape, strides and device, but not its values."""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache

import msgspec
from msgspec.structs import force_setattr

from optrace.model.dtypes import DTYPES, dtype_named
from optrace.model.errors import UsageError
from optrace.model.layouts import axis_of, layout_named

MAX_RANK = 64  # the most dimensions that a tensor may have
INT32_LIMIT = 2**31
_INT64_LIMIT = 2**63


class CaseFileStruct(
    msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, repr_omit_defaults=True
):
    """The base class of the structs in a test case's JSON file. Unknown fields are errors. Defaults are not written."""


class Quantisation(CaseFileStruct, frozen=True):
    """The meaning of a quantised tensor's integers: a stored `q` stands for `(q - offset) * 2**position / scale`."""

    position: int = 0
    scale: float = 1.0
    offset: int = 0


class Descriptor(CaseFileStruct, frozen=True):
    """A description of a tensor without its values.

    `strides` count elements, and are None if they are row-major. `offset` counts bytes. `layout` names the axes, as
    in `"NCHW"`. `onchip_dtype` is the dtype in which a kernel computes, if that differs from `dtype`.
    """

    dtype: str = "float32"
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None
    offset: int = 0
    device: str = "cpu"
    layout: str = "ARRAY"
    onchip_dtype: str | None = None
    quantisation: Quantisation | None = None
    stride_unit: int | None = None  # If a stride is not a whole number of elements: the unit of `strides`, in bytes.

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            force_setattr(self, "dtype", dtype_named(self.dtype).name)
        if self.onchip_dtype is not None:
            force_setattr(self, "onchip_dtype", dtype_named(self.onchip_dtype).name)
        # These strings are interned, because msgspec leaves out a default only if it is the very same object.
        force_setattr(self, "layout", "ARRAY" if self.layout == "ARRAY" else layout_named(self.layout))
        force_setattr(self, "device", sys.intern(self.device))
        force_setattr(self, "shape", tuple(self.shape))
        if len(self.shape) > MAX_RANK:
            raise UsageError(f"{len(self.shape)} dimensions are more than the limit of {MAX_RANK}")
        if self.shape and min(self.shape) < 0:
            raise UsageError(f"shape {list(self.shape)} has a negative size")
        if self.strides is not None:
            self._normalise_strides(tuple(self.strides))
        if self.nbytes >= _INT64_LIMIT:
            raise UsageError(f"shape {list(self.shape)} overflows 64 bits")

    def _normalise_strides(self, strides: tuple[int, ...]) -> None:
        """Check the strides, and store None in their place if they are row-major."""
        if len(strides) != len(self.shape):
            raise UsageError(f"shape {list(self.shape)} cannot have the strides {list(strides)}")
        is_row_major = strides == row_major_strides(self.shape) and self.stride_unit is None
        force_setattr(self, "strides", None if is_row_major else strides)
        if is_row_major and 0 not in self.shape:
            return  # Such strides cannot overflow unless `nbytes` does, and the caller checks `nbytes`.
        byte_distances = (*self.byte_strides, *self.relative_byte_range)
        if max(map(abs, byte_distances)) >= _INT64_LIMIT:
            raise UsageError(f"strides {list(strides)} overflow 64 bits")

    @property
    def itemsize(self) -> int:
        """The size of one element in bytes."""
        return DTYPES[self.dtype].size

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of elements times the size of one. Gaps and overlaps between elements do not count."""
        return math.prod(self.shape) * DTYPES[self.dtype].size

    @property
    def element_strides(self) -> tuple[int, ...]:
        """The strides, also where they are row-major and `strides` is None."""
        return self.strides or row_major_strides(self.shape)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        unit = self.stride_unit if self.strides and self.stride_unit else self.itemsize
        return tuple(stride * unit for stride in self.element_strides)

    @property
    def relative_byte_range(self) -> tuple[int, int]:
        """The start and the end of the bytes that the elements lie in, counted from the first element.

        The start is negative if a stride is.
        """
        if self.strides is None or 0 in self.shape:
            return 0, math.prod(self.shape) * DTYPES[self.dtype].size
        start, end = 0, self.itemsize
        for size, stride in zip(self.shape, self.byte_strides, strict=True):
            if stride < 0:
                start += (size - 1) * stride
            else:
                end += (size - 1) * stride
        return start, end

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are in row-major order with no gaps. The stride of an axis of size 1 does not matter."""
        if 0 in self.shape:
            return True
        axes = zip(self.shape, self.byte_strides, row_major_strides(self.shape), strict=True)
        return all(size == 1 or stride == row_major * self.itemsize for size, stride, row_major in axes)

    def has_other_strides_than(self, other: "Descriptor") -> bool:
        """Return whether two tensors of one shape differ in the stride of an axis that is longer than 1."""
        if self.strides == other.strides or self.shape != other.shape or 0 in self.shape:
            return False
        axes = zip(self.shape, self.element_strides, other.element_strides, strict=True)
        return any(size > 1 and stride != other_stride for size, stride, other_stride in axes)

    def has_same_rows_as(self, other: "Descriptor") -> bool:
        """Return whether the first dimensions of two tensors have the same size, and the same stride in bytes."""
        return self.shape[:1] == other.shape[:1] and self.byte_strides[:1] == other.byte_strides[:1]

    def dim(self, axis: str) -> int:
        """Return the size of the axis that the layout calls `"N"`, `"C"`, `"D"`, `"H"` or `"W"`."""
        return self.shape[axis_of(self.layout, axis.upper(), len(self.shape))]

    def __str__(self) -> str:
        return format_tensor(self.dtype, self.shape, self.strides, self.device)


def format_tensor(dtype: str, shape: Sequence[int], strides: Sequence[int] | None, device: str) -> str:
    """Return a short description of a tensor, such as `float32[8, 16] strides [1, 8] cuda:0`."""
    text = f"{dtype}{list(shape)}"
    if strides:
        text += f" strides {list(strides)}"
    if device and device != "cpu":
        text += f" {device}"
    return text


@lru_cache(maxsize=1024)
def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides, in elements, of a contiguous tensor of this shape."""
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1  # an empty axis counts as one element, as it does in PyTorch
    return tuple(reversed(strides))
