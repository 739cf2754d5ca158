"""Asking the reference whether an op may write its result over one of its inputs, as in `add(x, y, out=x)`.

A *variant* is a copy of a recorded call with other sizes, layouts or values. The *reference* is the trusted function
with which the kernel is compared.
"""

from itertools import product

import numpy as np

from optrace.diagnose.stress.valid_inputs.arrays import are_close, as_double, root_mean_square
from optrace.diagnose.stress.variant_runner import VariantRunner
from optrace.diagnose.variants.variant import Variant


def may_write_over(runner: VariantRunner, apart: Variant, together: Variant, read: str, written: str) -> bool:
    """Return whether the op may be given one tensor both as its input `read` and as its output `written`.

    They are one tensor in the variant `together`, and two tensors in `apart`. The op must work element by element, and
    the reference must give the same results for both variants.
    """
    # An answer is None if the reference refuses the variant. Its `outputs` are its results and the inputs that it
    # wrote.
    expected, answer_if_together = runner.reference_answer(apart), runner.reference_answer(together)
    if expected is None or answer_if_together is None or written not in expected.written_inputs:
        return False
    if not all(
        name in answer_if_together.outputs and are_close(array, answer_if_together.outputs[name])
        for name, array in expected.outputs.items()
    ):
        return False
    size = apart.values[read].size
    names = [name for name in (read, written) if name in apart.values]
    # In an op that works element by element, changing one element of an input changes only the same element of the
    # output. Two positions are tested, since a transpose or a reversal moves at least one of them.
    for name, position in product(names, {1 % size, 2 * size // 3}):
        answer = runner.reference_answer(_with_one_element_changed(apart, name, position))
        if answer is None or written not in answer.written_inputs:
            return False
        changed_positions = np.flatnonzero(answer.written_inputs[written] != expected.written_inputs[written]).tolist()
        if changed_positions != [position] and (changed_positions or name == read):
            return False
    return True


def _with_one_element_changed(variant: Variant, name: str, position: int) -> Variant:
    values = variant.values[name].copy()
    values.flat[position] = abs(as_double(values).flat[position]) + root_mean_square(values)
    return variant.with_values({name: values})
