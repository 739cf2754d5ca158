"""Reducing tensors, on their own device, to the few numbers by which `optrace watch` judges them.

The *size* of a value is its absolute value. A *line* is the elements along one axis, such as a row or a column. An
*error share* is an element's error, divided by its own size or by the size of the small values in its lines.

`ErrorShares` has the largest share, the mean share and the largest error. `NonFiniteFigures` has the counts of NaN,
+Inf, -Inf, zeros and rows that are all -Inf, and then the lowest value and how often it occurs. `as_real` gives a
tensor's values outside autograd, with each complex value as two real ones.
"""

import ctypes
import math
import sys

import torch

from optrace.model.protocols import ErrorShares, NonFiniteFigures

from .copying import as_real

_MASK_SIZE = 2.0**13  # Larger values may be an attention mask, which says nothing about the size of the others.
_LEAST_PART_OF_LINE = 0.25  # A size counts as usual in a line only if this part of the line's values reaches it.
_WIDE_FLOATS = (torch.float32, torch.float64)
# In these dtypes, a value's last byte is its sign and the start of its exponent, which is all ones in a NaN or an Inf.
_DTYPES_WITH_LONG_EXPONENTS = frozenset([torch.bfloat16, *_WIDE_FLOATS] if sys.byteorder == "little" else [])
_MOST_SCANNED_BYTES = 16 << 10

_bytes_at = ctypes.string_at
_is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor  # as a tensor under `vmap` is


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether a tensor of any dtype has no NaN and no Inf. A sum is finite only if all its terms are."""
    dtype = tensor.dtype
    if dtype in _DTYPES_WITH_LONG_EXPONENTS and _is_plainly_finite(tensor, dtype.itemsize):
        return True
    if not (dtype.is_floating_point or dtype.is_complex):
        return True
    values = _as_reducible(tensor)
    total = values.sum() if values.dtype in _WIDE_FLOATS else values.sum(dtype=torch.float32)
    # The sum of finite values may overflow, as that of an attention mask does.
    return math.isfinite(total.item()) or (math.isfinite(values.amin().item()) and math.isfinite(values.amax().item()))


def largest_value(tensor: torch.Tensor) -> float:
    """Return the largest value of a float or complex tensor that has elements, or NaN if it has a NaN."""
    return _as_reducible(tensor).amax().item()


def _as_reducible(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in _WIDE_FLOATS and tensor.is_cpu and not tensor.requires_grad and not _is_wrapper(tensor):
        return tensor  # This is the usual case, and each step of the general one takes longer than a small sum.
    values = as_real(tensor)
    return values.float() if values.itemsize == 1 else values  # PyTorch cannot add floats of 8 bits.


def _is_plainly_finite(tensor: torch.Tensor, itemsize: int) -> bool:
    """Return whether a small tensor on the host has no value whose last byte is that of a NaN or an Inf.

    Most results of a model that generates text are small, and this takes a third of the time of their sum.
    """
    try:
        size, address = tensor.nbytes, tensor.data_ptr()
    except RuntimeError:  # The tensor has no storage.
        return False
    if size > _MOST_SCANNED_BYTES or not (address and tensor.is_cpu and tensor.is_contiguous()):
        return False
    last_bytes = _bytes_at(address, size)[itemsize - 1 :: itemsize]
    return 0x7F not in last_bytes and 0xFF not in last_bytes


def non_finite_figures(tensor: torch.Tensor) -> NonFiniteFigures:
    """Count the values of a float or complex tensor that are not finite. The tensor must have elements."""
    values = torch.atleast_1d(_as_wide_floats(tensor))
    is_minus_inf = values == -math.inf
    lowest = values.nan_to_num(0, 0, 0).min().clamp(max=0)
    flags = (values.isnan(), values == math.inf, is_minus_inf, values == 0, is_minus_inf.all(-1), values == lowest)
    nan, plus_inf, minus_inf, zeros, rows, lowest_count = torch.stack([flag.sum() for flag in flags]).tolist()
    return NonFiniteFigures(nan, plus_inf, minus_inf, zeros, rows, lowest.item(), lowest_count)


def error_shares(actual: torch.Tensor, expected: torch.Tensor) -> ErrorShares:
    """Compare two tensors of one real float dtype, shape and device. They must have elements."""
    actual, expected = _as_wide_floats(actual), _as_wide_floats(expected)
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    errors = (actual - expected).abs_().masked_fill_(is_equal, 0)
    sizes = expected.abs()
    shares = (errors / torch.maximum(sizes, _usual_sizes(sizes))).masked_fill_(is_equal, 0)
    return ErrorShares(*torch.stack([shares.max(), shares.mean(), errors.max()]).tolist())


def _as_wide_floats(tensor: torch.Tensor) -> torch.Tensor:
    values = as_real(tensor)
    return values if values.dtype in _WIDE_FLOATS else values.float()


def _usual_sizes(sizes: torch.Tensor) -> torch.Tensor:
    """Return a cautious estimate of how large the values around each element are. Zeros and masks do not count.

    It is the geometric mean of all sizes, lowered for each line through the element whose own such mean is lower.
    """
    is_counted = (sizes > 0) & (sizes < _MASK_SIZE)
    logs = sizes.log().masked_fill_(~is_counted, 0)
    overall = logs.sum() / is_counted.sum()
    usual = overall
    for axis in range(sizes.ndim):
        if sizes.shape[axis] > 1:
            counts = is_counted.sum(axis, keepdim=True)
            line = logs.sum(axis, keepdim=True) / counts
            is_usual = ((logs >= line) & is_counted).sum(axis, keepdim=True) >= _LEAST_PART_OF_LINE * counts
            usual = usual + (line - overall).clamp(max=0).masked_fill_(~is_usual, -math.inf)
    return usual.exp().nan_to_num(0)
