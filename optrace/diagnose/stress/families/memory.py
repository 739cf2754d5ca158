"""The stress test `memory`: reads and writes just outside the arguments, and outside buffers that a kernel allocates.

A *fence* is memory that no process may touch, so that a stray access crashes. `FencedArgument` calls the kernel with a
fence beside one input, and `FencedAllocations` with a fence beside each buffer that the kernel allocates.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on, and its `procedure` makes the call. When a generator is resumed after yielding an attempt, that
attempt has its verdict. `call` is the recorded call with what is known about it, such as which inputs are valid.
`call.small_variant` is a small variant on which the kernel passes.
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
# Each tuple has the lengths for one variant, from its longest dimension down. Odd lengths leave a kernel's last block
# partly filled. With multiples of 16, a buffer can end right at a fence and still be aligned.
_LENGTHS = ((37, 19, 13, 7, 5, 3), (48, 16), (1,), (133, 67, 3))
_PLACES: dict[BufferEnd, str] = {"end": "past the end", "start": "before the start"}


def attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield the call with a fence beside each of its buffers."""
    if not call.runner.setup.framework_has_strides:
        raise NothingToTry("its framework shows no addresses")
    if call.runner.job_runner.options.compile:
        raise NothingToTry("it does not work with --compile")
    yield from _fenced_attempts(call, call.small_variant)
    for variant in _other_variants(call, generator):
        unfenced = VariantToTry(variant)
        verdict = call.judge(unfenced)
        # The kernel wrote outside its tensors, or crashed, even without a fence.
        if verdict.cause in ("overrun", "signal"):
            yield unfenced
        elif verdict.status in ("pass", "ran", "fail"):  # With "ran", its results could not be compared.
            yield from _fenced_attempts(call, variant)
    yield from _with_extreme_indices(call, generator)


def _other_variants(call: StressedCall, generator: Generator) -> Iterator[Variant]:
    """Yield the call at other sizes. A dimension is a set of sizes that change together, and share one length."""
    by_length = sorted(call.dimensions, key=lambda dimension: -dimension.recorded_length)
    choices = [
        {dimension: lengths[min(number, len(lengths) - 1)] for number, dimension in enumerate(by_length)}
        for lengths in _LENGTHS
    ]
    choices += [{dimension: length} for length in (5, 21) for dimension in by_length]
    for lengths in choices if by_length else ():
        rounded = {dimension: dimension.round_up_length(length) for dimension, length in lengths.items()}
        if variant := call.variant_with_lengths(rounded, generator):
            yield variant


def _with_extreme_indices(call: StressedCall, generator: Generator) -> Attempts:
    """Yield fenced attempts whose indices take their lowest and their highest valid values."""
    valid_inputs = call.valid_inputs
    if valid_inputs.indices and not call.why_values_are_fixed:
        variant = valid_inputs.with_new_indices(
            call.small_variant, generator, styles=dict.fromkeys(valid_inputs.indices, "both ends")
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
            # If the tensor does not end on an aligned address, a gap is left before the fence, which could hide a stray
            # read. `relative_byte_range[1]` is the end of the bytes that the tensor spans, counted from its `offset`.
            if end == "end" and attempt.has_passed and (tensor.offset + tensor.relative_byte_range[1]) % ALIGNMENT:
                # `drops_alignment` closes that gap.
                yield _without_gap(call, attempt, FencedArgument(name, end, drops_alignment=True))
        description = f"a fence to show that it reads or writes {place} of a buffer that it allocates"
        yield VariantToTry(variant, description, FencedAllocations(end), uses_protected_memory=True)


def _without_gap(call: StressedCall, attempt: VariantToTry, without_alignment: FencedArgument) -> VariantToTry | None:
    """Return the attempt with its tensor right at the fence, or None if the kernel needs that tensor aligned."""
    # With `is_protected=False` the fence may be touched. This shows whether the lost alignment alone makes the kernel
    # fail.
    control = replace(attempt, procedure=replace(without_alignment, is_protected=False))
    return replace(attempt, procedure=without_alignment) if call.judge(control).passed else None
