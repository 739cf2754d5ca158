"""Asking the reference about a call's indices: what they point into, and whether they may repeat.

A variant is a copy of the call with other sizes or values. `ValidIndices` say what the op may rely on in one input of
indices. A *bound* is a size, or a `product` of sizes, that the indices stay within. A *tie* is a set of sizes that have
to change together. `segmented_sizes` lists the sizes at which offsets end, or to which counts add up.

A `VariantRunner` runs variants on the reference. Its `reference_answer` returns None if the reference refuses one. Its
`valid_reference_answer` also does so if the answer is not finite, or has other dtypes or ranks than the recorded one.
"""

from collections.abc import Sequence
from itertools import chain, combinations

import numpy as np

from optrace.diagnose.stress.jobs.asking import ReferenceAnswer
from optrace.diagnose.stress.valid_inputs.arrays import are_close
from optrace.diagnose.stress.valid_inputs.call import ValidInputs
from optrace.diagnose.stress.valid_inputs.indices import ValidIndices
from optrace.diagnose.stress.variant_runner import VariantRunner
from optrace.diagnose.variants.sizes import TensorAxis
from optrace.diagnose.variants.ties import TiedSizes
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES

_MOST_BOUNDS_TRIED = 4
_USUAL_PADDING_INDICES = (-1, -100)


def confirm_bound(indices: ValidIndices, recorded: Variant, runner: VariantRunner) -> None:
    """Keep only the true bound in `indices`, which is one whose last index the reference takes, and no later one."""

    def accepts(index: int) -> bool:
        return runner.reference_answer(_with_first_index(recorded, indices.name, index)) is not None

    lengths = {bound.product.value_in(recorded.sizes) for bound in indices.bounds if not bound.is_inclusive}
    for length in [] if indices.segmented_sizes else sorted(lengths)[:_MOST_BOUNDS_TRIED]:
        if length > np.iinfo(recorded.values[indices.name].dtype).max or accepts(length):
            continue
        if accepts(length - 1):
            indices.bounds = [bound for bound in indices.bounds if bound.product.value_in(recorded.sizes) == length]
            indices.is_bound_confirmed = True
        return


def is_plain_arithmetic(name: str, recorded: Variant, runner: VariantRunner) -> bool:
    """Return whether the integers of an op without floats are just numbers, and no indices, counts or lengths.

    The results then keep their shapes, and go on changing, however large the integers get.
    """
    values = recorded.values[name]
    if values.itemsize < 4 or any(
        DTYPES[tensor.dtype].is_float_or_complex for _, tensor in recorded.record.all_tensors
    ):
        return False
    beyond_all_sizes = recorded.element_count + max(recorded.sizes.values(), default=0) + 1000
    answers: list[ReferenceAnswer] = []
    for times in range(3):
        answer = runner.valid_reference_answer(
            recorded.with_values({name: values + values.dtype.type(times * beyond_all_sizes)})
        )
        if answer is None or any(
            answer.has_same_values(earlier) or answer.shapes != earlier.shapes for earlier in answers
        ):
            return False
        answers.append(answer)
    return True


def find_padding_index(indices: ValidIndices, variant: Variant, runner: VariantRunner) -> None:
    """Note a negative index that stands for "none", if the reference has code for one although none was recorded.

    Such a reference takes that index, refuses one that is too large, and does not just count it from the end.
    """
    if (
        indices.padding_index
        or indices.is_sorted
        or indices.is_permutation
        or not indices.is_bound_confirmed
        or variant.values[indices.name].dtype.kind != "i"
    ):
        return
    length = indices.largest_in(variant) + 1
    # `integer_arguments` has the integer arguments that are not derived from a size.
    negative_arguments = [value for value in variant.integer_arguments.values() if value < 0]
    for padding_index in dict.fromkeys([*negative_arguments, *_USUAL_PADDING_INDICES]):
        answer = runner.valid_reference_answer(_with_first_index(variant, indices.name, padding_index))
        if answer is None:
            continue
        from_end = runner.reference_answer(_with_first_index(variant, indices.name, padding_index % length))
        if from_end is not None and not from_end.has_same_values(answer):
            indices.padding_index = padding_index
            return


def _with_first_index(variant: Variant, name: str, index: int) -> Variant:
    values = variant.values[name].copy()
    values.flat[0] = index
    return variant.with_values({name: values})


def learn_repeats(
    valid_inputs: ValidInputs, variant: Variant, ties: Sequence[TiedSizes], runner: VariantRunner
) -> None:
    """Note which indices may repeat, and mark those that may depend on each other as unchangeable.

    `variant` has random floats.
    """
    for name, indices in valid_inputs.indices.items():
        # `never_repeats` says that the recorded calls evidently avoid repeats, whatever the reference would allow.
        if not (indices.segmented_sizes or indices.never_repeats):
            indices.may_repeat = _has_one_answer_with_equal_indices([name], variant, ties, runner)
    for pair in valid_inputs.related_index_tensors():
        first, second = (valid_inputs.indices[name] for name in pair)
        if not (first.is_bound_confirmed or second.is_bound_confirmed):  # They may be starts and ends.
            valid_inputs.unchangeable_inputs.update(pair)
        elif not (
            first.segmented_sizes
            or second.segmented_sizes
            or _has_one_answer_with_equal_indices(pair, variant, ties, runner)
        ):
            # They may be the coordinates of places that are written. If one input had no repeats, no place
            # was written twice, so that input must stay without repeats.
            first.may_repeat &= not first.was_recorded_distinct
            second.may_repeat &= not second.was_recorded_distinct
            if not (first.was_recorded_distinct or second.was_recorded_distinct):
                valid_inputs.unchangeable_inputs.update(pair)


def _has_one_answer_with_equal_indices(
    names: Sequence[str], variant: Variant, ties: Sequence[TiedSizes], runner: VariantRunner
) -> bool:
    """Return whether the reference's result does not depend on the order of things that have the same index.

    A gather or a sum does not. A write does, since the last one stays.
    """
    equal = variant.with_values(
        {name: np.full_like(variant.values[name], variant.values[name].max()) for name in names}
    )
    answer = runner.reference_answer(equal)
    if answer is None:
        return False
    shape = variant.shapes[names[0]]
    for axis in (TensorAxis(names[0], dim) for dim, length in enumerate(shape) if length > 1):
        same_length = tuple(size for size, value in variant.sizes.items() if value == shape[axis.dim])
        equal_sizes = next((tie.equal_sizes for tie in ties if axis in tie.equal_sizes), same_length)
        reversed_answer = runner.reference_answer(_reversed_along(equal, equal_sizes))
        if reversed_answer is None or not _is_same_but_for_order(answer, reversed_answer, shape[axis.dim]):
            return False
    return max(shape, default=1) > 1


def _reversed_along(variant: Variant, sizes: Sequence[object]) -> Variant:
    for size in sizes:
        if isinstance(size, TensorAxis) and size.tensor in variant.values:
            variant = variant.with_values({size.tensor: np.flip(variant.values[size.tensor], size.dim)})
    return variant


def _is_same_but_for_order(first: ReferenceAnswer, second: ReferenceAnswer, length: int) -> bool:
    """Return whether each output is the same in both answers, or is reversed along some axes of this length."""
    if first.outputs.keys() != second.outputs.keys():
        return False
    for name, array in first.outputs.items():
        axes = [dim for dim, size in enumerate(array.shape) if size == length]
        choices = chain.from_iterable(combinations(axes, count) for count in range(len(axes) + 1))
        if not any(are_close(np.flip(array, choice), second.outputs[name]) for choice in choices):
            return False
    return True
