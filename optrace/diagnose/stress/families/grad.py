"""The family `grad`: the backward pass, with unusual incoming gradients and at other sizes, layouts and values.

A `StressedCall` is a recorded call with what is known about it, and its `base` is a small version of that call. A
variant is a copy of the call with other sizes, layouts or values. The *incoming* gradient is the one that is sent into
a result. A `VariantToTry` is a variant to judge, with words for what is special about it. `call.runner` runs
variants, and its `setup` says how the case is run. `call.dimensions` are the sets of sizes that can change together.
The `options` has the user's options.

A *family* is one kind of change that `optrace stress` tries. `NothingToTry` gives the reason why there is nothing to
try. A None among the attempts stands for work that gave no attempt. `round_robin` takes one attempt from each source,
round after round.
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
        # Here gradients are wanted and go untested. `fails_strict_mode` marks such a gap in the test, which `--strict`
        # fails.
        raise NothingToTry("the kernel gives no gradients; --grad insists on them", fails_strict_mode=True)
    if runner.has_reference:
        yield VariantToTry(base, checks_gradients=True)
    # These are ways to lay the incoming gradient out in memory. They need a framework whose tensors have strides.
    for layout in INCOMING_LAYOUTS if runner.setup.framework_has_strides else ():
        description = "" if layout == "contiguous" else f"an incoming gradient that is {layout}"
        yield VariantToTry(_with_incoming_layout(base, layout), description, checks_gradients=True)
    # `why_values_are_fixed` is empty, or says why the call's sizes and values cannot be changed.
    if not call.why_values_are_fixed:
        for attempt in round_robin(_forward_attempts(call, generator)):
            if attempt:
                attempt.checks_gradients = True
            yield attempt


def _with_incoming_layout(variant: Variant, layout: IncomingLayout) -> Variant:
    """Return the variant with this layout written into its case, of which `source_case` is the unchanged form."""
    return variant.with_record(with_incoming_layout(variant.source_case, layout).record)


def _forward_attempts(call: StressedCall, generator: Generator) -> list[Attempts]:
    """Return the other families' attempts, but none with zeros or equal values, which may have several gradients."""
    base = call.small_variant
    # These are random floats of the recorded magnitude, of about 10, and of about 100.
    patterns = (FRESH_VALUES, LARGER_VALUES, LARGE_VALUES)
    sources = [float_attempts(call, base, patterns, generator), index_attempts(call, base, generator)]
    if call.dimensions:
        sources.append(sizes.attempts(call, generator))
    if call.runner.setup.framework_has_strides:
        layouts = layout_attempts(call, base)
        sources.append(attempt for attempt in layouts if attempt and not _has_equal_elements(attempt.variant, base))
    return sources


def _has_equal_elements(variant: Variant, base: Variant) -> bool:
    """Return whether a new layout makes elements equal, or is too large for a gradient to have too."""
    changed = [tensor for name, tensor in variant.tensors.items() if tensor != base.tensors[name]]
    # `extent[1]` is the end of the bytes that a tensor spans. `group` is set if it shares memory with another.
    is_huge = any(tensor.relative_byte_range[1] > 64 * tensor.nbytes for tensor in changed)
    return is_huge or any(tensor.group or 0 in tensor.element_strides for tensor in changed)
