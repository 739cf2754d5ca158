"""Finding out whether launches multiply float32 values in TF32, as `tl.dot` does by default on CUDA.

This is read from the compiled code, so it reflects `input_precision`, `TRITON_F32_DEFAULT` and the kind of GPU.
Triton's interpreter compiles nothing, and computes in float32.

optrace calls this precision "truncated_tfloat32", because the GPU cuts the last bits off each factor, and Triton does
not round the factors first.
"""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from triton.compiler import CompiledKernel

_TF32 = "truncated_tfloat32"
# This finds a product in Triton's intermediate code. It leaves out `tf32x3`, which is about as precise as float32.
_DOT_IN_TF32 = re.compile(r"tt\.dot .*inputPrecision = tf32\b.* : tensor<[\dx]+xf32>")

_original_launch_metadata = CompiledKernel.launch_metadata  # Triton calls this method for each launch.
# the set to fill for each `with` block of `noting_compute_dtypes` that is running. All threads share this, since
# autograd launches kernels from threads of its own.
_dtypes_by_open_block: dict[object, set[str]] = {}
_uses_tf32_by_kernel: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


@contextmanager
def noting_compute_dtypes(dtypes: set[str]) -> Iterator[None]:
    """Add `truncated_tfloat32` to `dtypes` when a kernel that uses TF32 is launched within the `with` block."""
    block = object()
    _dtypes_by_open_block[block] = dtypes
    CompiledKernel.launch_metadata = _noting_launch_metadata
    try:
        yield
    finally:
        del _dtypes_by_open_block[block]
        if not _dtypes_by_open_block:
            CompiledKernel.launch_metadata = _original_launch_metadata
        if _dtypes_by_open_block:  # Another thread may have entered a block just before the method was restored.
            CompiledKernel.launch_metadata = _noting_launch_metadata


def compute_dtypes_so_far() -> set[str]:
    """Return `{"truncated_tfloat32"}` if this process has compiled a kernel that uses TF32, or else an empty set."""
    # Each instance refers to its class, so this finds all compiled kernels.
    kernels = [referrer for referrer in gc.get_referrers(CompiledKernel) if type(referrer) is CompiledKernel]
    return {_TF32} if any(map(_uses_tf32, kernels)) else set()


def note_precision_of_launch(compiled: Any) -> None:
    """Add "truncated_tfloat32" to the set of each running `noting_compute_dtypes` block, if this kernel uses TF32."""
    if _dtypes_by_open_block and _uses_tf32(compiled):
        for dtypes in list(_dtypes_by_open_block.values()):
            dtypes.add(_TF32)


def _noting_launch_metadata(compiled: Any, *args: Any) -> Any:
    note_precision_of_launch(compiled)
    return _original_launch_metadata(compiled, *args)


def _uses_tf32(compiled: Any) -> bool:
    if compiled not in _uses_tf32_by_kernel:
        code_by_stage = getattr(compiled, "asm", {})  # A kernel that failed to load may have none.
        asks_for_tf32 = _DOT_IN_TF32.search(code_by_stage.get("ttir", "")) is not None
        # Only code for CUDA has PTX, and the PTX has TF32 instructions only if the GPU supports them.
        _uses_tf32_by_kernel[compiled] = asks_for_tf32 and ".tf32" in code_by_stage.get("ptx", "")
    return _uses_tf32_by_kernel[compiled]
