"""Stress-testing a kernel with other values for the numbers and flags among a call's arguments.

A new value is tried only if the op's trusted reference gives it a result that no earlier value gave. A reference that
falls through to its last branch for an unknown mode has not shown that the mode exists. `reference_answer` returns None
if the reference refuses a call. `valid_reference_answer` returns the reference's answer only if that is finite and has
the recorded dtypes and ranks.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on. `base` is the variant from which the attempts are derived, and its `record` is the content of
its case file. A `NodePath` or an `IntArgumentPath` says where an argument stands in that record. `call` is the recorded
call with what is known about it, such as which inputs are valid.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from optrace.diagnose.stress.attempt import Attempts, VariantToTry
from optrace.diagnose.stress.jobs.asking import ReferenceAnswer
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.variants.sizes import (
    LARGEST_AXIS_OR_MODE,
    IntArgumentPath,
    NodePath,
    name_of_argument,
    number_arguments,
    with_arguments,
)
from optrace.diagnose.variants.variant import Variant

_MOST_ARGUMENTS = 12
_FAR_VALUES = (-3e4, 3e4, -1e30, 1e30)  # Even when doubled, the first two still fit in float16.
_LARGEST_EPSILON = 1e-3  # A float below this is taken for an epsilon, whose effect shows only if it is made far larger.


def scalar_attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield the call with other values for one number or flag at a time."""
    arguments = _changeable_arguments(call)
    base = call.valid_inputs.with_fresh_floats(call.small_variant, generator) if arguments else call.small_variant
    answer = call.runner.valid_reference_answer(base) if arguments else None
    if answer is None:
        base, answer = call.small_variant, call.runner.reference_answer(call.small_variant)
    for path, value in arguments.items():
        # The answers of an op that draws random numbers cannot be compared.
        if answer is not None and not base.record.random:
            yield from _attempts_for(call, base, answer, path, value)


def _changeable_arguments(call: StressedCall) -> dict[NodePath, float]:
    valid_inputs, base = call.valid_inputs, call.small_variant
    # These integers follow from the tensors, or the reference ignores them, so they cannot be changed alone. "params"
    # are optional values in a case, which are passed only to a function that has a parameter of that name.
    fixed = {
        *valid_inputs.sizes_in_dimensions,
        *valid_inputs.arguments.computed_arguments,
        *call.ints_ignored_by_reference,
        *base.stride_and_count_arguments,
    }
    arguments = {
        path: value
        for path, value in number_arguments(base.record).items()
        if IntArgumentPath(path) not in fixed
        and (path[0] != "params" or path[1] in call.runner.setup.params_taken_by_kernel_and_reference)
    }
    return dict(list(arguments.items())[:_MOST_ARGUMENTS])


def _attempts_for(call: StressedCall, base: Variant, usual: ReferenceAnswer, path: NodePath, value: float) -> Attempts:
    """Yield the attempts for one argument. In `base` it has `value`, and the reference's answer is `usual`."""
    name = name_of_argument(base.record, path)
    answers = [usual]
    for other in _other_values(call, base, path, value):
        variant = _with_argument(base, path, other)
        answer = call.runner.valid_reference_answer(variant)
        if answer is None or any(map(answer.has_same_values, answers)):
            continue
        again = call.runner.reference_answer(variant)  # A flag such as `training` may make the op random.
        if again is not None and again.has_same_values(answer):
            answers.append(answer)
            # Errors that are within the rounding of a result of `typical_result_magnitude` do not count.
            yield VariantToTry(
                variant, f"{name} = {other}", typical_result_magnitude=call.runner.setup.typical_result_magnitude
            )
    if isinstance(value, float):
        yield from _with_nan(call, base, path)
    elif not isinstance(value, bool):
        yield from _with_axis_from_other_end(call, base, usual, path, int(value))


def _with_argument(base: Variant, path: NodePath, value: float) -> Variant:
    if IntArgumentPath(path) in base.integer_arguments:
        return base.with_sizes({IntArgumentPath(path): int(value)})
    # JSON has no NaN or infinity, so a case spells those as `{"float": "nan"}`.
    node = value if math.isfinite(value) else {"float": str(value)}
    # `source_case` is the case that the variant was made from.
    return base.with_record(with_arguments(base.source_case.record, {path: node}))


