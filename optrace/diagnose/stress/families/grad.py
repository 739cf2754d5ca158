"""The stress test `grad`: the backward pass, with unusual incoming gradients and at other sizes, layouts and values.

The *incoming* gradient is the one that is sent into a result, to start the backward pass. A *variant* is a copy of a
recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant to judge the kernel on. A
generator of attempts yields None after a step that gave no attempt, so that other generators get a turn.

`call` is the recorded call with what is known about it, such as which inputs are valid. `call.small_variant` is a small
variant on which the kernel passes. Here it is called `base`, since the attempts are derived from it.
"""

from numpy.random import Generator

from optrace.diagnose.stress.attempt import Attempts, NothingToTry, VariantToTry, round_robin
from optrace.diagnose.stress.families import sizes
from optrace.diagnose.stress.families.layout import layout_attempts
from optrace.diagnose.stress.families.values import (
    FRESH_VALUES,
    LARGE_VALUES,
    LARGER_VALUES,
    float_attempts,
    index_attempts,
)
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.variants.variant import Variant
from optrace.replay.gradients.incoming import INCOMING_LAYOUTS, IncomingLayout, with_incoming_layout


def attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield calls whose gradients are judged too."""
    runner, base = call.runner, call.small_variant
    if not runner.setup.needs_gradients:  # No gradients are wanted, so nothing is missing from the test.
        raise NothingToTry("the recorded call needed no gradients; --grad asks for them")
    if not (runner.job_runner.options.requires_gradients or runner.has_backward_pass(base)):
        # Gradients are wanted and cannot be tested, so the run fails under `--strict`.
        raise NothingToTry("the kernel gives no gradients; --grad insists on them", fails_strict_mode=True)
    if runner.has_reference:
        yield VariantToTry(base, checks_gradients=True)
    # These are ways to lay the incoming gradient out in memory. They need a framework whose tensors have strides.
    for layout in INCOMING_LAYOUTS if runner.setup.framework_has_strides else ():
        description = "" if layout == "contiguous" else f"an incoming gradient that is {layout}"
        yield VariantToTry(_with_incoming_layout(base, layout), description, checks_gradients=True)
    if not call.why_values_are_fixed:
        for attempt in round_robin(_forward_attempts(call, generator)):
            if attempt:
                attempt.checks_gradients = True
            yield attempt


def _with_incoming_layout(variant: Variant, layout: IncomingLayout) -> Variant:
    """Return the variant whose case asks for an incoming gradient with this layout in memory."""
    return variant.with_record(with_incoming_layout(variant.source_case, layout).record)


def _forward_attempts(call: StressedCall, generator: Generator) -> list[Attempts]:
    """Return sources of attempts with other values, sizes and layouts, taken from the tests of the forward pass.

    Inputs with zeros or equal elements are left out, since an op such as `max` has several valid gradients there.
    """
    base = call.small_variant
    # These are random floats of the recorded magnitude, of about 10, and of about 100.
    patterns = (FRESH_VALUES, LARGER_VALUES, LARGE_VALUES)
    sources = [float_attempts(call, base, patterns, generator), index_attempts(call, base, generator)]
    # These are the sets of sizes that can change.
    if call.dimensions:
        sources.append(sizes.attempts(call, generator))
    if call.runner.setup.framework_has_strides:
        layouts = layout_attempts(call, base)
        sources.append(attempt for attempt in layouts if attempt and not _is_unfit_for_gradients(attempt.variant, base))
    return sources


def _is_unfit_for_gradients(variant: Variant, base: Variant) -> bool:
    """Return whether a new layout makes elements equal, or spans so much memory that a gradient could not copy it."""
    changed = [tensor for name, tensor in variant.tensors.items() if tensor != base.tensors[name]]
    # `relative_byte_range[1]` is the end of the bytes that a tensor spans. `group` is set if the tensor shares its
    # memory with another.
    is_huge = any(tensor.relative_byte_range[1] > 64 * tensor.nbytes for tensor in changed)
    return is_huge or any(tensor.group or 0 in tensor.element_strides for tensor in changed)
