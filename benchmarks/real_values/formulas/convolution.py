"""Formulas of convolutions, as matmuls of image patches. `calc` is the arithmetic, which may have one flaw.

Images, filters, strides and padding are square, and there is no dilation and one group.
"""

from benchmarks.real_values.formulas.linear import addmm, sum_over
from benchmarks.real_values.formulas.norms import batch_norm, batch_norm_backward
from benchmarks.real_values.formulas.pointwise import activate, activate_backward


def _pad(calc, images, before, after, mode="constant"):
    return calc.xp.pad(images, [(0, 0), (0, 0), (before, after), (before, after)], mode)


def _pad_input(calc, images, padding):
    if calc.has_flaw("padding repeats the edge"):
        return _pad(calc, images, padding, padding, "edge")
    if calc.has_flaw("all padding is on one side"):
        return _pad(calc, images, 0, 2 * padding)
    return _pad(calc, images, padding, padding)


def _patches(calc, images, filter_size, stride):
    """Return what the filter sees at each position, with the axes sample, row, column and tap."""
    starts = calc.xp.arange(0, images.shape[-1] - filter_size + 1, stride)
    pixels = starts[:, None] + calc.xp.arange(filter_size)
    windows = images[:, :, pixels[:, None, :, None], pixels[None, :, None, :]]
    return windows.transpose(0, 2, 3, 1, 4, 5).reshape(len(images), len(starts), len(starts), -1)


def _correlate(calc, padded_images, filters, bias, stride):
    patches = _patches(calc, padded_images, filters.shape[-1], stride)
    rows = addmm(calc, bias, patches.reshape(-1, patches.shape[-1]), filters.reshape(len(filters), -1).T)
    return rows.reshape(*patches.shape[:-1], -1).transpose(0, 3, 1, 2)


def convolution(calc, x, filters, bias, stride, padding, *options):
    if calc.has_flaw("filter's rows and columns are swapped"):
        filters = filters.transpose(0, 1, 3, 2)
    return _correlate(calc, _pad_input(calc, x, padding[0]), filters, bias, stride[0])


def _input_gradient(calc, grad, x, filters, stride, padding):
    """Return the gradient of `x`, as a convolution of `grad` with zeros between its pixels."""
    gap = (0, stride - 1)
    spaced = calc.xp.pad(grad[:, :, :, None, :, None], [(0, 0), (0, 0), (0, 0), gap, (0, 0), gap])
    spaced = spaced.reshape(*grad.shape[:2], stride * grad.shape[2], -1)
    filter_size = filters.shape[-1]
    padded_size = x.shape[-1] + filter_size - 1
    padded = _pad(calc, spaced, filter_size - 1 - padding, filter_size + stride)[:, :, :padded_size, :padded_size]
    if not calc.has_flaw("filter is not flipped for the input's gradient"):
        filters = filters[:, :, ::-1, ::-1]
    return _correlate(calc, padded, filters.transpose(1, 0, 2, 3), None, 1)


def _filter_gradient(calc, grad, x, filters, stride, padding):
    patches = _patches(calc, _pad_input(calc, x, padding), filters.shape[-1], stride)
    if calc.has_flaw("filter's gradient skips the last row of pixels"):
        patches = patches[:, :-1]
        grad = grad[:, :, :-1]
    grad_rows = grad.transpose(1, 0, 2, 3).reshape(len(filters), -1)
    return calc.matmul(grad_rows, patches.reshape(-1, patches.shape[-1])).reshape(filters.shape)


def convolution_backward(calc, grad, x, filters, bias_shape, stride, padding, *options):
    needs_x_grad, _, needs_bias_grad = options[-1]
    x_grad = _input_gradient(calc, grad, x, filters, stride[0], padding[0]) if needs_x_grad else None
    bias_grad = sum_over(calc, grad, (0, 2, 3)) if needs_bias_grad else None
    return x_grad, _filter_gradient(calc, grad, x, filters, stride[0], padding[0]), bias_grad


def conv_block(calc, x, filters, weight, bias, stride, padding, eps):
    features = calc.store(convolution(calc, x, filters, None, stride, padding))
    normalised, _, _, _ = batch_norm(calc, features, weight, bias, eps)
    return activate(calc, normalised, "relu")


def conv_block_backward(calc, grad, x, filters, weight, bias, stride, padding, eps):
    features = calc.store(convolution(calc, x, filters, None, stride, padding))
    normalised, mean, _, rstd = batch_norm(calc, features, weight, bias, eps)
    normalised_grad = activate_backward(calc, grad, normalised, "relu")
    features_grad, weight_grad, bias_grad = batch_norm_backward(calc, normalised_grad, features, weight, mean, rstd)
    features_grad = calc.store(features_grad)
    x_grad = _input_gradient(calc, features_grad, x, filters, stride[0], padding[0])
    return x_grad, _filter_gradient(calc, features_grad, x, filters, stride[0], padding[0]), weight_grad, bias_grad
