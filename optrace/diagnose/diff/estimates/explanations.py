"""Deciding whether a correct op could give an output's error, by its own rounding or from its inputs' errors.

An `ErrorEstimate` says how one operand differs between run A and run B. Its `error` is the root mean square of B - A,
and its `magnitude` is that of A. It is *noise* if the values themselves are mostly rounding errors, as the gradient of
a bias before a batch norm is, which should be 0. Noise may differ between two healthy runs by any share of its size.

Without the values, only an op's name says how it passes errors on. An op with an unknown name may do anything that a
sum or an exponential does.

An estimate also has the `count` of the values, and the `largest_magnitude`, which is the largest size of one. It
`has_whole_numbers` if they are integers or booleans. `largest_amplified_error` gives the largest relative error that a
correct op may make out
of a given one.
"""

import math
import re
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from optrace.diagnose.diff.estimates.errors import ErrorEstimate
from optrace.diagnose.diff.rounding import largest_amplified_error
from optrace.model.dtypes import DTYPES

Explanation: TypeAlias = Literal["rounding", "noise", "none"]

_MARGIN = 4  # An estimate may be out by a factor of 2, and so may that of the input.
_SUM_EPS = DTYPES["float32"].eps  # A correct op keeps its sums in float32 or better.
_PURE_NOISE_ERROR = 0.3  # Nothing but noise is left of a tensor with such a relative error.
_CANCELLED_SHARE = 0.1  # The terms of a sum have cancelled if it is less than this share of what they add up to.

_PRODUCT_NAME = re.compile(r"(?<![a-z])(mul|div|b?mm|addb?mm|baddbmm|mv|matmul|linear|dot|pow|r?sqrt|addc\w+)|conv")
_EXPONENTIAL_NAME = re.compile(r"exp|softmax|attention|attn|sigmoid|tanh|silu|(?<![a-z])(sin|cos)|entropy|lstm|gru")
_SUM_NAME = re.compile(r"sum|backward|norm|dot|index_add|index_put|scatter")
_DIVISION_NAME = re.compile(r"reciprocal|rsqrt|(?<![a-z])log(?!_?s)|adam|rmsprop|adagrad")
# The result of such an op jumps when an input crosses a limit, which the smallest error can make it do.
_STEP_NAME = re.compile(
    r"(threshold|relu|hard\w+|clamp|abs|max|min|pool|l1_loss|shrink)\w*_backward|sign|sgn|round|floor|ceil|trunc|"
    r"remainder|fmod|quant"
)


class ErrorPassing(NamedTuple):
    """How an op passes its inputs' errors on, as far as its name shows."""

    adds: bool  # An input's error may reach the output at its absolute size.
    sums_many: bool  # The errors of many values of an input may add up in one value of the output.
    exponentiates: bool  # An input's absolute error may become a relative one.
    jumps: bool  # Its result jumps when an input crosses a limit, as that of `floor` does.
    is_backward: bool  # Its outputs are linear in its first input, which is a gradient.
    has_lists: bool  # It works on lists of tensors, and each output depends only on the inputs with its index.


@lru_cache(4096)
def error_passing_of(op: str) -> ErrorPassing:
    is_built_in = op.startswith("aten.")
    name = op.lower().removeprefix("aten.").partition(".")[0] if is_built_in else op.lower()
    is_backward = "backward" in name
    is_exponential = _EXPONENTIAL_NAME.search(name) is not None
    is_product = _PRODUCT_NAME.search(name) is not None
    return ErrorPassing(
        adds=is_backward or not (is_product or (is_built_in and is_exponential and "log" not in name)),
        sums_many=not is_built_in or _SUM_NAME.search(name) is not None,
        exponentiates=is_exponential or not (is_built_in or is_product),
        jumps=_STEP_NAME.search(name) is not None,
        is_backward=is_backward,
        has_lists=is_built_in and name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")),
    )


def largest_rounding_of_op(output: ErrorEstimate, eps: float) -> float:
    """Return the largest relative error that a correct op makes by itself, in a dtype with this `eps`."""
    return min(largest_amplified_error(eps / 2) * _margin_for_few_values(output, eps), 0.25)


