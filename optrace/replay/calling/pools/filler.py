"""The filler: the value that a pool has in its untouched rows, and the checks that it is still there after a call.

A *pool* is a tensor, such as a KV cache, of which a call should touch only the rows that `Arg(rows=...)` names. For a
kernel, the filler is *poison*: a NaN, or an unlikely integer. So a read of an untouched row shows in the result, and a
write to such a row changes the filler. For a reference, the filler is an ordinary number. So the reference may read all
rows and mask them, and it never agrees with a kernel only because both gave NaN.

A `HostBlock` is the host memory from which the tensors of one storage are built. A `Tensor` is a description, and a
*live* tensor is the framework's own object.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.record import Tensor
from optrace.replay.checking.poison import poison_element
from optrace.runtime.memory import HostBlock, tensors_with_touched_rows
from optrace.runtime.rows.live import read_rows

UNTOUCHED_ROW_CLAUSE = "which Arg(rows=...) does not name"

# This is exact in float16 and bfloat16. So in a pool that was converted from those to float64, all values still fit
# the original dtype.
_ORDINARY_FLOAT = 2.0**-14
_ORDINARY_BYTE = b"\x01"  # This fills all other dtypes. It is a valid boolean, and never makes a NaN.
# The poison's elements differ in their low bits. Their count is a prime, so that most rows differ from each other, and
# copying one row onto another is seen.
_POISON_LOW_BITS = range(0x26, 0x26 + 23)
_BYTES_READ_AT_ONCE = 8 << 20


def filler_for(pool: Tensor, is_poison: bool) -> bytes:
    """Return the bytes of the few elements that a pool's filler repeats."""
    if not is_poison:
        elements = [_ordinary_element(pool.dtype)]
    elif DTYPES[pool.dtype].is_float_or_complex and pool.itemsize == 1:  # An 8-bit float has only one or a few NaNs.
        elements = [poison_element(pool.dtype)]
    else:
        elements = [poison_element(pool.dtype, low_bits) for low_bits in _POISON_LOW_BITS]
    filler = np.frombuffer(b"".join(elements), numpy_dtype(pool.dtype))
    return filler.byteswap().tobytes() if "big_endian" in pool.traits else filler.tobytes()


def _ordinary_element(dtype_name: str) -> bytes:
    dtype = DTYPES[dtype_name]
    if dtype.kind == "float" and dtype.size > 1:
        return np.array(_ORDINARY_FLOAT, numpy_dtype(dtype_name)).tobytes()
    return _ORDINARY_BYTE * dtype.size


def find_stray_write(block: HostBlock, ranges: Iterable[slice], read: Callable[[slice], Array]) -> str | None:
    """Say where a call wrote to a block's filler, if it did.

    `ranges` cover all the bytes that may have been written, and `read` returns the bytes in a range after the call.
    """
    assert block.pattern is not None
    # In this second block, of zeros, `mark` sets the bytes that the call may write. Only those bytes take memory.
    writable_bytes = HostBlock(block.tensors)
    for name in block.tensors:
        writable_bytes.mark(name)
    # `used` is the slice of a block's bytes that its tensors lie in.
    margin = block.used.start - writable_bytes.used.start
    for piece in ranges:
        start, stop = max(piece.start, block.used.start), min(piece.stop, block.used.stop)
        if start >= stop:
            continue
        has_changed = read(slice(start, stop)) != _repeated(block.pattern, start, stop)
        if has_changed.any():
            has_changed &= writable_bytes.memory[start - margin : stop - margin] == 0
            if has_changed.any():
                return _describe_write(block, start + int(has_changed.argmax()))
    return None


def _repeated(pattern: bytes, start: int, stop: int) -> Array:
    """Return the bytes from `start` to `stop` of memory that repeats the pattern."""
    skipped = start % len(pattern)
    repeats = (stop - start) // len(pattern) + 2
    return np.frombuffer(pattern * repeats, np.uint8, stop - start, skipped)


def _describe_write(block: HostBlock, position: int) -> str:
    for name, pool in tensors_with_touched_rows(block.tensors).items():
        row = _row_at(pool, position - block.start(name))
        if row is not None:
            return f"wrote to row {row} of {name}, {UNTOUCHED_ROW_CLAUSE}"
    return f"wrote between the elements of {' and '.join(block.tensors)}"


def _row_at(pool: Tensor, distance: int) -> int | None:
    """Return the row of the element that lies this many bytes after the pool's first one, or None if none does."""
    lowest, _ = pool.relative_byte_range  # the offset of its lowest byte, which is below 0 if a stride is negative
    rest = distance - lowest
    steps = [0] * len(pool.shape)
    for axis in sorted(range(len(pool.shape)), key=lambda axis: -abs(pool.byte_strides[axis])):
        if pool.byte_strides[axis]:
            steps[axis] = min(rest // abs(pool.byte_strides[axis]), pool.shape[axis] - 1)
            rest -= steps[axis] * abs(pool.byte_strides[axis])
    if distance < lowest or rest >= pool.itemsize:
        return None
    return steps[0] if pool.byte_strides[0] >= 0 else pool.shape[0] - 1 - steps[0]


def lacks_filler(tensor: Tensor, is_poison: bool, rows: Array) -> Array:
    """Return, for each of these rows of a result, whether it has an element that is not the filler.

    A framework may copy a narrow float by way of float32, which changes the bits of a NaN. So in such a dtype, any NaN
    counts as poison.
    """
    elements = np.ascontiguousarray(rows).reshape(len(rows), -1)
    bits = np.dtype(f"u{min(tensor.itemsize, 8)}")
    filler = np.frombuffer(filler_for(tensor, is_poison), bits)
    common_bits = ~np.bitwise_or.reduce(filler ^ filler[0])  # those in which all the filler's elements agree
    differs = (elements.view(bits) & common_bits) != (filler[0] & common_bits)
    is_narrow_float = DTYPES[tensor.dtype].is_float_or_complex and tensor.itemsize <= 2 and not elements.dtype.names
    if is_poison and is_narrow_float and differs.any():
        with np.errstate(invalid="ignore"):
            differs &= ~np.isnan(elements)
    return np.asarray(differs.any(axis=1))


def first_wrong_untouched_row(live: Any, tensor: Tensor, is_wrong: Callable[[Array], Array]) -> int | None:
    """Return the first untouched row that `is_wrong` flags, or None. A few rows are read at a time."""
    for indices in _batches_of_untouched_rows(tensor):
        flags = is_wrong(read_rows(live, indices))
        if flags.any():
            return indices[int(flags.argmax())]
    return None


def _batches_of_untouched_rows(tensor: Tensor) -> Iterator[list[int]]:
    if not tensor.count:
        return
    untouched_rows = np.setdiff1d(np.arange(tensor.shape[0]), tensor.touched_rows or ())
    batch_size = max(1, _BYTES_READ_AT_ONCE * tensor.shape[0] // tensor.nbytes)
    for start in range(0, len(untouched_rows), batch_size):
        yield untouched_rows[start : start + batch_size].tolist()
