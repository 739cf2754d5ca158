"""Formulas of sums, matmuls and MLPs. `calc` is the arithmetic, which may have one flaw."""

import math

from benchmarks.real_values.formulas.pointwise import activate, activate_backward


def sum_over(calc, x, axes, keepdim=False):
    total = calc.sum(x, axes)
    return total if keepdim else total.squeeze(tuple(axes))


def mean_over(calc, x, axes, keepdim=False):
    count = math.prod(x.shape[axis] for axis in axes)
    if calc.has_flaw("mean divides by one too many"):
        count += 1
    return sum_over(calc, x, axes, keepdim) / count


def matmul(calc, left, right):
    if calc.has_flaw("matmul drops the tail after its last whole tile"):
        depth = left.shape[-1] - left.shape[-1] % 16
        return calc.matmul(left[..., :depth], right[..., :depth, :])
    if calc.has_flaw("matmul flushes float16 subnormals to zero"):
        left = calc.xp.where(abs(left) < 2**-14, 0, left)
    return calc.matmul(left, right)


def addmm(calc, bias, left, right):
    product = matmul(calc, left, right)
    if bias is None or calc.has_flaw("bias is left out"):
        return product
    if calc.has_flaw("last column has no bias"):
        bias = calc.xp.append(bias[:-1], 0 * bias[-1])
    return calc.store(product) + bias


def embedding_backward(calc, grad, indices, row_count, padding_index, scale_by_frequency):
    flat_indices = indices.reshape(-1)
    is_hit = (calc.xp.arange(row_count)[:, None] == flat_indices) & (flat_indices != padding_index)
    if calc.has_flaw("a repeated index keeps only its first gradient"):
        is_hit = is_hit & (is_hit.cumsum(-1) == 1)
    return calc.matmul(is_hit.astype(grad.dtype), grad.reshape(len(flat_indices), -1))


def _linear(calc, x, weight, bias):
    rows = addmm(calc, bias, x.reshape(-1, x.shape[-1]), weight.T)
    return rows.reshape(*x.shape[:-1], -1)


def mlp(calc, x, up_weight, up_bias, down_weight, down_bias, activation):
    hidden = calc.store(_linear(calc, x, up_weight, up_bias))
    return _linear(calc, calc.store(activate(calc, hidden, activation)), down_weight, down_bias)


def mlp_backward(calc, grad, x, up_weight, up_bias, down_weight, down_bias, activation):
    hidden = calc.store(_linear(calc, x, up_weight, up_bias))
    if calc.has_flaw("activation's slope is taken at its result"):
        hidden = activate(calc, hidden, activation)
    activated_grad = calc.store(_linear(calc, grad, down_weight.T, None))
    hidden_grad = calc.store(activate_backward(calc, activated_grad, hidden, activation))
    return _linear(calc, hidden_grad, up_weight.T, None)
