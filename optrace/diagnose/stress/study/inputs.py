"""Studying a recorded call: asking its reference which inputs matter, and which sizes can change.

The *reference* is the trusted function with which the kernel is compared. It is run on *variants*: copies of the call
with other sizes or values. `valid_reference_answer` returns the reference's answer only if that is finite and has the
recorded dtypes and ranks. A *dimension* is a set of sizes that have to change together, and its *length* is their
common value.

An input or an argument is *ignored* if the reference's result does not depend on it. The kernel may still depend on it,
as on saved statistics that the reference computes again. The reference then cannot tell when that input is out of date.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from optrace.diagnose.stress.attempt import VariantToTry
from optrace.diagnose.stress.jobs.asking import ReferenceAnswer
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.stress.study.dimensions import ELEMENTS_OF_A_SMALL_CALL, DimensionFinder, small_lengths_for
from optrace.diagnose.stress.study.indices import confirm_bound, find_padding_index, is_plain_arithmetic
from optrace.diagnose.stress.study.repeats import RepeatStudy
from optrace.diagnose.stress.valid_inputs.arrays import shuffled
from optrace.diagnose.stress.valid_inputs.call import ValidInputs
from optrace.diagnose.stress.variant_runner import VariantRunner
from optrace.diagnose.variants.sizes import IntArgumentPath, TensorAxis
from optrace.diagnose.variants.variant import Variant
from optrace.store.case import Case

_MOST_TESTED = 32  # At most this many inputs, and this many integer arguments, are tested for being ignored.


def study_call(runner: VariantRunner, cases: Sequence[Case], with_sizes: bool = True) -> StressedCall:
    """Study `runner.case`, and return it with all that was learnt about it. `cases` are all the op's recorded calls.

    Without `with_sizes`, no other shape is run, and the result has no dimensions.
    """
    case = runner.case
    # A record is the content of a case file. The one in `runner.setup` also says how to generate valid inputs. It is
    # combined with the recorded outcome, which is what the call returned and changed.
    record = replace(runner.setup.record, outcome=case.record.outcome)
    recorded = Variant.from_case(dataclasses.replace(case, record=record), runner.setup.needs_output_buffers)
    call = StressedCall(runner, ValidInputs(recorded, cases), small_variant=recorded)
    if runner.has_reference:
        _study_with_reference(call, with_sizes, np.random.default_rng(0))
    else:
        call.why_values_are_fixed = "it needs a --ref"
    return call


def _study_with_reference(call: StressedCall, with_sizes: bool, generator: Generator) -> None:
    """Ask the reference about the call, and write what it shows into `call` and `call.valid_inputs`."""
    runner, valid_inputs = call.runner, call.valid_inputs
    first_input = next(iter(valid_inputs.recorded_call.values), "")
    # If the first input has integers, the op may only compute with them, as an addition does.
    is_unordered = first_input in valid_inputs.indices and not valid_inputs.indices[first_input].is_sorted
    may_be_data = is_unordered or first_input in valid_inputs.non_index_integers
    if may_be_data and is_plain_arithmetic(first_input, valid_inputs.recorded_call, runner):
        valid_inputs.note_arithmetic_integers(first_input)
    # Find out which size each input of indices points into.
    for indices in valid_inputs.indices.values():
        confirm_bound(indices, valid_inputs.recorded_call, runner)
    finder = DimensionFinder(valid_inputs, runner) if with_sizes else None
    small = finder.small_variant if finder else valid_inputs.recorded_call
    # The floats are drawn anew, because recorded zeros would hide what the result depends on.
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
    # Find out which indices may repeat, and then whether a negative index stands for "no element".
    RepeatStudy(valid_inputs, sample, ties, runner).run()
    for name, indices in valid_inputs.indices.items():
        # A table of indices gets no negative ones if another input may say how much of each of its rows is read.
        if len(valid_inputs.indices) == 1 or len(sample.shapes[name]) == 1:
            find_padding_index(indices, sample, runner)
    call.can_grow = not any(_may_be_workspace(name, call) for name in call.ignored_inputs)
    _find_small_variant(call, generator)


def _find_ignored_ints(sample: Variant, answer: ReferenceAnswer, runner: VariantRunner) -> Iterator[IntArgumentPath]:
    """Yield the integer arguments that do not affect the reference's answer, and those that are not tested."""
    for number, (argument, value) in enumerate(sample.integer_arguments.items()):
        field, name, *_ = argument.path
        # "params" are optional values in a case, which are passed only to a function that has a parameter of that name.
        if number >= _MOST_TESTED or (
            field == "params" and name not in runner.setup.params_taken_by_kernel_and_reference
        ):
            yield argument
            continue
        others = dict.fromkeys((value - 1, 1) if value > 1 else (value + 1, value - 1))
        answers = (runner.reference_answer(sample.with_sizes({argument: other})) for other in others)
        if all(other is not None and other.has_same_values(answer) for other in answers):
            yield argument


def _find_ignored_inputs(
    sample: Variant, answer: ReferenceAnswer, call: StressedCall, generator: Generator
) -> Iterator[str]:
    """Yield the inputs that do not affect the reference's answer. A workspace (the role "scratch") is one of them."""
    for name in list(sample.values)[:_MOST_TESTED]:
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
        drawn = valid_inputs.indices[name].draw(variant, generator, style="uniform", may_repeat=True)
        new = old if drawn is None else drawn
    else:
        new = shuffled(old, generator)
    return None if new.tobytes() == old.tobytes() else variant.with_values({name: new})


def _protect_ignored_inputs(call: StressedCall, generator: Generator) -> None:
    """Keep the recorded values of each input that the reference ignores and the kernel depends on.

    If such an input is not constant, it may have been computed from the other inputs, so none of them may change.
    """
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
    """Return whether an ignored input has an axis that is in no dimension. A larger call might outgrow that axis."""
    shape = call.valid_inputs.recorded_call.shapes[name]
    return any(
        size > 1 and TensorAxis(name, dim) not in call.valid_inputs.sizes_in_dimensions
        for dim, size in enumerate(shape)
    )


def _find_small_variant(call: StressedCall, generator: Generator) -> None:
    """Make `call.small_variant` small, one dimension at a time, as long as the kernel still passes on it."""
    for dimension in sorted(call.dimensions, key=lambda dimension: -dimension.recorded_length):
        if call.small_variant.element_count <= ELEMENTS_OF_A_SMALL_CALL:
            break
        lengths = small_lengths_for(dimension.recorded_length, call.small_variant.sizes.values())
        for length in dict.fromkeys(map(dimension.round_up_length, lengths)):
            shorter = call.variant_with_lengths({dimension: length}, generator)
            if shorter and call.passes(shorter):
                call.small_variant = shorter
                break
    # The kernel is run once more, because the time of this call is used to estimate the times of other sizes.
    call.judge(VariantToTry(call.small_variant))
