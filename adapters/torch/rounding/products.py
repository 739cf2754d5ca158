"""Simulating a correct kernel that works in float32, but multiplies matrices in 16 bits, as tensor cores do.

The simulated function runs on float64 copies of its inputs. The factors and the result of each matrix product or
convolution get a random error as large as rounding to 16 bits would make.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from .attention import ATTENTION_IN_STEPS
from .sixteen_bits import SimulatedRounding
from .steps import float_tensors_in

# `matmul` is usually split into other ops before a dispatch mode sees it, but not when the mode itself calls it.
_PRODUCTS = {
    "matmul", "mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution", "convolution_backward",
}  # fmt: skip


class RoundedProducts(SimulatedRounding):
    """A context in which a product of matrices is rounded to `dtype` if one of its factors comes from 16-bit inputs.

    All other steps stay exact. An outer product counts too, since a kernel may add up many of those in one matmul.
    """

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if str(op) in ATTENTION_IN_STEPS:
            with self:
                return ATTENTION_IN_STEPS[str(op)](*args, **kwargs)
        if (_is_product(op) or _is_outer_product(op, args)) and self._is_step_in_16_bits(_factors_in(op, args)):
            return self._run_product(op, args, kwargs)
        is_from_16_bits = self._is_step_in_16_bits(float_tensors_in((args, kwargs)))
        result = op(*args, **kwargs)
        for output in float_tensors_in(result):
            self._stands_for_16_bits_by_storage[output.untyped_storage()] = is_from_16_bits
        return result

    def _run_product(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*tree_map_only(Tensor, self._copy_with_error, args), **kwargs)
        for output in float_tensors_in(result):
            self._stands_for_16_bits_by_storage[output.untyped_storage()] = True
            self._add_error(output)
        return result

    def _copy_with_error(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        copy = tensor.clone()
        self._add_error(copy)
        return copy


class SimulatedAutocast(RoundedProducts):
    """A context in which ops are rounded as under `torch.autocast`.

    Every product of matrices is rounded. So is each later step whose inputs are all in 16 bits. A step that also has a
    float32 input, such as the addition of a residual, stays exact.
    """

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_product(op):
            return self._run_product(op, args, kwargs)
        if str(op) in ATTENTION_IN_STEPS:
            with self:
                return ATTENTION_IN_STEPS[str(op)](*args, **kwargs)
        return SimulatedRounding.__torch_dispatch__(self, op, types, args, kwargs)

    def _is_step_in_16_bits(self, inputs: list[Tensor]) -> bool:
        arrays = [tensor for tensor in inputs if tensor.ndim]  # As in PyTorch, a scalar does not widen a result.
        return bool(arrays) and all(map(self._stands_for_16_bits, arrays))


def _is_product(op: OpOverload) -> bool:
    return op.overloadpacket.__name__ in _PRODUCTS


def _factors_in(op: OpOverload, args: Sequence[Any]) -> list[Tensor]:
    """Return the two tensors that a product multiplies, without any bias that it adds."""
    adds_first_argument = "add" in op.overloadpacket.__name__
    return float_tensors_in(args[1:3] if adds_first_argument else args[:2])


def _is_outer_product(op: OpOverload, args: Sequence[Any]) -> bool:
    """Return whether the call multiplies two tensors, each of which is repeated along some axis of the other."""
    if op is not torch.ops.aten.mul.Tensor or len(float_tensors_in(args)) != 2:
        return False
    left, right = args
    result_shape: torch.Size = torch.broadcast_shapes(left.shape, right.shape)
    return result_shape.numel() > max(int(left.numel()), int(right.numel()))
