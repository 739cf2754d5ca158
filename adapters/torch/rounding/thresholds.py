"""Finding out whether a function has a threshold: a step at which a small error can make its result jump.

A ReLU's gradient, a choice of experts and a rounding to int8 have one. A softmax has none, however steep it is.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from ..modes import UntracedMode
from .steps import float_tensors_in, formula_in_steps, generator_of_errors

_COMPARISONS = {"gt", "ge", "lt", "le", "sign", "sgn", "signbit", "copysign", "bucketize", "searchsorted"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc", "frac", "fmod", "remainder", "floor_divide"}
_CASTS = {"_to_copy", "convert_element_type"}
# This is a share of a tensor's mean absolute value. It is large, so that some value surely crosses its threshold.
_NOISE = 0.25


class NoisyThresholds(UntracedMode):
    """A context in which the values that go into a threshold get large random errors, and no other values get any.

    A function gives its usual result in this context only if that result depends on no threshold.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = generator_of_errors(seed)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.is_view or not float_tensors_in(args):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            if _may_jump_in_place(op, args):
                for tensor in float_tensors_in(args[:2]):
                    tensor.copy_(self._with_noise(tensor))
            return op(*args, **kwargs)
        if in_steps := formula_in_steps(op):
            with self:
                result = in_steps(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = op(*args, **kwargs)
        if _has_applied_threshold(op, args, kwargs, result):
            return op(*tree_map_only(Tensor, self._with_noise, args), **kwargs)
        return result

    def _with_noise(self, tensor: Tensor) -> Tensor:
        if not _is_float_of_16_bits_or_more(tensor):
            return tensor
        draws = torch.randn(tensor.shape, generator=self._generator, device="cpu").to(tensor)
        return tensor + _NOISE * draws * tensor.nan_to_num(0, 0, 0).abs().mean()


def _has_applied_threshold(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
    """Return whether a call has compared, rounded or chosen among its float arguments."""
    name = op.overloadpacket.__name__
    if name in _COMPARISONS or name in _ROUNDINGS or kwargs.get("rounding_mode"):
        return True
    results = result if isinstance(result, tuple | list) else [result]
    if name in _CASTS:
        return not _is_float_of_16_bits_or_more(result) and result.dtype != torch.bool
    # An op that returns indices has made a choice, as `topk` and `argmax` do.
    return any(isinstance(tensor, Tensor) and tensor.dtype == torch.int64 for tensor in results)


def _may_jump_in_place(op: OpOverload, args: Sequence[Any]) -> bool:
    """Return whether an op that writes its first argument compares or rounds."""
    name = op.overloadpacket.__name__.removesuffix("_")
    return name in _COMPARISONS or name in _ROUNDINGS or (name == "copy" and not _is_float_of_16_bits_or_more(args[0]))


def _is_float_of_16_bits_or_more(tensor: Tensor) -> bool:
    """Return whether the tensor has floats of 16 bits or more."""
    return tensor.is_floating_point() and tensor.itemsize >= 2
