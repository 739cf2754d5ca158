"""Simulating the least accurate kernel in float32 that is still correct.

The simulated function runs on float64 copies of its inputs, and its fused ops are split into simple ones. Each result
is rounded to float32. Each sum gets the error of a plain loop, and each matrix product gets the error of a GPU's tensor
cores. An op whose usual errors are not known, such as a convolution or an FFT, gets a large error.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from ..modes import UntracedMode
from .steps import fits_in, float_tensors_in, formula_in_steps, generator_of_errors

_EPS = torch.finfo(torch.float32).eps
_LOSS_PER_PRODUCT = _EPS / 48  # Tensor cores cut the last bits off their running sum after every 16 products or so.
_ERROR_OF_UNKNOWN_OP = 256 * _EPS
_EXPONENTIALS = {"exp", "exp2"}
# Kernels compute these as a difference of numbers near 1, as in `tanh(x) = 2 * sigmoid(2 * x) - 1`.
_FUNCTIONS_THAT_CANCEL = {
    "tanh", "sinh", "atanh", "asinh", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "sin", "cos", "tan",
}  # fmt: skip


class PlainFloat32Kernel(UntracedMode):
    """A context in which PyTorch's ops have the errors of a plain float32 kernel. An odd seed reverses its sums."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._loops_backwards = seed % 2 == 1
        self._generator = generator_of_errors(seed)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        inputs = float_tensors_in(args)
        # The function's inputs and each simulated result fit in float32. A constant such as 0.1 need not.
        if not all(fits_in(torch.float32, tensor) for tensor in inputs if tensor.ndim):
            raise NotImplementedError("a value was computed outside PyTorch's ops, so its error is not known")
        if inputs and op.overloadpacket.__name__ != "mean" and (in_steps := formula_in_steps(op)):
            with self:
                result = in_steps(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = self._run_step(op, args, kwargs) if inputs else op(*args, **kwargs)
        for output in float_tensors_in(result):
            if output.dtype == torch.float64:
                output.copy_(output.float())
        return result

    def _run_step(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of a simple op with all its simulated errors, except for the last rounding to float32."""
        name = op.overloadpacket.__name__.removesuffix("_")
        if torch.Tag.pointwise in op.tags:
            return self._run_pointwise_op(op, args, kwargs)
        if name not in ("sum", "mean", "var_mean", "mm", "bmm"):
            return self._run_other_op(op, args, kwargs)
        result = op(*args, **kwargs)
        if name in ("mm", "bmm"):
            return result + self._error_of_product(args[0], args[1], result)
        values, axes = args[0], args[1] if len(args) > 1 else None
        if name == "var_mean":
            return self._variance_in_one_pass(values, axes, *result)
        count = values.numel() / max(result.numel(), 1) if name == "mean" else 1
        return result + (self._error_of_sum(values, axes) / count).reshape(result.shape).to(result)

    def _run_pointwise_op(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an elementwise op. If kernels only approximate its function, add the errors of doing so."""
        name = op.overloadpacket.__name__.removesuffix("_")
        if name not in _EXPONENTIALS and name not in _FUNCTIONS_THAT_CANCEL:
            return op(*args, **kwargs)
        # An approximation often begins by scaling its argument, as in `exp(x) = exp2(x * log2(e))`, which rounds it.
        values = args[0] if op._schema.is_mutable else args[0].clone()
        values.mul_(1 + _EPS / 4 * self._random_like(values))
        result = op(values, *args[1:], **kwargs)
        if name in _FUNCTIONS_THAT_CANCEL:
            result.add_(_EPS / 2 * self._random_like(result))
        return result

    def _run_other_op(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run any other op. Give its results a large error, unless it only moves or selects values."""
        wide_args = tree_map_only(Tensor, _copy_in_float64, args)
        wide_results = float_tensors_in(op(*wide_args, **kwargs))
        # An op that computes nothing gives float32 values again, even when it runs in float64.
        only_moves = all(((wide.float() == wide) | wide.isnan()).all() for wide in wide_results)
        result = op(*args, **kwargs)
        if not only_moves:
            for output in float_tensors_in(result):
                output.mul_(1 + _ERROR_OF_UNKNOWN_OP * self._random_like(output))
        return result

    def _error_of_sum(self, values: Tensor, axes: Sequence[int] | None) -> Tensor:
        """Return the errors of a plain loop's sums over these axes, as a vector. No axes means all of them."""
        values = torch.atleast_1d(values.detach())
        axes = list(axes or range(values.ndim))
        length = math.prod(values.shape[axis] for axis in axes)
        if length == 0:
            return values.sum(axes).flatten()
        rows = values.movedim(axes, list(range(-len(axes), 0))).reshape(-1, length).float().cpu().numpy()
        with np.errstate(all="ignore"):
            # NumPy's running sums stay in float32. PyTorch's are in float64.
            running_sums = np.cumsum(rows[:, ::-1] if self._loops_backwards else rows, axis=1)
            errors = running_sums[:, -1] - rows.sum(1, dtype=np.float64)
        return torch.from_numpy(errors).nan_to_num(0, 0, 0).to(values.device)

    def _variance_in_one_pass(
        self, values: Tensor, axes: Sequence[int] | None, variance: Tensor, mean: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the variance and the mean with the errors that they have if taken as E[x²] - E[x]² and E[x]."""
        count = values.numel() / max(mean.numel(), 1)
        mean_error = (self._error_of_sum(values, axes) / count).reshape(mean.shape).to(mean)
        square_error = (self._error_of_sum(values.square(), axes) / count).reshape(mean.shape).to(mean)
        variance_error = square_error - 2 * mean * mean_error + _EPS * mean.square() * self._random_like(mean)
        return (variance + variance_error).abs(), mean + mean_error

    def _error_of_product(self, left: Tensor, right: Tensor, product: Tensor) -> Tensor:
        """Return the errors of a matrix product: noise, and a shift towards zero that grows with longer sums."""
        length = left.shape[-1]
        # This is the usual size of a running sum whose summands have random signs.
        running_sum_sizes = (left.square() @ right.square()).sqrt()
        relative_noise = (_LOSS_PER_PRODUCT * length + _EPS * math.sqrt(length)) / 4
        noise = relative_noise * running_sum_sizes * self._random_like(product)
        return (noise - _LOSS_PER_PRODUCT * length * product).nan_to_num(0, 0, 0)

    def _random_like(self, tensor: Tensor) -> Tensor:
        """Return normal random numbers with the tensor's shape, dtype and device."""
        return torch.randn(tensor.shape, generator=self._generator, device="cpu").to(tensor)


def _copy_in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
