"""Simulating a correct kernel that stores every intermediate value in 16 bits, as bfloat16 or float16.

The simulated function runs on float64 copies of its 16-bit inputs. Each fused op in it, such as attention, is split
into simple ops. The result of each simple op gets a random error as large as rounding to 16 bits would make. The
distance of several such runs from the exact result shows how much error a correct kernel may have at each element.

Only values that are computed from the 16-bit inputs get an error. A table of angles that the function makes from
integer positions gets none. Nor does a sum that the function itself keeps in float32.
"""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..modes import UntracedMode
from .steps import fits_in, float_tensors_in, formula_in_steps, generator_of_errors

_INTEGER_TYPES = {torch.float64: torch.int64, torch.float32: torch.int32}  # to read the bits of a float
_ARITHMETIC = {"add", "sub", "mul", "div"}
_MAX_ERROR_OF_MEAN = 1 / 32  # in standard deviations

# A value that has been given its error is marked: its lowest bits are set to `_MARK`. Marked values get no second error
# from an op that only moves or selects them.
_MARK = 0b10_1100_1101
_MARK_MASK = 0b11_1111_1111


class SimulatedRounding(UntracedMode):
    """A context in which PyTorch's ops have `error_factor` times the rounding errors of `dtype`, drawn from `seed`.

    Some kernels also round their constants to the dtype, and others do not. An odd seed simulates the first kind.
    """

    def __init__(self, dtype: torch.dtype, seed: int, error_factor: float = 1) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype
        self._error_factor = error_factor
        self._rounds_constants = seed % 2 == 1
        self._generator = generator_of_errors(seed)
        self._stands_for_16_bits_by_storage: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        is_from_16_bits = self._is_step_in_16_bits(float_tensors_in((args, kwargs)))
        if is_from_16_bits and (in_steps := formula_in_steps(op)):
            with self:
                result = in_steps(*args, **kwargs)
            if result is not NotImplemented:
                return result
        name = op.overloadpacket.__name__.removesuffix("_")
        if is_from_16_bits and self._rounds_constants and name in _ARITHMETIC:
            args = [self._round_constant(argument) if isinstance(argument, float) else argument for argument in args]
        result = op(*args, **kwargs)
        exact_mean = result[1].clone() if name == "var_mean" else None
        for output in float_tensors_in(result):
            self._stands_for_16_bits_by_storage[output.untyped_storage()] = is_from_16_bits
            is_running_sum = name == "add" and output.dtype == torch.float32
            if is_from_16_bits and not is_running_sum and not _writes_into_part(op):
                self._add_error(output)
        if exact_mean is not None:
            variance, mean = result
            _limit_error_of_mean(variance, mean, exact_mean)
        return result

    def _is_step_in_16_bits(self, inputs: list[Tensor]) -> bool:
        """Return whether a kernel may round the result of a step that has these float inputs."""
        return any(map(self._stands_for_16_bits, inputs))

    def _stands_for_16_bits(self, tensor: Tensor) -> bool:
        """Return whether the tensor is a copy of a 16-bit input of the function, or was computed from one."""
        storage = tensor.untyped_storage()
        if storage not in self._stands_for_16_bits_by_storage:
            self._stands_for_16_bits_by_storage[storage] = fits_in(self._dtype, tensor)
        return self._stands_for_16_bits_by_storage[storage]

    def _round_constant(self, constant: float) -> float:
        """Return the constant rounded to the dtype's precision, without overflow or underflow."""
        mantissa, exponent = math.frexp(constant)
        return math.ldexp(torch.tensor(mantissa).to(self._dtype).item(), exponent)

    def _add_error(self, values: Tensor) -> None:
        """Move each value by up to half the gap between neighbouring 16-bit values, unless it needs no rounding."""
        if values.dtype not in _INTEGER_TYPES:  # The function itself has rounded these values.
            return
        limits = torch.finfo(self._dtype)
        integer_type = _INTEGER_TYPES[values.dtype]
        gaps = limits.eps * values.abs().log2().floor().exp2()
        draws = torch.rand(values.shape, generator=self._generator, device="cpu").to(values.device) - 0.5
        moved = values + self._error_factor * draws * gaps
        marked = (moved.view(integer_type) & ~_MARK_MASK | _MARK).view(values.dtype)
        rounded = values.to(self._dtype).to(values.dtype)
        # Tiny values underflow as they would in 16 bits. Float32 values are spared, since the function may have chosen
        # float32 to avoid underflow.
        if values.dtype == torch.float64:
            marked = torch.where(values.abs() < limits.smallest_normal, rounded, marked)
        has_mark = (values.view(integer_type) & _MARK_MASK) == _MARK
        stays = has_mark | (rounded == values) | ~values.isfinite()
        values.copy_(torch.where(stays, values, marked))


def _limit_error_of_mean(variance: Tensor, mean: Tensor, exact_mean: Tensor) -> None:
    """Keep the error of a norm's mean to a small share of the standard deviation.

    If the mean is far larger than the standard deviation, rounding it destroys the normalised values. Allowing that
    much error would hide real faults.
    """
    largest_error = _MAX_ERROR_OF_MEAN * variance.sqrt()
    mean.copy_(mean.clamp(exact_mean - largest_error, exact_mean + largest_error))


def _writes_into_part(op: OpOverload) -> bool:
    """Return whether the op may change only some elements of an argument, as `index_put_` does in a cache."""
    return op._schema.is_mutable and torch.Tag.pointwise not in op.tags
