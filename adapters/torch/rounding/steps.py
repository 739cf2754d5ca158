"""Helpers for simulating rounding errors: splitting fused ops into simple steps, and drawing random errors."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table  # PyTorch's own formulas for its fused ops
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from .attention import ATTENTION_IN_STEPS

# Test inputs are often drawn from a small seed. Errors from the same seed would be a multiple of those inputs.
_FIRST_SEED = 1_786_342_907
_SCANS = ("cumsum", "cumprod")  # PyTorch's formulas for these need memory that grows with the square of the length.
_CORNER_LENGTH = 8  # A look at a tensor's values reads this many along each axis, since it may be a huge KV cache.


@cache
def formula_in_steps(op: OpOverload) -> Callable[..., Any] | None:
    """Return a function that computes the op from simpler ones, or None if the op is to run whole."""
    if str(op) in ATTENTION_IN_STEPS:
        return ATTENTION_IN_STEPS[str(op)]
    name = op.overloadpacket.__name__
    is_simple = name == "var_mean" or hasattr(torch.ops.prims, name)  # PyTorch's formulas end in these "primitives".
    # The formula of a random op would draw other numbers than the op itself.
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if is_simple or is_random or name in _SCANS or op._schema.is_mutable:
        return None
    return decomposition_table.get(op)


def float_tensors_in(tree: object) -> list[Tensor]:
    """Return the dense floating-point tensors in nested containers."""
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.layout == torch.strided]


def fits_in(dtype: torch.dtype, tensor: Tensor) -> bool:
    """Return whether `dtype` can hold the tensor's first few values exactly."""
    corner = tensor[(slice(_CORNER_LENGTH),) * tensor.ndim]
    return bool(((corner.to(dtype) == corner) | corner.isnan()).all())


def generator_of_errors(seed: int) -> torch.Generator:
    """Return a source of random errors that is independent of the program's random numbers."""
    return torch.Generator().manual_seed(_FIRST_SEED + seed)
