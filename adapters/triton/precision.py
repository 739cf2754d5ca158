"""Finding out whether launches multiply float32 in TF32, as `tl.dot` does by default on CUDA.

The compiled code tells, so `input_precision`, `TRITON_F32_DEFAULT` and the kind of GPU all count. The interpreter
compiles nothing, and computes in float32. The GPU cuts the last bits off each factor, and Triton does not round first.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from triton.compiler import CompiledKernel

# This finds a product in Triton's intermediate code. It leaves out `tf32x3`, which is about as precise as float32.
_DOT_IN_TF32 = re.compile(r"tt\.dot .*inputPrecision = tf32\b.* : tensor<[\dx]+xf32>")

_launch_metadata = CompiledKernel.launch_metadata  # Triton calls this method for each launch.
# The set to fill for each `with` block that is open. All threads share this, since autograd launches from its own.
_dtypes_by_open_block: dict[object, set[str]] = {}
_uses_tf32_by_kernel: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


@contextmanager
def noting_compute_dtypes(dtypes: set[str]) -> Iterator[None]:
    """Add `truncated_tfloat32` to `dtypes` when a kernel that uses TF32 is launched within the `with` block."""
    block = object()
    _dtypes_by_open_block[block] = dtypes
    CompiledKernel.launch_metadata = _note_launch
    try:
        yield
    finally:
        del _dtypes_by_open_block[block]
        if not _dtypes_by_open_block:
            CompiledKernel.launch_metadata = _launch_metadata


def _note_launch(compiled: Any, *args: Any) -> Any:
    if _uses_tf32(compiled):
        for dtypes in list(_dtypes_by_open_block.values()):
            dtypes.add("truncated_tfloat32")
    return _launch_metadata(compiled, *args)


def _uses_tf32(compiled: Any) -> bool:
    if compiled not in _uses_tf32_by_kernel:
        is_asked_for = _DOT_IN_TF32.search(compiled.asm.get("ttir", "")) is not None
        # Only code for CUDA has PTX, and only a GPU that has TF32 gets its instructions.
        _uses_tf32_by_kernel[compiled] = is_asked_for and ".tf32" in compiled.asm.get("ptx", "")
    return _uses_tf32_by_kernel[compiled]