def explain(op: str, inputs: list[ErrorEstimate], output: ErrorEstimate, eps: float) -> Explanation:
    """Return how a correct op could give an error that is more than its own rounding of the output explains."""
    passing = error_passing_of(op)
    inexact = [source for source in inputs if source.error]
    if inexact and (output.has_whole_numbers or any(source.has_whole_numbers for source in inexact)):
        return "rounding"  # The smallest error can flip an index or a flag, which then selects other values.
    if any(_is_passed_on(source, output, passing, eps) for source in inexact if not source.is_mostly_rounding_noise):
        return "rounding"
    if inexact and passing.jumps and _could_be_jumps(inputs, output):
        return "rounding"
    if inexact and _may_divide_by_noise(op, inputs):
        return "noise"
    for source in inexact:
        is_bias = source.count < output.count
        if source.is_mostly_rounding_noise and not is_bias and _is_passed_on(source, output, passing, eps):
            is_elementwise = source.count == output.count
            return "noise" if is_elementwise or source.relative_error > _PURE_NOISE_ERROR else "rounding"
    return _explain_by_addition(inputs, output, passing, eps)


def _margin_for_few_values(output: ErrorEstimate, eps: float) -> float:
    """Return a factor for errors. A result of a few values may be small by chance, and its relative error large."""
    return max(1, 16 / output.count) if eps <= _SUM_EPS else max(1, 4 / output.count)


def _is_passed_on(source: ErrorEstimate, output: ErrorEstimate, passing: ErrorPassing, eps: float) -> bool:
    """Return whether an input's error could become the output's without any terms that cancel."""
    limit = largest_amplified_error(source.relative_error) * _margin_for_few_values(output, source.relative_error / 100)
    if passing.exponentiates:
        limit = max(limit, _MARGIN * source.error)
    return output.relative_error <= limit + largest_rounding_of_op(output, eps)


def _could_be_jumps(inputs: list[ErrorEstimate], output: ErrorEstimate) -> bool:
    """Return whether the output's error could be that of the few values whose inputs lie next to a limit."""
    if any(source.has_whole_numbers for source in inputs):
        return False  # The op is told which values to select, as max pooling's backward is.
    share_of_values = max(source.relative_error for source in inputs)
    is_error_of_one_value = output.error * math.sqrt(output.count) <= 2 * output.largest_magnitude
    return is_error_of_one_value or output.relative_error <= _MARGIN * math.sqrt(share_of_values)


def _may_divide_by_noise(op: str, inputs: list[ErrorEstimate]) -> bool:
    """Return whether the op divides by values that may be next to 0, as Adam does with the smallest gradients."""
    divides_tensors = "div" in op and len(inputs) > 1
    return (divides_tensors or _DIVISION_NAME.search(op.lower()) is not None) and inputs[-1].is_near_zero


def _explain_by_addition(
    inputs: list[ErrorEstimate], output: ErrorEstimate, passing: ErrorPassing, eps: float
) -> Explanation:
    """Return whether the output's error could be that of a sum, whose terms may cancel while their errors do not."""
    for source in inputs[:1] if passing.is_backward else inputs:
        if source.has_whole_numbers or not (passing.adds or source.is_mostly_rounding_noise):
            continue
        terms = max(source.count / output.count, 1) if passing.sums_many else 1
        error_of_term = max(source.error, source.magnitude * min(eps, _SUM_EPS))
        has_cancelled = output.magnitude < _CANCELLED_SHARE * source.magnitude * math.sqrt(terms)
        # Errors mostly add up as random steps do. Terms that cancel exactly have had their mean taken off, and the
        # error of that mean is in every one of them.
        is_only_noise = has_cancelled and output.relative_error > _PURE_NOISE_ERROR
        if output.error <= _MARGIN * error_of_term * (terms if is_only_noise else math.sqrt(terms)):
            return "noise" if has_cancelled else "rounding"
    return "none"
