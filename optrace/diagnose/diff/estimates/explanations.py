"""Deciding whether a correct op could give an output's error, by its own rounding or from its inputs' errors.

An `ErrorEstimate` says how one input or output differs between run A and run B. Its `error` is the root mean square of
B - A, its `magnitude` is that of A, and its `count` is the number of values. A dtype's `eps` is the distance from 1 to
its next number.

A tensor is *noise* if its values are themselves mostly rounding errors. An example is the gradient of a bias before a
batch norm, which should be 0. Noise may differ between two correct runs by any share of its size.

The tensors' values are not known, so only an op's name says how it passes errors on. An op with an unknown name may do
anything that a sum or an exponential does.
"""

import math
import re
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from optrace.diagnose.diff.estimates.errors import ErrorEstimate
from optrace.diagnose.diff.rounding import largest_amplified_error
from optrace.model.dtypes import DTYPES

# What explains an output's error: "rounding" in the op or its inputs, the output being "noise", or nothing ("none").
Explanation: TypeAlias = Literal["rounding", "noise", "none"]

_MARGIN = 4  # The estimate of an output's error may be wrong by a factor of 2, and so may that of an input's.
_SUM_EPS = DTYPES["float32"].eps  # A correct op keeps its sums in float32 or better.
_PURE_NOISE_ERROR = 0.3  # Nothing but noise is left of a tensor with such a relative error.
_CANCELLED_SHARE = 0.1  # A sum's terms have cancelled if it is below this share of a sum of as many random terms.

_PRODUCT_NAME = re.compile(r"(?<![a-z])(mul|div|b?mm|addb?mm|baddbmm|mv|matmul|linear|dot|pow|r?sqrt|addc\w+)|conv")
_EXPONENTIAL_NAME = re.compile(r"exp|softmax|attention|attn|sigmoid|tanh|silu|(?<![a-z])(sin|cos)|entropy|lstm|gru")
_SUM_NAME = re.compile(r"sum|backward|norm|dot|index_add|index_put|scatter")
_DIVISION_NAME = re.compile(r"reciprocal|rsqrt|(?<![a-z])log(?!_?s)|adam|rmsprop|adagrad")
# The result of such an op jumps when an input crosses a limit, which the smallest error can make it do.
_JUMPING_NAME = re.compile(
    r"(threshold|relu|hard\w+|clamp|abs|max|min|pool|l1_loss|shrink)\w*_backward|sign|sgn|round|floor|ceil|trunc|"
    r"remainder|fmod|quant"
)


class ErrorPropagation(NamedTuple):
    """How an op passes its inputs' errors on, as far as its name shows."""

    adds: bool  # An input's absolute error may reach the output unchanged, however small the output is.
    sums_many: bool  # The errors of many values of an input may add up in one value of the output.
    exponentiates: bool  # An input's absolute error may become a relative one.
    jumps: bool  # Its result jumps when an input crosses a limit, as that of `floor` does.
    is_backward: bool  # Its outputs are linear in its first input, which is a gradient.
    works_on_lists: bool  # It works on lists of tensors, and each output depends only on the inputs with its index.


@lru_cache(4096)
def propagation_of(op: str) -> ErrorPropagation:
    """Return how the op passes errors on. A *built-in* op is one of PyTorch's, such as `aten.add.Tensor`."""
    is_built_in = op.startswith("aten.")
    name = op.lower().removeprefix("aten.").partition(".")[0] if is_built_in else op.lower()
    is_backward = "backward" in name
    is_exponential = _EXPONENTIAL_NAME.search(name) is not None
    is_product = _PRODUCT_NAME.search(name) is not None
    return ErrorPropagation(
        adds=is_backward or not (is_product or (is_built_in and is_exponential and "log" not in name)),
        sums_many=not is_built_in or _SUM_NAME.search(name) is not None,
        exponentiates=is_exponential or not (is_built_in or is_product),
        jumps=_JUMPING_NAME.search(name) is not None,
        is_backward=is_backward,
        works_on_lists=is_built_in and name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")),
    )


def largest_rounding_of_op(output: ErrorEstimate, eps: float) -> float:
    """Return the largest relative error that a correct op makes by itself, in a dtype with this `eps`."""
    return min(largest_amplified_error(eps / 2) * _margin_for_few_values(output, eps), 0.25)


