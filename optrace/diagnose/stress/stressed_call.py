"""A recorded call under a stress test, with all that is known about how it may be changed.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on. The *reference* is the trusted function with which the kernel is compared. A *dimension* is a
set of sizes that have to change together, and its *length* is their common value.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.random import Generator

from optrace.diagnose.stress.attempt import NothingToTry, VariantToTry
from optrace.diagnose.stress.timings import CallExtent, CallTimings
from optrace.diagnose.stress.valid_inputs.call import ValidInputs
from optrace.diagnose.stress.variant_runner import VariantRunner
from optrace.diagnose.variants.sizes import IntArgumentPath, SizeLocation
from optrace.diagnose.variants.ties import TiedSizes
from optrace.diagnose.variants.variant import Variant
from optrace.replay.checking.verdict import Verdict

_MOST_ELEMENTS = 1 << 22
_LARGEST_PRODUCT_OF_LENGTHS = 1 << 25  # This product bounds the work of most ops.
_MOST_GROWTH = 4  # A recorded call that is beyond those limits may still grow this many times.
_ODD_LENGTHS = (37, 19, 13, 7, 5, 3)
_LONG_LENGTH = 512
_LONGER_LENGTH = 4096
_SHORT_LENGTH = 3


class Dimension(NamedTuple):
    """Sizes that can change together. Their length stays a multiple of `step`."""

    tied_sizes: TiedSizes
    recorded_length: int
    step: int = 1

    def round_up_length(self, length: int, multiple: int = 1) -> int:
        """Return the length, rounded up to a multiple of both the step and `multiple`."""
        unit = math.lcm(self.step, multiple)
        return length + -length % unit


Lengths: TypeAlias = Mapping[Dimension, int]


@dataclass
class StressedCall:
    """A recorded call on which the kernel passes, and what the reference has shown about it."""

    runner: VariantRunner  # runs variants on the reference or on the kernel
    valid_inputs: ValidInputs  # makes inputs that keep what the op may rely on, such as sorted indices
    small_variant: Variant  # The kernel passes on it too, and most attempts are derived from it.
    dimensions: list[Dimension] = field(default_factory=list)
    ignored_inputs: set[str] = field(default_factory=set)  # The reference's result does not depend on these.
    ints_ignored_by_reference: set[IntArgumentPath] = field(default_factory=set)
    can_grow: bool = True  # It is false if an input may be a workspace, which a larger call could outgrow.
    why_values_are_fixed: str = ""  # why neither sizes nor values can change, if they cannot
    timings: CallTimings = field(default_factory=CallTimings)
    _checked_lengths: dict[tuple[int, ...], "_CheckedLengths"] = field(default_factory=dict)

    def raise_if_values_are_fixed(self) -> None:
        """Raise `NothingToTry` if the kernel can be judged only on the recorded values."""
        if self.why_values_are_fixed:
            # If only a reference is missing, the user could give one, so the run fails under `--strict`.
            raise NothingToTry(self.why_values_are_fixed, fails_strict_mode=not self.runner.has_reference)

    def lengths_in(self, variant: Variant) -> dict[Dimension, int]:
        return {dimension: dimension.tied_sizes.length_in(variant) for dimension in self.dimensions}

    def variant_with_lengths(self, lengths: Lengths, generator: Generator) -> Variant | None:
        """Return `small_variant` with these lengths, or None if it cannot have them or would take too long."""
        # An integer argument that is in no dimension may have been lowered to fit `small_variant`, as a sequence length
        # is. It starts again from its recorded value.
        free_arguments: dict[SizeLocation, int] = {
            argument: value
            for argument, value in self.valid_inputs.recorded_call.integer_arguments.items()
            if argument not in self.valid_inputs.sizes_in_dimensions
        }
        sizes: dict[SizeLocation, int] = {**self.small_variant.sizes, **free_arguments}
        for dimension in (dimension for dimension in self.dimensions if dimension in lengths):
            length = lengths[dimension]
            if length > dimension.recorded_length and not self.can_grow:
                return None
            if length != dimension.tied_sizes.length_in(self.small_variant):
                # This also changes any unequal sizes that depend on the dimension's length.
                new_sizes = dimension.tied_sizes.sizes_at(length, sizes, smallest_dependent=min(length, 1))
                if new_sizes is None:
                    return None
                sizes = new_sizes
        if not self._can_afford(self.valid_inputs.recorded_call.with_sizes(sizes)):
            return None
        return self.valid_inputs.with_sizes(sizes, generator)

    def judge(self, attempt: VariantToTry) -> Verdict:
        """Judge the kernel on an attempt, and note how long a call of those sizes takes."""
        verdict, attempt.seconds = self.runner.judge(attempt)
        extent = self._extent_of(attempt.variant)
        if verdict.cause == "timeout" and self.timings.estimate(extent, power=2) > self.runner.time_limit:
            verdict = Verdict("skipped", "the call is so large that it may only be slow")
        attempt.verdict = verdict
        if self.dimensions and attempt.has_passed and attempt.is_plain_call and not attempt.checks_gradients:
            self.timings.note(extent, attempt.seconds)
        return verdict

    def passes(self, variant: Variant) -> bool:
        """Return whether the kernel passes on the variant, or at least runs if its values cannot be compared."""
        return self.judge(VariantToTry(variant)).status in ("pass", "ran")

    def _extent_of(self, variant: Variant) -> CallExtent:
        return CallExtent(tuple(self.lengths_in(variant).values()), variant.element_count)

    def _can_afford(self, variant: Variant) -> bool:
        """Return whether a variant is small enough in memory and in time."""
        extent, recorded = self._extent_of(variant), self._extent_of(self.valid_inputs.recorded_call)
        return (
            extent.element_count <= max(_MOST_ELEMENTS, _MOST_GROWTH * recorded.element_count)
            and math.prod(extent.lengths)
            <= max(_LARGEST_PRODUCT_OF_LENGTHS, _MOST_GROWTH * math.prod(recorded.lengths))
            and self.timings.estimate(extent) <= self.timings.affordable_seconds
        )

    def other_passing_variants(self) -> Iterator[Variant | None]:
        """Yield more variants on which the kernel passes, and may run other code than it does on `small_variant`.

        The first has odd lengths. Then, for each dimension, comes a variant in which that dimension is long. The last
        is the recorded call. None is yielded in place of a variant that cannot be made, or on which the kernel fails.
        """
        if not self.dimensions:
            return
        by_length = sorted(self.dimensions, key=lambda dimension: -dimension.recorded_length)
        odd_lengths = zip(by_length, chain(_ODD_LENGTHS, repeat(_SHORT_LENGTH)), strict=False)
        valid_odd_lengths = {dimension: dimension.round_up_length(odd) for dimension, odd in odd_lengths}
        yield self._check_lengths(valid_odd_lengths).passing_variant
        yield from map(self._with_long_dimension, by_length)
        if self.small_variant is not self.valid_inputs.recorded_call:
            yield self.valid_inputs.recorded_call

    def _with_long_dimension(self, long: Dimension) -> Variant | None:
        """Return a passing variant in which this dimension is long, or None if there is none.

        The other dimensions are short if the kernel passes with that, and otherwise are as in `small_variant`.
        """
        short = {dimension: dimension.round_up_length(_SHORT_LENGTH) for dimension in self.dimensions}
        for others in (short, {}):
            check = self._check_lengths({**others, long: long.round_up_length(_LONG_LENGTH)})
            if check.passing_variant is None:
                continue
            if check.seconds * (_LONGER_LENGTH / _LONG_LENGTH) ** 2 > self.timings.affordable_seconds:
                return check.passing_variant
            return (
                self._check_lengths({**others, long: long.round_up_length(_LONGER_LENGTH)}).passing_variant
                or check.passing_variant
            )
        return None

    def _check_lengths(self, lengths: Lengths) -> "_CheckedLengths":
        """Judge the kernel at these lengths. The result is remembered, so that no lengths are judged twice."""
        key = tuple({**self.lengths_in(self.small_variant), **lengths}.values())
        if key not in self._checked_lengths:
            self._checked_lengths[key] = _CheckedLengths(None)
            if variant := self.variant_with_lengths(lengths, np.random.default_rng(0)):
                attempt = VariantToTry(variant)
                self.judge(attempt)
                self._checked_lengths[key] = _CheckedLengths(variant if attempt.has_passed else None, attempt.seconds)
        return self._checked_lengths[key]


class _CheckedLengths(NamedTuple):
    passing_variant: Variant | None  # It is None if the kernel did not pass at those lengths.
    seconds: float = 0.0
