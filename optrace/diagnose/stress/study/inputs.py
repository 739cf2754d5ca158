"""Studying a recorded call: asking its reference which inputs matter, and which sizes can change.

The result is a `StressedCall`: the call with all that was learnt about it. Its `base` is a small variant that passes,
and each of its `dimensions` is a *tie*, a set of sizes that change together. A variant is a copy of the call with other
sizes or values. Its *habits* are what the op may rely on in its inputs. A `CallProber` runs variants on the reference
or on the kernel.

An input or an argument is *ignored* if the reference's result does not depend on it. The kernel may still depend on
it, as on saved statistics that the reference computes again. The reference then cannot tell when it is out of date.
An *attempt* is one derived call, or one sequence of calls, on which the kernel is judged.
`ask_if_valid` returns the reference's answer only if it is finite, and has the recorded dtypes and ranks.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from optrace.diagnose.stress.attempt import VariantToTry
from optrace.diagnose.stress.habits.arrays import shuffled
from optrace.diagnose.stress.habits.call import CallHabits
from optrace.diagnose.stress.jobs.asking import ReferenceAnswer
from optrace.diagnose.stress.prober import CallProber
from optrace.diagnose.stress.study.dimensions import SMALL_CALL, DimensionFinder, small_lengths_for
from optrace.diagnose.stress.study.indices import confirm_bound, find_sentinel, is_plain_arithmetic, learn_repeats
from optrace.diagnose.stress.subject import StressedCall
from optrace.diagnose.variants.sizes import IntArgument, TensorAxis
from optrace.diagnose.variants.variant import Variant
from optrace.store.case import Case

_MOST_PROBED = 32  # inputs, and integer arguments


def study(prober: CallProber, cases: Sequence[Case], with_sizes: bool = True) -> StressedCall:
    """Return the subject for the prober's call, which is one of the op's `cases`.

    Without `with_sizes`, the subject has no dimensions, and no other shape is run.
    """
    case = prober.case
    # The setup's record also says how to generate valid inputs. The outcome is what the recorded call returned.
    record = replace(prober.setup.record, outcome=case.record.outcome)
    recorded = Variant.from_case(dataclasses.replace(case, record=record), prober.setup.needs_output_buffers)
    subject = StressedCall(prober, CallHabits(recorded, cases), base=recorded)
    if prober.has_reference:
        _study_with_reference(subject, with_sizes, np.random.default_rng(0))
    else:
        # This says why the call's sizes and values cannot be changed.
        subject.why_fixed = "it needs a --ref"
    return subject


def _study_with_reference(subject: StressedCall, with_sizes: bool, generator: Generator) -> None:
    prober, habits = subject.prober, subject.habits
    first_input = next(iter(habits.recorded.values), "")
    # `data_integers` are integer inputs that are no indices. Plain numbers are ones that the op only computes with.
    is_unordered = first_input in habits.indices and not habits.indices[first_input].is_sorted
    if (is_unordered or first_input in habits.data_integers) and is_plain_arithmetic(
        first_input, habits.recorded, prober
    ):
        habits.note_plain_numbers(first_input)
    # Find out which size each input of indices points into.
    for index_habits in habits.indices.values():
        confirm_bound(index_habits, habits.recorded, prober)
    finder = DimensionFinder(habits, prober) if with_sizes else None
    small = finder.small if finder else habits.recorded
    # Zeros would hide what the result depends on.
    sample = habits.with_fresh_floats(small, generator)
    answer = prober.ask_if_valid(sample)
    if answer is None:
        sample, answer = small, prober.ask(small)
    if answer and not habits.recorded.record.random:
        subject.ignored_ints = set(_find_ignored_ints(sample, answer, prober))
        subject.ignored_inputs = set(_find_ignored_inputs(sample, answer, subject, generator))
    habits.note_ignored(subject.ignored_ints)
    _protect_ignored_inputs(subject, generator)
    if subject.why_fixed:
        return
    subject.dimensions = finder.find(subject.ignored_inputs, subject.ignored_ints) if finder else []
    ties = [dimension.tie for dimension in subject.dimensions]
    habits.note_ties(ties)
    # Find out which indices may repeat, and then whether a negative one (a sentinel) stands for "none".
    learn_repeats(habits, sample, ties, prober)
    for name, index_habits in habits.indices.items():
        if len(habits.indices) == 1 or len(sample.shapes[name]) == 1:  # Where a table has one, a length may reach it.
            find_sentinel(index_habits, sample, prober)
    subject.can_grow = not any(_may_be_workspace(name, subject) for name in subject.ignored_inputs)
    _shrink_base(subject, generator)


def _find_ignored_ints(sample: Variant, answer: ReferenceAnswer, prober: CallProber) -> Iterator[IntArgument]:
    # `free_ints` are a variant's integer arguments, except those that only repeat a tensor's stride or element count.
    for number, (place, value) in enumerate(sample.free_ints.items()):
        field, name, *_ = place.path
        if number >= _MOST_PROBED or (field == "params" and name not in prober.setup.passed_params):
            yield place
            continue
        others = dict.fromkeys((value - 1, 1) if value > 1 else (value + 1, value - 1))
        answers = (prober.ask(sample.with_sizes({place: other})) for other in others)
        if all(other is not None and other.has_same_values(answer) for other in answers):
            yield place


def _find_ignored_inputs(
    sample: Variant, answer: ReferenceAnswer, subject: StressedCall, generator: Generator
) -> Iterator[str]:
    for name in list(sample.values)[:_MOST_PROBED]:
        if sample.layouts[name].role == "scratch":
            yield name
        elif name not in answer.changed and (changed := _with_other_values(sample, name, subject, generator)):
            other = subject.prober.ask(changed)
            if other is not None and other.has_same_values(answer):
                yield name


def _with_other_values(variant: Variant, name: str, subject: StressedCall, generator: Generator) -> Variant | None:
    """Return the variant with clearly other values in one input, or None if none can be made."""
    old, habits = variant.values[name], subject.habits
    if name in habits.floats:
        floats = habits.floats[name]
        new = floats.conform(4 * floats.size * floats.draw_normal(old.shape, generator))
    elif name in habits.indices:
        drawn = habits.indices[name].draw(variant, generator, "even", may_repeat=True)
        new = old if drawn is None else drawn
    else:
        new = shuffled(old, generator)
    return None if new.tobytes() == old.tobytes() else variant.with_values({name: new})


def _protect_ignored_inputs(subject: StressedCall, generator: Generator) -> None:
    """Keep the values of each ignored input on which the kernel depends. Unless they are constant, keep all values."""
    recorded = subject.habits.recorded
    for name in sorted(subject.ignored_inputs):
        changed = _with_other_values(recorded, name, subject, generator)
        if recorded.layouts[name].role == "scratch" or changed is None or subject.passes(changed):
            continue
        subject.habits.keep_values_of(name)
        values = recorded.values[name]
        if (values != values.flat[0]).any():
            subject.why_fixed = (
                f"the kernel reads {name} and the reference does not, so it cannot be made for other calls"
            )


def _may_be_workspace(name: str, subject: StressedCall) -> bool:
    """Return whether an ignored input has a size that is tied to no other, and might have to grow with the call."""
    shape = subject.habits.recorded.shapes[name]
    return any(size > 1 and TensorAxis(name, dim) not in subject.habits.tied_sizes for dim, size in enumerate(shape))


def _shrink_base(subject: StressedCall, generator: Generator) -> None:
    """Make the subject's base small, one dimension at a time, as far as the kernel still passes."""
    for dimension in sorted(subject.dimensions, key=lambda dimension: -dimension.recorded):
        if subject.base.element_count <= SMALL_CALL:
            break
        lengths = small_lengths_for(dimension.recorded, subject.base.sizes.values())
        for length in dict.fromkeys(map(dimension.rounded, lengths)):
            shorter = subject.at_lengths({dimension: length}, generator)
            if shorter and subject.passes(shorter):
                subject.base = shorter
                break
    subject.judge(VariantToTry(subject.base))  # Its time shows which other sizes can be afforded.
