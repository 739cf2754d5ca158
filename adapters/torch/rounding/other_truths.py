"""Running a function in float64 in two more ways, whose results are as right as that of its plain run in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..modes import UntracedMode

_WIDER_DTYPES = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_LARGEST_DIFFERENCE = 1 / 8
_SMALLEST_DIFFERENCE = 2**-18  # In float32, a smaller difference from 1 would be about 1% off, or more.


class EveryStepInFloat64(UntracedMode):
    """A context in which ops compute in float64, whatever floats they are given. A cast to 16 bits still rounds.

    Many references call `.float()`, make a table in float32, or have weights of their own. Their plain run on float64
    inputs then has the errors of float32, or raises because two dtypes differ.
    """

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.view.dtype or torch.Tag.nondeterministic_seeded in op.tags:
            raise NotImplementedError("the result of this op depends on the dtype, and not only by rounding")
        if op.is_view or op._schema.is_mutable:
            return op(*args, **kwargs)
        args, kwargs = tree_map(_widen, (args, kwargs))
        result = op(*args, **kwargs)
        if not any(isinstance(tensor, Tensor) and tensor.dtype in _WIDER_DTYPES for tensor in tree_leaves(result)):
            return result
        # The op has made float32 values from integers or from numbers, as `torch.arange(64) / 64` does.
        if any(argument.name == "dtype" and argument.kwarg_only for argument in op._schema.arguments):
            return op(*args, **kwargs | {"dtype": _WIDER_DTYPES[result.dtype]})
        return op(*tree_map_only(Tensor, Tensor.double, args), **kwargs)


def _widen(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.dtype in (torch.float16, torch.bfloat16):
        return argument.double()
    if isinstance(argument, Tensor) and argument.dtype in _WIDER_DTYPES:
        return argument.to(_WIDER_DTYPES[argument.dtype])
    return _WIDER_DTYPES.get(argument, argument) if isinstance(argument, torch.dtype) else argument


class Float32Constants(UntracedMode):
    """A context in which a constant such as `1 - beta` is computed from `beta` in float32, as a kernel computes it.

    Python computes it in float64. For `beta = 0.999` the two differ by over 100 times the eps of float32.
    """

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(float, _as_computed_in_float32, (args, kwargs or {}))
        return op(*args, **kwargs)


def _as_computed_in_float32(constant: float) -> float:
    # A number that was computed as `1 - beta` passes this test. A literal such as 0.001 usually does not.
    is_difference_from_one = _SMALLEST_DIFFERENCE < constant < _LARGEST_DIFFERENCE and 1 - (1 - constant) == constant
    return 1 - float(np.float32(1 - constant)) if is_difference_from_one else constant
