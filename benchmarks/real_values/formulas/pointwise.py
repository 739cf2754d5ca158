"""Formulas of activations and other elementwise ops. `calc` is the arithmetic, which may have one flaw."""

import math

_TANH_SCALE = math.sqrt(2 / math.pi)


def add(calc, left, right, alpha=1):
    if calc.has_flaw("second operand is lost in the last column") and left.ndim > 0:
        return calc.xp.where(calc.xp.arange(left.shape[-1]) == left.shape[-1] - 1, left, left + alpha * right)
    return left + alpha * right


def multiply(calc, left, right):
    return left * right


def divide(calc, dividend, divisor):
    return dividend * (1 / divisor)


def power(calc, base, exponent):
    if exponent == 3:
        return calc.store(base * base) * base
    return base**exponent


def rsqrt(calc, x):
    root = 1 / calc.xp.sqrt(x)
    if calc.has_flaw("rsqrt is an 8-bit estimate with no Newton step"):
        mantissa, exponent = calc.xp.frexp(root)
        return calc.xp.ldexp(calc.xp.floor(mantissa * 256) / 256, exponent)
    return root


def exp(calc, x):
    if calc.has_flaw("exp uses 1.44 for log2(e)"):
        return calc.xp.exp2(1.44 * x)
    if calc.has_flaw("exp flushes results below 1e-4 to zero"):
        return calc.xp.where(x < math.log(1e-4), 0, calc.xp.exp(x))
    return calc.xp.exp(x)


def tanh(calc, x):
    if calc.has_flaw("tanh is a short rational approximation"):
        return calc.xp.clip(x * (27 + x * x) / (27 + 9 * x * x), -1, 1)
    if calc.has_flaw("tanh clamps its input at 3"):
        return calc.xp.tanh(calc.xp.clip(x, -3, 3))
    if calc.has_flaw("tanh overflows through exp(2x)"):
        return (calc.xp.exp(2 * x) - 1) / (calc.xp.exp(2 * x) + 1)
    return calc.xp.tanh(x)


def tanh_backward(calc, grad, result):
    if calc.has_flaw("tanh's slope lacks the square"):
        return grad * (1 - abs(result))
    return grad * (1 - calc.store(result * result))


def _gelu_gate(calc, x, approximate):
    """Return the factor between 0 and 1 by which GELU multiplies `x`, and that factor's slope."""
    if calc.has_flaw("GELU is x * sigmoid(1.702 x)"):
        gate = 1 / (1 + calc.xp.exp(-1.702 * x))
        return gate, 1.702 * gate * (1 - gate)
    uses_tanh = approximate == "tanh"
    if calc.has_flaw("GELU's erf and tanh forms are swapped"):
        uses_tanh = not uses_tanh
    if not uses_tanh:
        gate = 0.5 * (1 + calc.store(calc.erf(x * math.sqrt(0.5))))
        return gate, calc.xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    cubic = 0.04715 if calc.has_flaw("GELU's 0.044715 is typed as 0.04715") else 0.044715
    curve = calc.store(tanh(calc, calc.store(_TANH_SCALE * (x + cubic * x * x * x))))
    return 0.5 * (1 + curve), 0.5 * (1 - curve * curve) * _TANH_SCALE * (1 + 3 * cubic * x * x)


def gelu(calc, x, approximate="none"):
    gate, _ = _gelu_gate(calc, x, approximate)
    if calc.has_flaw("GELU is zero below -3"):
        return calc.xp.where(x < -3, 0, x * gate)
    return x * gate


def gelu_backward(calc, grad, x, approximate="none"):
    gate, slope = _gelu_gate(calc, x, approximate)
    if calc.has_flaw("GELU's gradient lacks the term with the gate's slope"):
        return grad * gate
    return grad * calc.store(gate + x * slope)


def gelu_new(calc, x):
    return gelu(calc, x, "tanh")


def gelu_new_backward(calc, grad, x):
    return gelu_backward(calc, grad, x, "tanh")


def activate(calc, x, activation):
    """Return the result of the activation called "relu", "gelu" or "gelu_tanh"."""
    if activation != "relu":
        return gelu(calc, x, "tanh" if activation == "gelu_tanh" else "none")
    if calc.has_flaw("ReLU is capped at 6"):
        return calc.xp.clip(x, 0, 6)
    return calc.xp.maximum(x, 0)


def activate_backward(calc, grad, x, activation):
    if activation != "relu":
        return gelu_backward(calc, grad, x, "tanh" if activation == "gelu_tanh" else "none")
    if calc.has_flaw("ReLU's gradient leaks 1%"):
        return calc.xp.where(x > 0, grad, 0.01 * grad)
    return calc.xp.where(x > 0, grad, 0)
