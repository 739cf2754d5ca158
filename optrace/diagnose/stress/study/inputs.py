"""Studying a recorded call: asking its reference which inputs matter, and which sizes can change.

The result is a `StressedCall`: the call with all that was learnt about it. Its `base` is a small variant that passes,
and each of its `dimensions` is a *tie*, a set of sizes that change together. A variant is a copy of the call with other
sizes or values. Its *habits* are what the op may rely on in its inputs. A `VariantRunner` runs variants on the
reference or on the kernel.

An input or an argument is *ignored* if the reference's result does not depend on it. The kernel may still depend on
it, as on saved statistics that the reference computes again. The reference then cannot tell when it is out of date.
An *attempt* is one derived call, or one sequence of calls, on which the kernel is judged.
`valid_reference_answer` returns the reference's answer only if it is finite, and has the recorded dtypes and ranks.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from optrace.diagnose.stress.attempt import VariantToTry
from optrace.diagnose.stress.jobs.asking import ReferenceAnswer
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.stress.study.dimensions import SMALL_CALL, DimensionFinder, small_lengths_for
from optrace.diagnose.stress.study.indices import confirm_bound, find_padding_index, is_plain_arithmetic
from optrace.diagnose.stress.study.repeats import RepeatStudy
from optrace.diagnose.stress.valid_inputs.arrays import shuffled
from optrace.diagnose.stress.valid_inputs.call import ValidInputs
from optrace.diagnose.stress.variant_runner import VariantRunner
from optrace.diagnose.variants.sizes import IntArgumentPath, TensorAxis
from optrace.diagnose.variants.variant import Variant
from optrace.store.case import Case

_MOST_PROBED = 32  # inputs, and integer arguments


def study_call(runner: VariantRunner, cases: Sequence[Case], with_sizes: bool = True) -> StressedCall:
    """Return the subject for the prober's call, which is one of the op's `cases`.

    Without `with_sizes`, the subject has no dimensions, and no other shape is run.
    """
    case = runner.case
    # The setup's record also says how to generate valid inputs. The outcome is what the recorded call returned.
    record = replace(runner.setup.record, outcome=case.record.outcome)
    recorded = Variant.from_case(dataclasses.replace(case, record=record), runner.setup.needs_output_buffers)
    call = StressedCall(runner, ValidInputs(recorded, cases), small_variant=recorded)
    if runner.has_reference:
        _study_with_reference(call, with_sizes, np.random.default_rng(0))
    else:
        # This says why the call's sizes and values cannot be changed.
        call.why_values_are_fixed = "it needs a --ref"
    return call


def _study_with_reference(call: StressedCall, with_sizes: bool, generator: Generator) -> None:
    runner, valid_inputs = call.runner, call.valid_inputs
    first_input = next(iter(valid_inputs.recorded_call.values), "")
    # `non_index_integers` are integer inputs that are no indices. Plain numbers are ones that the op only computes
    # with.
    is_unordered = first_input in valid_inputs.indices and not valid_inputs.indices[first_input].is_sorted
    if (is_unordered or first_input in valid_inputs.non_index_integers) and is_plain_arithmetic(
        first_input, valid_inputs.recorded_call, runner
    ):
        valid_inputs.note_arithmetic_integers(first_input)
    # Find out which size each input of indices points into.
    for indices in valid_inputs.indices.values():
        confirm_bound(indices, valid_inputs.recorded_call, runner)
    finder = DimensionFinder(valid_inputs, runner) if with_sizes else None
    small = finder.small if finder else valid_inputs.recorded_call
    # Zeros would hide what the result depends on.
    sample = valid_inputs.with_fresh_floats(small, generator)
    answer = runner.valid_reference_answer(sample)
    if answer is None:
        sample, answer = small, runner.reference_answer(small)
    if answer and not valid_inputs.recorded_call.record.random:
        call.ints_ignored_by_reference = set(_find_ignored_ints(sample, answer, runner))
        call.ignored_inputs = set(_find_ignored_inputs(sample, answer, call, generator))
    valid_inputs.note_ignored(call.ints_ignored_by_reference)
    _protect_ignored_inputs(call, generator)
    if call.why_values_are_fixed:
        return
    call.dimensions = finder.find(call.ignored_inputs, call.ints_ignored_by_reference) if finder else []
    ties = [dimension.tied_sizes for dimension in call.dimensions]
    valid_inputs.note_ties(ties)
    # Find out which indices may repeat, and then whether a negative one (a sentinel) stands for "none".
    RepeatStudy(valid_inputs, sample, ties, runner).run()
    for name, indices in valid_inputs.indices.items():
        if (
            len(valid_inputs.indices) == 1 or len(sample.shapes[name]) == 1
        ):  # Where a table has one, a length may reach it.
            find_padding_index(indices, sample, runner)
    call.can_grow = not any(_may_be_workspace(name, call) for name in call.ignored_inputs)
    _find_small_variant(call, generator)


def _find_ignored_ints(sample: Variant, answer: ReferenceAnswer, runner: VariantRunner) -> Iterator[IntArgumentPath]:
    # `integer_arguments` are a variant's integer arguments, except those that only repeat a tensor's stride or element
    # count.
    for number, (argument, value) in enumerate(sample.integer_arguments.items()):
        field, name, *_ = argument.path
        if number >= _MOST_PROBED or (field == "params" and name not in runner.setup.params_taken_by_both):
            yield argument
            continue
        others = dict.fromkeys((value - 1, 1) if value > 1 else (value + 1, value - 1))
        answers = (runner.reference_answer(sample.with_sizes({argument: other})) for other in others)
        if all(other is not None and other.has_same_values(answer) for other in answers):
            yield argument


def _find_ignored_inputs(
    sample: Variant, answer: ReferenceAnswer, call: StressedCall, generator: Generator
) -> Iterator[str]:
    for name in list(sample.values)[:_MOST_PROBED]:
        if sample.layouts[name].role == "scratch":
            yield name
        elif name not in answer.written_inputs and (changed := _with_other_values(sample, name, call, generator)):
            other = call.runner.reference_answer(changed)
            if other is not None and other.has_same_values(answer):
                yield name


def _with_other_values(variant: Variant, name: str, call: StressedCall, generator: Generator) -> Variant | None:
    """Return the variant with clearly other values in one input, or None if none can be made."""
    old, valid_inputs = variant.values[name], call.valid_inputs
    if name in valid_inputs.floats:
        floats = valid_inputs.floats[name]
        new = floats.make_valid(4 * floats.typical_magnitude * floats.draw_normal(old.shape, generator))
    elif name in valid_inputs.indices:
        drawn = valid_inputs.indices[name].draw(variant, generator, "even", may_repeat=True)
        new = old if drawn is None else drawn
    else:
        new = shuffled(old, generator)
    return None if new.tobytes() == old.tobytes() else variant.with_values({name: new})


def _protect_ignored_inputs(call: StressedCall, generator: Generator) -> None:
    """Keep the values of each ignored input on which the kernel depends. Unless they are constant, keep all values."""
    recorded = call.valid_inputs.recorded_call
    for name in sorted(call.ignored_inputs):
        changed = _with_other_values(recorded, name, call, generator)
        if recorded.layouts[name].role == "scratch" or changed is None or call.passes(changed):
            continue
        call.valid_inputs.keep_values_of(name)
        values = recorded.values[name]
        if (values != values.flat[0]).any():
            call.why_values_are_fixed = (
                f"the kernel reads {name} and the reference does not, so it cannot be made for other calls"
            )


def _may_be_workspace(name: str, call: StressedCall) -> bool:
    """Return whether an ignored input has a size that is tied to no other, and might have to grow with the call."""
    shape = call.valid_inputs.recorded_call.shapes[name]
    return any(
        size > 1 and TensorAxis(name, dim) not in call.valid_inputs.sizes_in_dimensions
        for dim, size in enumerate(shape)
    )


def _find_small_variant(call: StressedCall, generator: Generator) -> None:
    """Make the subject's base small, one dimension at a time, as far as the kernel still passes."""
    for dimension in sorted(call.dimensions, key=lambda dimension: -dimension.recorded_length):
        if call.small_variant.element_count <= SMALL_CALL:
            break
        lengths = small_lengths_for(dimension.recorded_length, call.small_variant.sizes.values())
        for length in dict.fromkeys(map(dimension.round_up_length, lengths)):
            shorter = call.variant_with_lengths({dimension: length}, generator)
            if shorter and call.passes(shorter):
                call.small_variant = shorter
                break
    call.judge(VariantToTry(call.small_variant))  # Its time shows which other sizes can be afforded.
