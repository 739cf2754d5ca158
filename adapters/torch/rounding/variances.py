"""Simulating a faulty kernel that divides a sum of n squares by n - 1, where the function divides it by n."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from ..modes import UntracedMode
from .steps import float_tensors_in, formula_in_steps

# A rounded constant can be mistaken for the fault if their effects on a variance differ by less than this share.
_MIN_DIFFERENCE_FROM_ROUNDING = 0.2


class WrongVarianceDivisor(UntracedMode):
    """A context in which each variance, and each mean of squares, is divided by one fewer than its number of values.

    A correct kernel may round its constants to `dtype`, and that can have the same effect as the fault. So a variance
    is left alone if its rounded count has that effect. And `NotImplementedError` is raised if the function multiplies
    or divides by any other constant that would be rounded.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if name not in ("mean", "var") and float_tensors_in(args) and (in_steps := formula_in_steps(op)):
            with self:
                result = in_steps(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if name.removesuffix("_") in ("mul", "div") and any(map(self._is_inexact_constant, args)):
            raise NotImplementedError("a rounded constant could be mistaken for a wrong variance")
        result = op(*args, **kwargs)
        is_variance_over_n = name in ("var", "var_mean") and _divides_by_count(op, args, kwargs)
        could_be_mean_of_squares = name == "mean" and args[0].is_floating_point() and bool((args[0] >= 0).all())
        if is_variance_over_n or could_be_mean_of_squares:
            variance = float_tensors_in(result)[0]
            count = args[0].numel() // max(variance.numel(), 1)
            if count > 1 and not self._could_rounding_imitate_the_fault(count):
                variance.mul_(count / (count - 1))
        return result

    def _is_inexact_constant(self, argument: object) -> bool:
        """Return whether the argument is a Python float that the dtype cannot hold, or whose reciprocal it cannot."""
        if not isinstance(argument, float) or argument == 0:
            return False
        return any(torch.tensor(value).to(self._dtype).item() != value for value in (argument, 1 / argument))

    def _could_rounding_imitate_the_fault(self, count: int) -> bool:
        """Return whether rounding the count, its root or the reciprocal of either has about the fault's effect."""
        for exponent in (1, -1, 0.5, -0.5):
            rounded_count = torch.tensor(count**exponent).to(self._dtype).double() ** (1 / exponent)
            if abs(rounded_count - (count - 1)) < _MIN_DIFFERENCE_FROM_ROUNDING:
                return True
        return False


def _divides_by_count(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call of a variance op asks for the division by n. The overloads have two ways to say so."""
    names = [parameter.name for parameter in op._schema.arguments]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    return arguments.get("correction") == 0 or arguments.get("unbiased") is False
