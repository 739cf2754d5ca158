"""Element types, by the names that NumPy, ml_dtypes and PyTorch share."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from optrace.model.errors import Unsupported, UsageError, did_you_mean

if TYPE_CHECKING:
    import numpy as np


class DType(NamedTuple):
    """An element type, with its size in bytes.

    `eps`, `smallest_normal` and `max` are as in `numpy.finfo`. For a complex type they describe the real and the
    imaginary part, and for integers and booleans they are 0.
    """

    name: str
    kind: Literal["bool", "int", "uint", "float", "complex"]
    size: int
    eps: float = 0.0
    smallest_normal: float = 0.0
    max: float = 0.0

    @property
    def is_float_or_complex(self) -> bool:
        """Whether this is a float or a complex type."""
        return self.kind in ("float", "complex")

    @property
    def bits(self) -> int:
        """How many of an element's bits are used. A type with fewer than 8 has no NaN and no Inf."""
        return _BITS_OF_NARROW_TYPES.get(self.name, 8 * self.size)


_BITS_OF_NARROW_TYPES = {
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (1, 2, 4)},
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


# `eps`, `smallest_normal` and `max` of the float types that complex types are made of.
_BFLOAT = (2.0**-7, 2.0**-126, (2 - 2.0**-7) * 2.0**127)
_HALF = (2.0**-10, 2.0**-14, 65504.0)
_SINGLE = (2.0**-23, 2.0**-126, (2 - 2.0**-23) * 2.0**127)
_DOUBLE = (2.0**-52, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023)

DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "bool", 1),
        *(DType(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8)),
        *(DType(f"int{bits}", "int", 1) for bits in (1, 2, 4)),
        *(DType(f"uint{bits}", "uint", 1) for bits in (1, 2, 4)),
        DType("int31", "int", 4),  # a type of Cambricon's devices, stored as an int32
        DType("float4_e2m1fn", "float", 1, 2.0**-1, 1.0, 6.0),
        DType("float4_e2m1fn_x2", "uint", 1),  # PyTorch's pair of floats in one byte, stored and compared as a uint8
        DType("float6_e2m3fn", "float", 1, 2.0**-3, 1.0, 7.5),
        DType("float6_e3m2fn", "float", 1, 2.0**-2, 2.0**-2, 28.0),
        DType("float8_e3m4", "float", 1, 2.0**-4, 2.0**-2, 15.5),
        DType("float8_e4m3", "float", 1, 2.0**-3, 2.0**-6, 240.0),
        DType("float8_e4m3b11fnuz", "float", 1, 2.0**-3, 2.0**-10, 30.0),
        DType("float8_e4m3fn", "float", 1, 2.0**-3, 2.0**-6, 448.0),
        DType("float8_e4m3fnuz", "float", 1, 2.0**-3, 2.0**-7, 240.0),
        DType("float8_e5m2", "float", 1, 2.0**-2, 2.0**-14, 57344.0),
        DType("float8_e5m2fnuz", "float", 1, 2.0**-2, 2.0**-15, 57344.0),
        DType("float8_e5m3fnu", "float", 1, 2.0**-3, 2.0**-14, 114688.0),
        DType("float8_e8m0fnu", "float", 1, 1.0, 2.0**-127, 2.0**127),
        DType("bfloat16", "float", 2, *_BFLOAT),
        DType("float16", "float", 2, *_HALF),
        DType("float32", "float", 4, *_SINGLE),
        DType("float64", "float", 8, *_DOUBLE),
        DType("bcomplex32", "complex", 4, *_BFLOAT),
        DType("complex32", "complex", 4, *_HALF),
        DType("complex64", "complex", 8, *_SINGLE),
        DType("complex128", "complex", 16, *_DOUBLE),
    )
}

# For each dtype that neither NumPy nor ml_dtypes has: the NumPy dtype that stores its elements.
_STORED_AS = {"int31": "int32", "float4_e2m1fn_x2": "uint8"}

_NAMES_BY_ALIAS = {
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    **dict.fromkeys(("float", "fp32", "f32"), "float32"),
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    "bf16": "bfloat16",
    "complex_half": "complex32",
    "complex_float": "complex64",
    "complex_double": "complex128",
}


def dtype_named(spelling: str) -> DType:
    """Return the dtype for any usual spelling, such as `float32`, `FP32`, `torch.float32` or `DTYPE_FLOAT`."""
    if spelling in DTYPES:
        return DTYPES[spelling]
    name = spelling.strip().lower().rpartition(".")[2].removeprefix("dtype_")
    name = _NAMES_BY_ALIAS.get(name, name)
    if name not in DTYPES:
        raise UsageError(f"unknown dtype {spelling!r}{did_you_mean(name, DTYPES)}")
    return DTYPES[name]


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype that stores this dtype's elements on the host."""
    import numpy as np  # not at the top, so that a program which records nothing need not load NumPy

    name = _STORED_AS.get(name, name)
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    if not hasattr(ml_dtypes, name):
        raise Unsupported(f"{name} needs a newer ml_dtypes than the one installed")
    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)
