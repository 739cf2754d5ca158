"""The family `memory`: reads and writes just outside the arguments, and outside the buffers that the kernel allocates.

A `StressedCall` is a recorded call with what is known about it, and its `base` is a small version of that call. A
variant is a copy of the call with other sizes or values. A *fence* is memory that no process may touch, so that a stray
access crashes. A `VariantToTry` is a derived call. Once it has been yielded, it has its verdict. `call.dimensions`
are the sets of sizes that can change together. `call.valid_inputs` knows which inputs hold indices. `call.runner.setup`
says how the case is run.

A *family* is one kind of change that `optrace stress` tries. `NothingToTry` gives the reason why there is nothing to
try. `FencedArgument` calls the kernel with a fence beside one input, and `FencedAllocations` with one beside each
buffer that it allocates. Either can be an attempt's `procedure`, which is what makes the call. `is_on_cpu` means that
the tensors are in the CPU's memory.
"""

from collections.abc import Iterator
from dataclasses import replace

from numpy.random import Generator

from optrace.diagnose.stress.attempt import Attempts, NothingToTry, VariantToTry
from optrace.diagnose.stress.jobs.fences import BufferEnd, FencedAllocations, FencedArgument
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.variants.variant import Variant
from optrace.runtime.memory import ALIGNMENT

_MOST_INPUTS = 8
# Lengths that leave a kernel's last block partly filled, and ones at which a buffer ends at a fence and stays aligned.
_LENGTHS = ((37, 19, 13, 7, 5, 3), (48, 16), (1,), (133, 67, 3))
_PLACES: dict[BufferEnd, str] = {"end": "past the end", "start": "before the start"}


def attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield the call with a fence beside each of its buffers."""
    if not call.runner.setup.framework_has_strides:
        raise NothingToTry("its framework shows no addresses")
    if call.runner.job_runner.options.compile:  # The plan has the user's options.
        raise NothingToTry("it does not work with --compile")
    yield from _fenced_attempts(call, call.small_variant)
    for variant in _other_variants(call, generator):
        plain = VariantToTry(variant)
        verdict = call.judge(plain)
        # The kernel wrote outside its tensors, or crashed, even without a fence.
        if verdict.cause in ("overrun", "signal"):
            yield plain
        elif verdict.status in ("pass", "ran", "fail"):  # With "ran", its results could not be compared.
            yield from _fenced_attempts(call, variant)
    yield from _with_extreme_indices(call, generator)


def _other_variants(call: StressedCall, generator: Generator) -> Iterator[Variant]:
    """Yield the call at other sizes. A dimension's `recorded` is its old length, and `rounded` gives a valid one."""
    by_length = sorted(call.dimensions, key=lambda dimension: -dimension.recorded_length)
    choices = [
        {dim: lengths[min(number, len(lengths) - 1)] for number, dim in enumerate(by_length)} for lengths in _LENGTHS
    ]
    choices += [{dimension: length} for length in (5, 21) for dimension in by_length]
    for lengths in choices if by_length else ():
        rounded = {dimension: dimension.round_up_length(length) for dimension, length in lengths.items()}
        if variant := call.variant_with_lengths(rounded, generator):
            yield variant


def _with_extreme_indices(call: StressedCall, generator: Generator) -> Attempts:
    """Yield fenced attempts whose indices take their lowest and their highest valid values."""
    valid_inputs = call.valid_inputs
    # `why_values_are_fixed` is empty, or says why the call's sizes and values cannot be changed.
    if valid_inputs.indices and not call.why_values_are_fixed:
        variant = valid_inputs.with_new_indices(
            call.small_variant, generator, dict.fromkeys(valid_inputs.indices, "both ends")
        )
        if variant and call.passes(variant):
            yield from _fenced_attempts(call, variant)


def _fenced_attempts(call: StressedCall, variant: Variant) -> Attempts:
    """Yield a variant with a fence at each end of each input, and of the buffers that the kernel allocates."""
    names = [name for name, shape in variant.shapes.items() if 0 not in shape][:_MOST_INPUTS]
    for end, place in _PLACES.items():
        for name in names if call.runner.setup.is_on_cpu else ():
            description = f"a fence to show that it reads or writes {place} of {name}"
            attempt = VariantToTry(variant, description, FencedArgument(name, end), uses_protected_memory=True)
            yield attempt
            tensor = variant.tensors[name]
            # If the tensor does not end on an aligned address, the padding before the fence could hide a stray read.
            # `extent[1]` is the end of the bytes that the tensor spans, counted from its `offset`.
            if end == "end" and attempt.has_passed and (tensor.offset + tensor.relative_byte_range[1]) % ALIGNMENT:
                # `drops_alignment` leaves out that padding.
                yield _without_gap(call, attempt, FencedArgument(name, end, drops_alignment=True))
        description = f"a fence to show that it reads or writes {place} of a buffer that it allocates"
        yield VariantToTry(variant, description, FencedAllocations(end), uses_protected_memory=True)


def _without_gap(call: StressedCall, attempt: VariantToTry, tight: FencedArgument) -> VariantToTry | None:
    """Return the attempt with its tensor right at the fence, unless the kernel needs it aligned."""
    # With `is_protected=False` the fence may be touched, which shows whether the lost alignment alone upsets the
    # kernel.
    control = replace(attempt, procedure=replace(tight, is_protected=False))
    return replace(attempt, procedure=tight) if call.judge(control).passed else None
