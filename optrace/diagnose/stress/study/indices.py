"""Asking the reference what a call's integer inputs mean: whether they are indices, and what they point into.

A *variant* is a copy of a recorded call with other sizes, layouts or values. The *reference* is the trusted function
with which the kernel is compared. A `ValidIndices` holds what is known about one integer input. Its `bounds` are the
sizes, or products of sizes, that the integers may have to stay within.

`runner.reference_answer` returns None if the reference refuses a variant. `runner.valid_reference_answer` also returns
None if the answer is not finite, or has other dtypes or ranks than the answer to the recorded call.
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
    """Find out which size the indices point into, and drop the other bounds from `indices`.

    A size n is confirmed if the reference accepts the index n - 1, and refuses the index n.
    """

    def accepts(index: int) -> bool:
        return runner.reference_answer(_with_first_index(recorded, indices.name, index)) is not None

    # An inclusive bound is one that the integers may equal, so it is no bound on indices.
    lengths = {bound.product.value_in(recorded.sizes) for bound in indices.bounds if not bound.is_inclusive}
    # Integers that split a size into segments, as offsets and counts do, are no indices either.
    for length in [] if indices.segmented_sizes else sorted(lengths)[:_MOST_BOUNDS_TRIED]:
        if length > np.iinfo(recorded.values[indices.name].dtype).max or accepts(length):
            continue
        if accepts(length - 1):
            indices.bounds = [bound for bound in indices.bounds if bound.product.value_in(recorded.sizes) == length]
            indices.is_bound_confirmed = True
        return


def is_plain_arithmetic(name: str, recorded: Variant, runner: VariantRunner) -> bool:
    """Return whether the op only computes with this integer input, which then holds no indices, counts or lengths.

    That is taken to be so if the op has no floats, and if ever larger integers give ever different results of the same
    shapes.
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
    """Look for a negative index that the reference takes to mean "no element", and note it in `indices`.

    This is for inputs whose recorded values have no such index. The reference must refuse an index that is too large.
    It must accept the negative one, and must not simply count it from the end of the axis.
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
    # An argument such as `ignore_index=-100` may name the index.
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
