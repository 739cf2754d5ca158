"""Asking the reference about a call's indices: what they point into, and whether they may repeat.

A variant is a copy of the call with other sizes or values. `ValidIndices` say what the op may rely on in one input of
indices. A *bound* is a size, or a `product` of sizes, that the indices stay within. A *tie* is a set of sizes that have
to change together. `segmented_sizes` lists the sizes at which offsets end, or to which counts add up.

A `VariantRunner` runs variants on the reference. Its `reference_answer` returns None if the reference refuses one. Its
`valid_reference_answer` also does so if the answer is not finite, or has other dtypes or ranks than the recorded one.
"""

import numpy as np

from optrace.diagnose.stress.jobs.asking import ReferenceAnswer
from optrace.diagnose.stress.valid_inputs.indices import ValidIndices
from optrace.diagnose.stress.variant_runner import VariantRunner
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