def explain(op: str, inputs: list[ErrorEstimate], output: ErrorEstimate, eps: float) -> Explanation:
    """Return what explains an output's error, which is larger than the op's own rounding of that output."""
    propagation = propagation_of(op)
    inexact = [source for source in inputs if source.error]
    if inexact and (output.has_whole_numbers or any(source.has_whole_numbers for source in inexact)):
        return "rounding"  # The smallest error can flip an index or a flag, which then selects other values.
    without_noise = (source for source in inexact if not source.are_values_only_noise)
    if any(_is_passed_on(source, output, propagation, eps) for source in without_noise):
        return "rounding"
    if inexact and propagation.jumps and _could_be_jumps(inputs, output):
        return "rounding"
    if inexact and _may_divide_by_noise(op, inputs):
        return "noise"
    for source in inexact:
        is_broadcast = source.count < output.count  # as a bias is
        if source.are_values_only_noise and not is_broadcast and _is_passed_on(source, output, propagation, eps):
            is_elementwise = source.count == output.count
            return "noise" if is_elementwise or source.relative_error > _PURE_NOISE_ERROR else "rounding"
    return _explain_by_addition(inputs, output, propagation, eps)


def _margin_for_few_values(output: ErrorEstimate, eps: float) -> float:
    """Return a factor that widens the limits for an output of only a few values.

    Such an output may be small by chance, and its relative error is then large.
    """
    return max(1, 16 / output.count) if eps <= _SUM_EPS else max(1, 4 / output.count)


def _is_passed_on(source: ErrorEstimate, output: ErrorEstimate, propagation: ErrorPropagation, eps: float) -> bool:
    """Return whether an input's error, as a correct op may amplify it, is large enough to be the output's error.

    This does not allow for sums whose terms cancel.
    """
    limit = largest_amplified_error(source.relative_error) * _margin_for_few_values(output, source.relative_error / 100)
    if propagation.exponentiates:
        limit = max(limit, _MARGIN * source.error)
    return output.relative_error <= limit + largest_rounding_of_op(output, eps)


def _could_be_jumps(inputs: list[ErrorEstimate], output: ErrorEstimate) -> bool:
    """Return whether the output's error could be that of the few values whose inputs lie next to a limit."""
    if any(source.has_whole_numbers for source in inputs):
        return False  # The op is told which values to select, as max pooling's backward is.
    share_near_limit = max(source.relative_error for source in inputs)
    is_error_of_one_value = output.error * math.sqrt(output.count) <= 2 * output.largest_magnitude
    return is_error_of_one_value or output.relative_error <= _MARGIN * math.sqrt(share_near_limit)


def _may_divide_by_noise(op: str, inputs: list[ErrorEstimate]) -> bool:
    """Return whether the op divides by values that may be next to 0, as Adam does with the smallest gradients."""
    divides_tensors = "div" in op and len(inputs) > 1
    return (divides_tensors or _DIVISION_NAME.search(op.lower()) is not None) and inputs[-1].is_near_zero


def _explain_by_addition(
    inputs: list[ErrorEstimate], output: ErrorEstimate, propagation: ErrorPropagation, eps: float
) -> Explanation:
    """Return what explains the output's error if the op is a sum, whose terms may cancel while their errors do not."""
    for source in inputs[:1] if propagation.is_backward else inputs:
        if source.has_whole_numbers or not (propagation.adds or source.are_values_only_noise):
            continue
        terms = max(source.count / output.count, 1) if propagation.sums_many else 1
        error_of_term = max(source.error, source.magnitude * min(eps, _SUM_EPS))
        has_cancelled = output.magnitude < _CANCELLED_SHARE * source.magnitude * math.sqrt(terms)
        # The errors of n terms usually grow as the square root of n. But if the terms cancel exactly, their mean was
        # subtracted from each. They then all share the error of that mean, and so the sum has n times that error.
        is_only_noise = has_cancelled and output.relative_error > _PURE_NOISE_ERROR
        if output.error <= _MARGIN * error_of_term * (terms if is_only_noise else math.sqrt(terms)):
            return "noise" if has_cancelled else "rounding"
    return "none"
