"""Descriptors: all there is to say about a tensor, short of its values."""

import math
import sys
from collections.abc import Sequence

import msgspec
from msgspec.structs import force_setattr

from optrace.model.dtypes import DTYPES, dtype_named
from optrace.model.errors import UsageError
from optrace.model.layouts import axis_of, layout_named

MAX_RANK = 64
INT32_LIMIT = 2**31


class CaseStruct(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, repr_omit_defaults=True):
    """The base of what case files hold: a misspelt field is an error, and defaults are not written."""


class Quantisation(CaseStruct, frozen=True):
    """A stored `q` stands for `(q - offset) * 2**position / scale`."""

    position: int = 0
    scale: float = 1.0
    offset: int = 0


class Descriptor(CaseStruct, frozen=True):
    """Strides count elements, and are row-major if not given. `offset` counts bytes."""

    dtype: str = "float32"
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None
    offset: int = 0
    device: str = "cpu"
    layout: str = "ARRAY"
    onchip_dtype: str | None = None
    quantisation: Quantisation | None = None
    stride_unit: int | None = None  # bytes, for strides that are no multiple of the element size

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            force_setattr(self, "dtype", dtype_named(self.dtype).name)
        if self.onchip_dtype is not None:
            force_setattr(self, "onchip_dtype", dtype_named(self.onchip_dtype).name)
        # Interned, so that they are seen to be the defaults, and are not written.
        force_setattr(self, "layout", "ARRAY" if self.layout == "ARRAY" else layout_named(self.layout))
        force_setattr(self, "device", sys.intern(self.device))
        force_setattr(self, "shape", tuple(self.shape))
        if len(self.shape) > MAX_RANK:
            raise UsageError(f"{len(self.shape)} dimensions are more than the limit of {MAX_RANK}")
        if self.shape and min(self.shape) < 0:
            raise UsageError(f"shape {list(self.shape)} has a negative size")
        if self.strides is not None:
            self._check_strides(tuple(self.strides))
        if self.nbytes >= 2**63:
            raise UsageError(f"shape {list(self.shape)} overflows 64 bits")

    def _check_strides(self, strides: tuple[int, ...]) -> None:
        if len(strides) != len(self.shape):
            raise UsageError(f"shape {list(self.shape)} cannot have the strides {list(strides)}")
        usual = strides == row_major(self.shape) and self.stride_unit is None
        force_setattr(self, "strides", None if usual else strides)
        if max(map(abs, (*self.byte_strides, *self.extent))) >= 2**63:
            raise UsageError(f"strides {list(strides)} overflow 64 bits")

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Elements times their width, whatever the strides."""
        return math.prod(self.shape) * DTYPES[self.dtype].size

    @property
    def element_strides(self) -> tuple[int, ...]:
        return self.strides or row_major(self.shape)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        unit = (self.strides and self.stride_unit) or self.itemsize
        return tuple(stride * unit for stride in self.element_strides)

    @property
    def extent(self) -> tuple[int, int]:
        """The range of bytes that the elements lie in, counted from the first element."""
        if self.strides is None or 0 in self.shape:
            return 0, self.nbytes
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.byte_strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Row-major, but for the strides of size-1 axes, which do not matter."""
        axes = zip(self.shape, self.byte_strides, row_major(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or got == usual * self.itemsize for size, got, usual in axes)

    def dim(self, axis: str) -> int:
        """The size of the axis that the layout calls `"N"`, `"C"`, `"D"`, `"H"` or `"W"`."""
        return self.shape[axis_of(self.layout, axis.upper(), len(self.shape))]

    def __str__(self) -> str:
        return format_tensor(self.dtype, self.shape, self.strides, self.device)


def format_tensor(dtype: str, shape: Sequence[int], strides: Sequence[int] | None, device: str) -> str:
    """A tensor in a few words: `float32[8, 16] strides [1, 8] cuda:0`."""
    words = (f"{dtype}{list(shape)}", f"strides {list(strides)}" if strides else "", "" if device == "cpu" else device)
    return " ".join(filter(None, words))


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))
