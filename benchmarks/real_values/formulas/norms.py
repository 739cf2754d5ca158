"""Formulas of layer, RMS and batch norms. `calc` is the arithmetic, which may have one flaw.

`rstd` is PyTorch's name for the reciprocal of the standard deviation.
"""

import math

from benchmarks.real_values.formulas.pointwise import rsqrt

VARIANCE_OVER_N_MINUS_1 = "variance over n-1"

_LAST_AXIS = (-1,)
_ALL_BUT_CHANNELS = (0, 2, 3)


def _count(x, axes):
    return math.prod(x.shape[axis] for axis in axes)


def _per_channel(vector):
    return vector.reshape(1, -1, 1, 1)


def _variance(calc, centred, axes):
    count = _count(centred, axes)
    if calc.has_flaw(VARIANCE_OVER_N_MINUS_1):
        count -= 1
    return calc.sum(centred * centred, axes) / count


def _rstd(calc, variance, eps):
    if calc.has_flaw("eps is ten times too large"):
        eps = 10 * eps
    if calc.has_flaw("eps is always 1e-3"):
        eps = 1e-3
    if calc.has_flaw("eps is left out"):
        eps = 0
    if calc.has_flaw("eps is added outside the root"):
        return 1 / (calc.xp.sqrt(variance) + eps)
    return rsqrt(calc, variance + eps)


def _statistics(calc, x, axes, eps):
    """Return the mean, the variance and the rstd over `axes`."""
    mean = calc.mean(x, axes)
    centred = x if calc.has_flaw("variance is taken about zero") else x - mean
    variance = _variance(calc, centred, axes)
    return mean, variance, _rstd(calc, variance, eps)


def _scale_and_shift(calc, normalised, weight, bias):
    if calc.has_flaw("bias is added before the weight"):
        return (normalised + bias) * weight
    return calc.store(calc.store(normalised) * weight) + bias


def _input_gradient(calc, normalised_grad, normalised, rstd, axes):
    mean_term = calc.mean(normalised_grad, axes)
    variance_term = normalised * calc.mean(normalised_grad * normalised, axes)
    if calc.has_flaw("gradient lacks the mean's term"):
        mean_term = 0
    if calc.has_flaw("gradient lacks the variance's term"):
        variance_term = 0
    return rstd * (normalised_grad - mean_term - variance_term)


def _parameter_gradients(calc, grad, normalised, axes):
    """Return the gradients of the weight and of the bias."""
    weight_grad = calc.sum(calc.store(grad * normalised), axes)
    if calc.has_flaw("weight's gradient is 1% too small"):
        weight_grad = 0.99 * weight_grad
    if calc.has_flaw("bias's gradient sees only the first sample"):
        grad = grad[:1]
    return weight_grad.reshape(-1), calc.sum(grad, axes).reshape(-1)


def native_layer_norm(calc, x, shape, weight, bias, eps):
    mean, _, rstd = _statistics(calc, x, _LAST_AXIS, eps)
    return _scale_and_shift(calc, (x - mean) * rstd, weight, bias), mean, rstd


def native_layer_norm_backward(calc, grad, x, shape, mean, rstd, weight, bias, output_mask):
    normalised = calc.store((x - mean) * rstd)
    x_grad = _input_gradient(calc, calc.store(grad * weight), normalised, rstd, _LAST_AXIS)
    return x_grad, *_parameter_gradients(calc, grad, normalised, range(x.ndim - 1))


def layer_norm(calc, x, weight, bias, eps):
    result, _, _ = native_layer_norm(calc, x, weight.shape, weight, bias, eps)
    return result


def layer_norm_backward(calc, grad, x, weight, bias, eps):
    mean, _, rstd = _statistics(calc, x, _LAST_AXIS, eps)
    return native_layer_norm_backward(calc, grad, x, weight.shape, mean, rstd, weight, bias, None)


def rms_norm(calc, x, weight, eps):
    if calc.has_flaw("RMS norm subtracts the mean"):
        x = x - calc.mean(x, _LAST_AXIS)
    return calc.store(x * _rstd(calc, _variance(calc, x, _LAST_AXIS), eps)) * weight


def rms_norm_backward(calc, grad, x, weight, eps):
    rstd = _rstd(calc, _variance(calc, x, _LAST_AXIS), eps)
    normalised = calc.store(x * rstd)
    normalised_grad = calc.store(grad * weight)
    variance_term = normalised * calc.mean(normalised_grad * normalised, _LAST_AXIS)
    if calc.has_flaw("gradient lacks the variance's term"):
        variance_term = 0
    weight_grad, _ = _parameter_gradients(calc, grad, normalised, range(x.ndim - 1))
    return rstd * (normalised_grad - variance_term), weight_grad


def batch_norm(calc, x, weight, bias, eps):
    """Return the result of a batch norm in training mode, and the mean, variance and rstd of each channel."""
    mean, variance, rstd = _statistics(calc, x, _ALL_BUT_CHANNELS, eps)
    result = _scale_and_shift(calc, (x - mean) * rstd, _per_channel(weight), _per_channel(bias))
    return result, mean.reshape(-1), variance.reshape(-1), rstd.reshape(-1)


def native_batch_norm(calc, x, weight, bias, running_mean, running_variance, training, momentum, eps):
    """Return the op's three results, and then the new running mean and running variance."""
    result, mean, variance, rstd = batch_norm(calc, x, weight, bias, eps)
    count = _count(x, _ALL_BUT_CHANNELS)
    if not calc.has_flaw("running variance is biased"):
        variance = variance * count / (count - 1)
    if calc.has_flaw("momentum weighs the old statistics"):
        momentum = 1 - momentum
    new_mean = (1 - momentum) * running_mean + momentum * mean
    new_variance = (1 - momentum) * running_variance + momentum * variance
    return result, mean, rstd, new_mean, new_variance


def batch_norm_backward(calc, grad, x, weight, mean, rstd):
    normalised = calc.store((x - _per_channel(mean)) * _per_channel(rstd))
    x_grad = _input_gradient(calc, grad, normalised, _per_channel(rstd * weight), _ALL_BUT_CHANNELS)
    return x_grad, *_parameter_gradients(calc, grad, normalised, _ALL_BUT_CHANNELS)


def native_batch_norm_backward(calc, grad, x, weight, running_mean, running_variance, mean, rstd, *options):
    return batch_norm_backward(calc, grad, x, weight, mean, rstd)
