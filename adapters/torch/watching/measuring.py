"""Summarising tensors, on their own device, in the few numbers by which `optrace watch` judges a kernel's results.

The *magnitude* of a value is its absolute value. A *line* is the elements along one axis, such as a row or a column.
`as_real` returns a tensor's values detached from autograd, with each complex value as two real ones.
"""

import ctypes
import math
import sys

import torch

from optrace.model.protocols import NonFiniteFigures, RelativeErrors

from .copying import as_real

_MASK_MAGNITUDE = 2.0**13  # Larger values may be an attention mask, which says nothing about the other values.
# A line's mean magnitude counts as typical only if at least this fraction of the line's values reaches it.
_MIN_FRACTION_OF_LINE = 0.25
_WIDE_FLOATS = (torch.float32, torch.float64)
# In these dtypes, a value's last byte is its sign and the start of its exponent, which is all ones in a NaN or an Inf.
_DTYPES_WITH_LONG_EXPONENTS = frozenset([torch.bfloat16, *_WIDE_FLOATS] if sys.byteorder == "little" else [])
_MAX_SCANNED_BYTES = 16 << 10

_bytes_at = ctypes.string_at
_is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor  # true of a tensor under `vmap`


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether a tensor of any dtype has no NaN and no Inf. A sum is finite only if all its terms are."""
    dtype = tensor.dtype
    if dtype in _DTYPES_WITH_LONG_EXPONENTS and _last_bytes_look_finite(tensor, dtype.itemsize):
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
    """Return the tensor's values as real floats that PyTorch can sum, detached from autograd."""
    if (
        tensor.dtype in _WIDE_FLOATS
        and tensor.is_cpu
        and not tensor.requires_grad
        and not _is_functorch_wrapper(tensor)
    ):
        return tensor  # This is the usual case. Each step below takes longer than the sum of a small tensor.
    values = as_real(tensor)
    return values.float() if values.itemsize == 1 else values  # PyTorch cannot add floats of 8 bits.


def _last_bytes_look_finite(tensor: torch.Tensor, itemsize: int) -> bool:
    """Return whether no value has the last byte of a NaN or an Inf. Only small, contiguous CPU tensors can pass.

    False means only that this test cannot tell. Most results of a model that generates text are small, and for those
    this takes a third of the time of a sum.
    """
    try:
        size, address = tensor.nbytes, tensor.data_ptr()
    except RuntimeError:  # The tensor has no storage.
        return False
    if size > _MAX_SCANNED_BYTES or not (address and tensor.is_cpu and tensor.is_contiguous()):
        return False
    last_bytes = _bytes_at(address, size)[itemsize - 1 :: itemsize]
    return 0x7F not in last_bytes and 0xFF not in last_bytes


def non_finite_figures(tensor: torch.Tensor) -> NonFiniteFigures:
    """Count the NaNs, infinities and zeros of a float or complex tensor, which must have elements.

    Three more figures help to recognise an attention mask: the number of rows that are all -Inf, the most negative
    finite value (0 if no value is negative), and how often that value occurs.
    """
    values = torch.atleast_1d(_as_wide_floats(tensor))
    is_minus_inf = values == -math.inf
    lowest = values.nan_to_num(0, 0, 0).min().clamp(max=0)
    flags = (values.isnan(), values == math.inf, is_minus_inf, values == 0, is_minus_inf.all(-1), values == lowest)
    nan, plus_inf, minus_inf, zeros, rows, lowest_count = torch.stack([flag.sum() for flag in flags]).tolist()
    return NonFiniteFigures(nan, plus_inf, minus_inf, zeros, rows, lowest.item(), lowest_count)


def relative_errors(actual: torch.Tensor, expected: torch.Tensor) -> RelativeErrors:
    """Return the largest and the mean relative error, and the largest absolute error.

    An element's *relative error* is its error divided by its expected magnitude, or by the typical magnitude around it
    if that is larger. The tensors must have elements, and the same real float dtype, shape and device.
    """
    actual, expected = _as_wide_floats(actual), _as_wide_floats(expected)
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    errors = (actual - expected).abs_().masked_fill_(is_equal, 0)
    magnitudes = expected.abs()
    relative = (errors / torch.maximum(magnitudes, _typical_magnitudes(magnitudes))).masked_fill_(is_equal, 0)
    return RelativeErrors(*torch.stack([relative.max(), relative.mean(), errors.max()]).tolist())


def _as_wide_floats(tensor: torch.Tensor) -> torch.Tensor:
    values = as_real(tensor)
    return values if values.dtype in _WIDE_FLOATS else values.float()


def _typical_magnitudes(magnitudes: torch.Tensor) -> torch.Tensor:
    """Return a cautious estimate of how large the values around each element are. Zeros and masks do not count.

    It starts as the geometric mean of all magnitudes. If the element's row has a mean that is 10 times smaller, the
    estimate becomes 10 times smaller, and so on for its line along each other axis. It is 0 if a line's mean is not
    typical of that line.
    """
    is_counted = (magnitudes > 0) & (magnitudes < _MASK_MAGNITUDE)
    logs = magnitudes.log().masked_fill_(~is_counted, 0)
    overall_mean_log = logs.sum() / is_counted.sum()
    typical_log = overall_mean_log
    for axis in range(magnitudes.ndim):
        if magnitudes.shape[axis] > 1:
            counts = is_counted.sum(axis, keepdim=True)
            line_mean_log = logs.sum(axis, keepdim=True) / counts
            counts_reaching_mean = ((logs >= line_mean_log) & is_counted).sum(axis, keepdim=True)
            is_typical = counts_reaching_mean >= _MIN_FRACTION_OF_LINE * counts
            lowering = (line_mean_log - overall_mean_log).clamp(max=0).masked_fill_(~is_typical, -math.inf)
            typical_log = typical_log + lowering
    return typical_log.exp().nan_to_num(0)
