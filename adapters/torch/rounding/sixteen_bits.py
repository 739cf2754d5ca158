"""Simulating a correct kernel that stores every intermediate value in a *narrow* dtype, such as bfloat16.

The simulated function runs on float64 copies of its narrow inputs. Each fused op in it, such as attention, is split
into simple ops. The result of each simple op gets a random error as large as rounding to the narrow dtype would make.
How far several such runs are from the exact result shows how much error a correct kernel may have at each element.

Only values that are computed from the narrow inputs get an error. A table of angles that the function makes from
positions gets none. Nor does a sum that the function itself keeps in float32.
"""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .steps import float_tensors_in, formula_in_steps, generator_of_errors

_INTEGER_TYPES = {torch.float64: torch.int64, torch.float32: torch.int32}  # to read the bits of a float
_ARITHMETIC = {"add", "sub", "mul", "div"}
_MOST_ERROR_OF_MEAN = 1 / 32  # in standard deviations
_CORNER_LENGTH = 8  # how many elements along each axis show whether a tensor's values fit the narrow dtype

# A value that has been given its error is marked: its lowest bits are set to `_MARK`. So an op that only moves or
# selects it adds no second error.
_MARK = 0b10_1100_1101
_MARK_BITS = 0b11_1111_1111


class SimulatedRounding(TorchDispatchMode):
    """A context in which PyTorch's ops have the rounding errors of `dtype`, drawn from `seed`.

    Some kernels also round their constants to the dtype, and others do not. An odd seed simulates the first kind.
    """

    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype
        self._rounds_constants = seed % 2 == 1
        self._generator = generator_of_errors(seed)
        self._is_narrow_by_storage: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        is_from_narrow = any(map(self._is_narrow, float_tensors_in((args, kwargs))))
        if is_from_narrow and (in_steps := formula_in_steps(op)):
            with self:
                result = in_steps(*args, **kwargs)
            if result is not NotImplemented:
                return result
        name = op.overloadpacket.__name__.removesuffix("_")
        if is_from_narrow and self._rounds_constants and name in _ARITHMETIC:
            args = [self._round_constant(argument) if isinstance(argument, float) else argument for argument in args]
        result = op(*args, **kwargs)
        exact_mean = result[1].clone() if name == "var_mean" else None
        for output in float_tensors_in(result):
            self._is_narrow_by_storage[output.untyped_storage()] = is_from_narrow
            is_running_sum = name == "add" and output.dtype == torch.float32
            if is_from_narrow and output.dtype in _INTEGER_TYPES and not is_running_sum and not _writes_into_part(op):
                self._add_error(output)
        if exact_mean is not None:
            variance, mean = result
            _limit_error_of_mean(variance, mean, exact_mean)
        return result

    def _is_narrow(self, tensor: Tensor) -> bool:
        """Return whether the tensor is a narrow input of the function, or was computed from one."""
        storage = tensor.untyped_storage()
        if storage not in self._is_narrow_by_storage:
            corner = tensor[(slice(_CORNER_LENGTH),) * tensor.ndim]  # The whole tensor may be a huge KV cache.
            is_exact = (corner.to(self._dtype) == corner) | corner.isnan()
            self._is_narrow_by_storage[storage] = bool(is_exact.all())
        return self._is_narrow_by_storage[storage]

    def _round_constant(self, constant: float) -> float:
        mantissa, exponent = math.frexp(constant)
        return math.ldexp(torch.tensor(mantissa).to(self._dtype).item(), exponent)

    def _add_error(self, values: Tensor) -> None:
        """Move each value by up to half the gap between its narrow neighbours, unless it needs no rounding."""
        limits = torch.finfo(self._dtype)
        integer_type = _INTEGER_TYPES[values.dtype]
        gaps = limits.eps * values.abs().log2().floor().exp2()
        draws = torch.rand(values.shape, generator=self._generator, device="cpu").to(values.device) - 0.5
        moved = values + draws * gaps
        marked = (moved.view(integer_type) & ~_MARK_BITS | _MARK).view(values.dtype)
        rounded = values.to(self._dtype).to(values.dtype)
        if values.dtype == torch.float64:  # A function that goes to float32 itself may do so to avoid underflow.
            marked = torch.where(values.abs() < limits.smallest_normal, rounded, marked)
        has_mark = (values.view(integer_type) & _MARK_BITS) == _MARK
        stays = has_mark | (rounded == values) | ~values.isfinite()
        values.copy_(torch.where(stays, values, marked))


def _limit_error_of_mean(variance: Tensor, mean: Tensor, exact_mean: Tensor) -> None:
    """Keep the error of a norm's mean to a small share of the standard deviation.

    A kernel that rounds a mean far larger than that has lost the values, and its error would hide real faults.
    """
    largest_error = _MOST_ERROR_OF_MEAN * variance.sqrt()
    mean.copy_(mean.clamp(exact_mean - largest_error, exact_mean + largest_error))


def _writes_into_part(op: OpOverload) -> bool:
    """Return whether the op may change only some elements of an argument, as `index_put_` does in a cache."""
    return op._schema.is_mutable and torch.Tag.pointwise not in op.tags
