"""Asking the reference whether an op may write its result over one of its inputs, as in `add(x, y, out=x)`.

A variant is a copy of a recorded call with other layouts or values. A `VariantRunner` runs variants on the reference.
"""

from itertools import product

import numpy as np

from optrace.diagnose.stress.valid_inputs.arrays import are_close, as_double, root_mean_square
from optrace.diagnose.stress.variant_runner import VariantRunner
from optrace.diagnose.variants.variant import Variant


def may_write_over(runner: VariantRunner, apart: Variant, together: Variant, read: str, written: str) -> bool:
    """Return whether the inputs `read` and `written` may be one tensor, as they are in `together` and not in `apart`.

    The op must work element by element, and the reference must give the same results for both variants.
    """
    # `reference_answer` returns None if the reference refuses. `changed` has the inputs that it wrote. `outputs` adds
    # its results.
    expected, joined = runner.reference_answer(apart), runner.reference_answer(together)
    if expected is None or joined is None or written not in expected.written_inputs:
        return False
    if not all(
        name in joined.outputs and are_close(array, joined.outputs[name]) for name, array in expected.outputs.items()
    ):
        return False
    size = apart.values[read].size
    names = [name for name in (read, written) if name in apart.values]
    for name, position in product(names, {1 % size, 2 * size // 3}):  # A transpose or a reversal moves one of these.
        answer = runner.reference_answer(_with_one_element_changed(apart, name, position))
        if answer is None or written not in answer.written_inputs:
            return False
        moved = np.flatnonzero(answer.written_inputs[written] != expected.written_inputs[written]).tolist()
        if moved != [position] and (moved or name == read):
            return False
    return True


def _with_one_element_changed(variant: Variant, name: str, position: int) -> Variant:
    values = variant.values[name].copy()
    values.flat[position] = abs(as_double(values).flat[position]) + root_mean_square(values)
    return variant.with_values({name: values})
