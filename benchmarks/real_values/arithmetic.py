"""The ways in which a formula can be evaluated.

A formula is an op's mathematics, written for NumPy arrays. It does its sums, matmuls and rounding through an
`Arithmetic`, which it calls `calc`. A flaw is a named mistake: a formula makes it where `calc.has_flaw(name)` is true.
So a kernel is a formula with an arithmetic, and the kernel is faulty if the arithmetic has a flaw.
"""

import math

import jax
import numpy as np
import scipy.special
import torch

BFLOAT16_SUMS = "sums kept in bfloat16"
FLOAT16_SUMS = "sums kept in float16"

_TILE_DEPTH = 16  # A tensor core adds this many products to its accumulator at once.
_VECTOR_WIDTH = 8
_FLOAT32_BITS_OF_FLOAT64 = -(1 << 29)
_TF32_BITS_OF_FLOAT32 = -(1 << 13)


def round_to(dtype, array):
    """Return `array` with its values rounded to the PyTorch dtype `dtype`. The array's own dtype stays."""
    tensor = torch.tensor(np.ascontiguousarray(array)).reshape(np.shape(array))
    return tensor.to(dtype).to(tensor.dtype).numpy()


def _tile_products(left, right):
    """Yield the partial products whose sum is `left @ right`."""
    for start in range(0, left.shape[-1], _TILE_DEPTH):
        yield left[..., start : start + _TILE_DEPTH] @ right[..., start : start + _TILE_DEPTH, :]


def _accumulate_in(dtype, terms):
    total = 0
    for term in terms:
        total = round_to(dtype, total + term)
    return total


class Arithmetic:
    """NumPy in float32, for a case whose tensors have the PyTorch dtype `dtype`.

    After a formula has run, `possible_flaws` names the flaws that it asked about, and `reductions` says whether it used
    "sum", "matmul" or both.
    """

    xp = np
    float_type = torch.float32
    erf = staticmethod(scipy.special.erf)

    def __init__(self, dtype, flaw=None):
        self.dtype = dtype
        self.flaw = flaw
        self.possible_flaws = set()
        self.reductions = set()

    def evaluate(self, formula, args, kwargs):
        with np.errstate(all="ignore"):
            return formula(self, *args, **kwargs)

    def has_flaw(self, name):
        self.possible_flaws.add(name)
        return name == self.flaw

    def store(self, intermediate):
        """Return an intermediate value as it would be read back from memory. A fused kernel keeps it unrounded."""
        return intermediate

    def fused(self):
        """Return this arithmetic without the rounding of intermediate values."""
        return self

    def sum(self, array, axes):
        """Return the sum over `axes`, which stay in the result with size 1."""
        self.reductions.add("sum")
        axes = sorted(axis % array.ndim for axis in axes)
        result_shape = [1 if axis in axes else size for axis, size in enumerate(array.shape)]
        moved = self.xp.moveaxis(array, axes, list(range(-len(axes), 0)))
        return self._sum_rows(moved.reshape(math.prod(result_shape), -1)).reshape(result_shape)

    def mean(self, array, axes):
        return self.sum(array, axes) / math.prod(array.shape[axis] for axis in axes)

    def matmul(self, left, right):
        self.reductions.add("matmul")
        return self._multiply(left, right)

    def _sum_rows(self, rows):
        length = rows.shape[-1]
        if self.has_flaw("sum drops its last term"):
            return rows[:, :-1].sum(-1)
        narrow_dtype = self._narrow_accumulator()
        if narrow_dtype is not None and length > _VECTOR_WIDTH:
            return _accumulate_in(narrow_dtype, np.add.reduceat(rows, range(0, length, _VECTOR_WIDTH), axis=-1).T)
        return rows.sum(-1)

    def _multiply(self, left, right):
        if self.has_flaw("matmul drops its last product"):
            return left[..., :-1] @ right[..., :-1, :]
        if self.dtype == torch.float32 and self.has_flaw("matmul uses TF32, which was not allowed"):
            left = (left.view(np.int32) & _TF32_BITS_OF_FLOAT32).view(np.float32)
            right = (right.view(np.int32) & _TF32_BITS_OF_FLOAT32).view(np.float32)
        narrow_dtype = self._narrow_accumulator()
        if narrow_dtype is not None and left.shape[-1] > _TILE_DEPTH:
            return _accumulate_in(narrow_dtype, _tile_products(left, right))
        return left @ right

    def _narrow_accumulator(self):
        """Return the dtype in which a flaw keeps the running sums, or None."""
        if self.has_flaw(BFLOAT16_SUMS):
            return torch.bfloat16
        if self.dtype != torch.bfloat16 and self.has_flaw(FLOAT16_SUMS):
            return torch.float16
        return None


class Float64Arithmetic(Arithmetic):
    float_type = torch.float64


class UnfusedArithmetic(Arithmetic):
    """NumPy in float32, with intermediate values rounded to the tensors' dtype, as by a chain of separate kernels."""

    def store(self, intermediate):
        return round_to(self.dtype, intermediate)

    def fused(self):
        return Arithmetic(self.dtype)


class LoopArithmetic(Arithmetic):
    """Plain loops, which add one term at a time to a float32 sum."""

    def _sum_rows(self, rows):
        return np.cumsum(rows, axis=-1)[:, -1]

    def _multiply(self, left, right):
        right = np.ascontiguousarray(right)
        total = left[..., :, :1] * right[..., :1, :]
        for index in range(1, left.shape[-1]):
            total += left[..., :, index, None] * right[..., None, index, :]
        return total


class TileArithmetic(Arithmetic):
    """Matmuls as on tensor cores: operands in the tensors' dtype, exact tiles, and a float32 sum that truncates."""

    def _multiply(self, left, right):
        operands = [round_to(self.dtype, operand).astype(np.float64) for operand in (left, right)]
        total = 0
        for product in _tile_products(*operands):
            total = ((total + product).view(np.int64) & _FLOAT32_BITS_OF_FLOAT64).view(np.float64)
        return total.astype(np.float32)


class JaxArithmetic(Arithmetic):
    """JAX in float32, with the whole formula compiled by XLA."""

    xp = jax.numpy
    erf = staticmethod(jax.scipy.special.erf)

    def evaluate(self, formula, args, kwargs):
        arrays = {position: value for position, value in enumerate(args) if isinstance(value, np.ndarray)}

        def call_formula(traced_arrays):
            traced_args = [traced_arrays.get(position, value) for position, value in enumerate(args)]
            return formula(self, *traced_args, **kwargs)

        return jax.jit(call_formula)(arrays)