def _other_values(call: StressedCall, base: Variant, path: NodePath, value: float) -> Iterator[float]:
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from _other_integers(call, base, IntArgumentPath(path), value)
    else:
        yield from (new for new in _other_floats(value) if _keeps_order(base, path, new))


def _keeps_order(base: Variant, path: NodePath, new: float) -> bool:
    """Return whether a new value keeps the neighbouring float arguments in ascending order, as `min` and `max` need."""
    floats = {argument: value for argument, value in number_arguments(base.record).items() if isinstance(value, float)}
    changed = floats | {path: new}
    return all(changed[low] < changed[high] for low, high in pairwise(floats) if floats[low] < floats[high])


def _other_floats(value: float) -> list[float]:
    """Return other floats of the same sign. A value between -1 and 1 may be a probability, and stays in that range."""
    magnitude = abs(value)
    if 0 < magnitude < _LARGEST_EPSILON:
        magnitudes = [0.05, 0.0]
    elif magnitude < 1:
        magnitudes = [0.37, 0.9, 1.0, 0.0, 0.7 * magnitude]
    else:
        magnitudes = [0.37 * magnitude, 2.5 * magnitude, 1.0, 0.0]
    return [math.copysign(new, value) if new else 0.0 for new in magnitudes if new != magnitude]


def _other_integers(call: StressedCall, base: Variant, argument: IntArgumentPath, value: int) -> list[int]:
    """Return other integers, the nearest first. They are negative only if the value is, as an axis may be."""
    # An integer up to `LARGEST_AXIS_OR_MODE` is more likely a setting, such as an axis, than a length.
    if value < 0:
        return [other for other in (value - 1, value + 1, 0) if other <= 0] if value >= -LARGEST_AXIS_OR_MODE else []
    # This is the largest value that the tensors' shapes allow, or None if they set no limit.
    largest = call.valid_inputs.arguments.largest_valid_value(argument, base)
    if largest is None:
        largest = max(2 * value + 1, LARGEST_AXIS_OR_MODE)
    others = dict.fromkeys((value - 1, value + 1, 1, largest, value // 2, value + 2, 0))
    return [other for other in others if 0 <= other <= largest and other != value]


def _with_axis_from_other_end(
    call: StressedCall, base: Variant, usual: ReferenceAnswer, path: NodePath, value: int
) -> Attempts:
    """Yield the call with an argument called `axis` or `dim` counted from the other end, if the reference agrees."""
    name = name_of_argument(base.record, path)
    for rank in {len(shape) for shape in base.shapes.values()} if name.startswith(("axis", "dim")) else ():
        other = value - rank if value >= 0 else value + rank
        variant = _with_argument(base, path, other)
        answer = call.runner.reference_answer(variant) if -rank <= value < rank else None
        if answer is not None and answer.has_same_values(usual):
            yield VariantToTry(variant, f"{name} = {other}")


def _with_nan(call: StressedCall, base: Variant, path: NodePath) -> Attempts:
    """Yield the call with NaN for a float argument, if that makes the reference's whole result NaN.

    A bound, such as the `min` of `clamp`, is left out. A kernel may compare with a bound, or take a maximum with it.
    Both ways are right, and they treat NaN differently.
    """
    variant = _with_argument(base, path, math.nan)
    answer = call.runner.reference_answer(variant)
    if answer is None or not answer.outputs or answer.form.outputs_with_nan != answer.outputs.keys():
        return
    if all(np.isnan(array).all() for array in answer.outputs.values()) and not _is_bound(call, base, path):
        # A NaN from the reference usually makes an attempt invalid. `where_nan_is_valid` permits it here.
        yield VariantToTry(variant, f"{name_of_argument(base.record, path)} = nan", where_nan_is_valid="anywhere")


def _is_bound(call: StressedCall, base: Variant, path: NodePath) -> bool:
    """Return whether a float is a bound, like those of `clamp`: beyond some value, moving it changes nothing."""
    for far in _FAR_VALUES:
        answer = call.runner.valid_reference_answer(_with_argument(base, path, far))
        further = call.runner.reference_answer(_with_argument(base, path, 2 * far)) if answer else None
        if answer and further and further.has_same_values(answer):
            return True
    return False
