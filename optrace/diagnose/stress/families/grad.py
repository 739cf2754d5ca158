"""The family `grad`: the backward pass, with unusual incoming gradients and at other sizes, layouts and values.

A `StressedCall` is a recorded call with what is known about it, and its `base` is a small version of that call. A
variant is a copy of the call with other sizes, layouts or values. The *incoming* gradient is the one that is sent into
a result. A `VariantToTry` is a variant to judge, with words for what is special about it. `subject.prober` runs
variants, and its `setup` says how the case is run. `subject.dimensions` are the sets of sizes that can change together.
The `options` has the user's options.

A *family* is one kind of change that `optrace stress` tries. `NothingToTry` gives the reason why there is nothing to
try. A None among the attempts stands for work that gave no attempt. `in_turn` takes one attempt from each source, round
after round.
"""

from numpy.random import Generator

from optrace.diagnose.stress.attempt import Attempts, NothingToTry, VariantToTry, in_turn
from optrace.diagnose.stress.families import sizes
from optrace.diagnose.stress.families.layout import layout_attempts
from optrace.diagnose.stress.families.values import (
    FRESH_VALUES,
    LARGE_VALUES,
    LARGER_VALUES,
    float_attempts,
    index_attempts,
)
from optrace.diagnose.stress.subject import StressedCall
from optrace.diagnose.variants.variant import Variant
from optrace.replay.gradients.incoming import INCOMING_LAYOUTS, IncomingLayout, with_incoming_layout


def attempts(subject: StressedCall, generator: Generator) -> Attempts:
    """Yield calls whose gradients are judged too."""
    prober, base = subject.prober, subject.base
    if not prober.setup.needs_gradients:  # No gradients are wanted, so nothing is missing from the test.
        raise NothingToTry("the recorded call needed no gradients; --grad asks for them")
    if not (prober.runner.options.grad or prober.has_backward_pass(base)):
        # Here gradients are wanted and go untested. `is_gap` marks such a gap in the test, which `--strict` fails.
        raise NothingToTry("the kernel gives no gradients; --grad insists on them", is_gap=True)
    if prober.has_reference:
        yield VariantToTry(base, checks_gradients=True)
    # These are ways to lay the incoming gradient out in memory. They need a framework whose tensors have strides.
    for layout in INCOMING_LAYOUTS if prober.setup.has_strides else ():
        need = "" if layout == "contiguous" else f"an incoming gradient that is {layout}"
        yield VariantToTry(_with_incoming_layout(base, layout), need, checks_gradients=True)
    # `why_fixed` is empty, or says why the call's sizes and values cannot be changed.
    if not subject.why_fixed:
        for attempt in in_turn(_forward_attempts(subject, generator)):
            if attempt:
                attempt.checks_gradients = True
            yield attempt


def _with_incoming_layout(variant: Variant, layout: IncomingLayout) -> Variant:
    """Return the variant with this layout written into its case, of which `original` is the unchanged form."""
    return variant.with_record(with_incoming_layout(variant.original, layout).record)


def _forward_attempts(subject: StressedCall, generator: Generator) -> list[Attempts]:
    """Return the other families' attempts, but none with zeros or equal values, which may have several gradients."""
    base = subject.base
    # These are random floats of the recorded magnitude, of about 10, and of about 100.
    patterns = (FRESH_VALUES, LARGER_VALUES, LARGE_VALUES)
    sources = [float_attempts(subject, base, patterns, generator), index_attempts(subject, base, generator)]
    if subject.dimensions:
        sources.append(sizes.attempts(subject, generator))
    if subject.prober.setup.has_strides:
        layouts = layout_attempts(subject, base)
        sources.append(attempt for attempt in layouts if attempt and not _has_equal_elements(attempt.variant, base))
    return sources


def _has_equal_elements(variant: Variant, base: Variant) -> bool:
    """Return whether a new layout makes elements equal, or is too large for a gradient to have too."""
    changed = [tensor for name, tensor in variant.tensors.items() if tensor != base.tensors[name]]
    # `extent[1]` is the end of the bytes that a tensor spans. `group` is set if it shares memory with another.
    is_huge = any(tensor.relative_byte_range[1] > 64 * tensor.nbytes for tensor in changed)
    return is_huge or any(tensor.group or 0 in tensor.element_strides for tensor in changed)
