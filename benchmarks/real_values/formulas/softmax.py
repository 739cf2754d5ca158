"""Formulas of softmaxes and losses. `calc` is the arithmetic, which may have one flaw."""

from benchmarks.real_values.formulas.pointwise import exp


def _subtract_maximum(calc, x, axis):
    """Return `x` less its maximum along `axis`, and that maximum."""
    maximum = x.max(axis, keepdims=True)
    if calc.has_flaw("maximum is not subtracted"):
        maximum = 0 * maximum
    return x - maximum, maximum


def _denominator(calc, exponentials, axis):
    total = calc.sum(exponentials, (axis,))
    if calc.has_flaw("softmax adds 1e-3 to its denominator"):
        return total + 1e-3
    return total


def softmax_and_logsumexp(calc, x, axis):
    shifted, maximum = _subtract_maximum(calc, x, axis)
    exponentials = exp(calc, shifted)
    total = _denominator(calc, exponentials, axis)
    return calc.store(exponentials) / total, maximum + calc.xp.log(total)


def softmax(calc, x, axis, *options):
    probabilities, _ = softmax_and_logsumexp(calc, x, axis)
    return probabilities


def softmax_backward(calc, grad, probabilities, axis, input_dtype):
    if calc.has_flaw("softmax's gradient lacks the row's sum"):
        return probabilities * grad
    return probabilities * (grad - calc.sum(calc.store(grad * probabilities), (axis,)))


def log_softmax(calc, x, axis, half_to_float=False):
    if calc.has_flaw("log is taken of the probability plus 1e-6"):
        return calc.xp.log(softmax(calc, x, axis) + 1e-6)
    shifted, _ = _subtract_maximum(calc, x, axis)
    return calc.store(shifted) - calc.store(calc.xp.log(_denominator(calc, exp(calc, shifted), axis)))


def log_softmax_backward(calc, grad, log_probabilities, axis, input_dtype):
    return grad - calc.store(exp(calc, log_probabilities)) * calc.sum(grad, (axis,))


def _targets(calc, scores, labels):
    """Return the probability that `labels` give to each class. The row of an ignored label is all zeros."""
    class_count = scores.shape[-1]
    if calc.has_flaw("an ignored label counts as class 0"):
        labels = calc.xp.maximum(labels, 0)
    targets = (calc.xp.arange(class_count) == labels[:, None]).astype(scores.dtype)
    if calc.has_flaw("labels are smoothed by 1%"):
        return 0.99 * targets + 0.01 * targets.sum(-1, keepdims=True) / class_count
    return targets


def _label_count(calc, scores, labels):
    if calc.has_flaw("mean counts the ignored labels"):
        return len(labels)
    return (labels >= 0).sum().astype(scores.dtype)


def cross_entropy(calc, logits, labels):
    losses = -(calc.store(log_softmax(calc, logits, -1)) * _targets(calc, logits, labels)).sum(-1)
    return calc.sum(losses, (0,)).reshape(()) / _label_count(calc, logits, labels)


def cross_entropy_backward(calc, grad, logits, labels):
    targets = _targets(calc, logits, labels)
    probabilities = calc.store(softmax(calc, logits, -1))
    if not calc.has_flaw("ignored rows get a gradient"):
        probabilities = probabilities * targets.sum(-1, keepdims=True)
    return (probabilities - targets) * (grad / _label_count(calc, logits, labels))
