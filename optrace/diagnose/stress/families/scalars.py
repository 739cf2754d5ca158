"""Other values for a call's plain numbers and flags. They belong to the family `values`.

A `StressedCall` is a recorded call with what is known about it, and its `base` is a small version of that call. A
variant is a copy of the call with other sizes or values. A `NodePath` says where an argument stands in the case.

A new value is tried only if it gives the reference a result that no earlier value gave. A reference that falls through
to its last branch for an unknown mode has not shown that the mode exists.
A `VariantToTry` is a variant to judge, with words for what is special about it. `call.valid_inputs` sorts the inputs
into floats, indices and masks, and makes values that the op can accept. `call.runner` runs variants on the reference or
the kernel. `valid_reference_answer` returns the reference's answer only if it is finite, and has the recorded dtypes
and ranks.

A *family* is one kind of change that `optrace stress` tries. `reference_answer` returns the reference's answer, or None
if it refuses the call. An `IntArgumentPath` names an integer argument by its path. A variant's `record` is the content
of its case, and `record.random` says that the op draws random numbers.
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
_FAR_VALUES = (-3e4, 3e4, -1e30, 1e30)  # Twice the first two still fits in float16.
_LARGEST_EPSILON = 1e-3  # A float below this is taken for an epsilon, which shows only if it is far larger.


def scalar_attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield the call with other values for one plain argument at a time."""
    arguments = _changeable_arguments(call)
    base = call.valid_inputs.with_fresh_floats(call.small_variant, generator) if arguments else call.small_variant
    answer = call.runner.valid_reference_answer(base) if arguments else None
    if answer is None:
        base, answer = call.small_variant, call.runner.reference_answer(call.small_variant)
    for path, value in arguments.items():
        if answer is not None and not base.record.random:
            yield from _attempts_for(call, base, answer, path, value)


def _changeable_arguments(call: StressedCall) -> dict[NodePath, float]:
    valid_inputs, base = call.valid_inputs, call.small_variant
    # These integers follow from the tensors, or the reference ignores them, so they cannot be changed alone. An
    # argument under "params" counts only if both the kernel and the reference take it.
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
        and (path[0] != "params" or path[1] in call.runner.setup.params_taken_by_both)
    }
    return dict(list(arguments.items())[:_MOST_ARGUMENTS])


def _attempts_for(call: StressedCall, base: Variant, usual: ReferenceAnswer, path: NodePath, value: float) -> Attempts:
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
    # `integer_arguments` are a variant's integer arguments, except those that only repeat a tensor's stride or element
    # count.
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
    """Return whether a float stays below a larger one after it, and above a smaller one before it, as limits must."""
    floats = {argument: value for argument, value in number_arguments(base.record).items() if isinstance(value, float)}
    changed = floats | {path: new}
    return all(changed[low] < changed[high] for low, high in pairwise(floats) if floats[low] < floats[high])


def _other_floats(value: float) -> list[float]:
    """Return other floats of the same sign. One that is below 1 in size may be a probability, and stays within 1."""
    size = abs(value)
    if 0 < size < _LARGEST_EPSILON:
        sizes = [0.05, 0.0]
    elif size < 1:
        sizes = [0.37, 0.9, 1.0, 0.0, 0.7 * size]
    else:
        sizes = [0.37 * size, 2.5 * size, 1.0, 0.0]
    return [math.copysign(new, value) if new else 0.0 for new in sizes if new != size]


def _other_integers(call: StressedCall, base: Variant, argument: IntArgumentPath, value: int) -> list[int]:
    """Return other integers, the nearest ones first. Only a negative one, which may be an axis, gives negative ones."""
    # `LARGEST_AXIS_OR_MODE` is the largest integer that is more likely a setting, such as an axis, than a size.
    if value < 0:
        return [other for other in (value - 1, value + 1, 0) if other <= 0] if value >= -LARGEST_AXIS_OR_MODE else []
    # This is the largest value that the tensors' sizes allow, or None if no size bounds the argument.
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
    """Yield the call with NaN for a float, if that makes the reference's whole result NaN.

    A bound is left out. A kernel may compare with it, or take a maximum, and those rightly treat NaN differently.
    """
    variant = _with_argument(base, path, math.nan)
    answer = call.runner.reference_answer(variant)
    # `with_nan` has the names of the outputs that hold a NaN.
    if answer is None or not answer.outputs or answer.form.outputs_with_nan != answer.outputs.keys():
        return
    if all(np.isnan(array).all() for array in answer.outputs.values()) and not _is_bound(call, base, path):
        # A NaN from the reference usually makes an attempt invalid. `where_nan_is_valid` permits it here.
        yield VariantToTry(variant, f"{name_of_argument(base.record, path)} = nan", where_nan_is_valid="anywhere")


def _is_bound(call: StressedCall, base: Variant, path: NodePath) -> bool:
    """Return whether a float is a bound, as those of `clamp` are: once it is far enough out, it changes nothing."""
    for far in _FAR_VALUES:
        answer = call.runner.valid_reference_answer(_with_argument(base, path, far))
        further = call.runner.reference_answer(_with_argument(base, path, 2 * far)) if answer else None
        if answer and further and further.has_same_values(answer):
            return True
    return False
