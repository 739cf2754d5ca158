"""Making a failing attempt smaller, and saying which of its sizes the failure needs.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on. A *dimension* is a set of sizes that have to change together, and its *length* is their common
value. A dimension's length stays a multiple of its `step`.

Inputs are *valid* if they keep what the op may rely on, such as indices that are in range. `call` is the recorded call
with what is known about it, such as which inputs are valid. `call.small_variant` is a small variant on which the kernel
passes.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from optrace.diagnose.reduce.shrink import TieShrinker
from optrace.diagnose.reduce.state import is_same_failure
from optrace.diagnose.stress.attempt import VariantToTry
from optrace.diagnose.stress.stressed_call import Dimension, StressedCall
from optrace.diagnose.variants.sizes import IntArgumentPath, name_of_size
from optrace.diagnose.variants.variant import Variant
from optrace.replay.checking.verdict import Verdict

# Most failures need a few elements, so a shorter length says nothing about the cause.
_SHORTEST_LENGTH_WORTH_NAMING = 9


class AttemptShrinker:
    """A search for a smaller variant on which an attempt fails in the same way."""

    has_reference = True  # `TieShrinker`, which tries shorter lengths for one dimension, reads this.

    def __init__(self, call: StressedCall, attempt: VariantToTry, verdict: Verdict) -> None:
        self._call = call
        self._attempt = attempt
        self._generator = np.random.default_rng(0)
        self.simplest_failing = attempt.variant
        self.verdict = verdict

    def shrink(self) -> None:
        """Shrink each dimension, the longest first. Raises `OutOfTime` if the budget ends before that is done."""
        dimensions = sorted(
            self._call.dimensions, key=lambda dimension: -dimension.tied_sizes.length_in(self.simplest_failing)
        )
        shrinkers = [TieShrinker(dimension.tied_sizes, self) for dimension in dimensions]
        for shrinker in shrinkers:
            shrinker.shrink_quickly()
        for shrinker in shrinkers:
            shrinker.keep_shortest_prefix()

    def adopt_if_same_failure(self, variant: Variant) -> bool:
        """Make the variant valid, and adopt it as `simplest_failing` if it fails in the same way. Return True if so."""
        valid_variant = self._made_valid(variant)
        if valid_variant is None:
            return False
        verdict = self._judge(valid_variant)
        if not is_same_failure(verdict, self.verdict):
            return False
        self.simplest_failing = valid_variant
        self.verdict = verdict
        return True

    def describe_needed_sizes(self) -> Iterator[str]:
        """Yield a text such as "k = 257; 256 passes" for each dimension on whose length the failure depends."""
        for dimension, length in self._call.lengths_in(self.simplest_failing).items():
            passing = self._nearby_passing_length(dimension, length)
            if passing is not None:
                # An argument such as `k` is the name by which the kernel's author knows the size.
                size = min(dimension.tied_sizes.equal_sizes, key=lambda size: not isinstance(size, IntArgumentPath))
                yield f"{name_of_size(self.simplest_failing.record, size)} = {length:,}; {passing:,} passes"

    def _nearby_passing_length(self, dimension: Dimension, length: int) -> int | None:
        """Return a length of the dimension at which the kernel passes, or None if none is worth naming.

        That is the next shorter length if possible, and else the length in `call.small_variant`.
        """
        usual = dimension.tied_sizes.length_in(self._call.small_variant)
        # Going back to the usual length draws new values. That is a fair test only if nothing but the sizes was
        # unusual.
        is_only_resized = not self._attempt.what_is_unusual and length != usual
        passes_at_usual = is_only_resized and self._passes(self._redrawn(dimension, usual))
        shorter = length - dimension.step
        if shorter > 0 and (passes_at_usual or length >= _SHORTEST_LENGTH_WORTH_NAMING):
            # Each end is cut off in turn. If the kernel still fails without one end, the failure needs the values at
            # the other end, and not the length.
            kept_ranges = [range(shorter)] if passes_at_usual else [range(shorter), range(dimension.step, length)]
            shortened_variants = (dimension.tied_sizes.resize(self.simplest_failing, (kept,)) for kept in kept_ranges)
            if all(shortened and self._passes(self._made_valid(shortened)) for shortened in shortened_variants):
                return shorter
        return usual if passes_at_usual else None

    def _redrawn(self, dimension: Dimension, length: int) -> Variant | None:
        """Return the simplest failing variant with this length in one dimension, and with newly drawn values."""
        lengths = self._call.lengths_in(self.simplest_failing) | {dimension: length}
        variant = self._call.variant_with_lengths(lengths, self._generator)
        return variant.with_record(self.simplest_failing.source_case.record) if variant else None

    def _made_valid(self, variant: Variant) -> Variant | None:
        """Return the variant with valid inputs, such as indices in range, or None if its lengths are not allowed."""
        # Both these kinds of attempt make one call. A sequence of calls needs a length of 2, so that its calls can have
        # different values and sizes.
        shortest = 1 if self._attempt.is_plain_call or self._attempt.uses_protected_memory else 2
        old_lengths = self._call.lengths_in(self.simplest_failing)
        for dimension, length in self._call.lengths_in(variant).items():
            if length != old_lengths[dimension] and (length % dimension.step or length < shortest):
                return None
        return self._call.valid_inputs.make_valid_again(variant, self._generator)

    def _passes(self, variant: Variant | None) -> bool:
        return variant is not None and self._judge(variant).passed

    def _judge(self, variant: Variant) -> Verdict:
        return self._call.runner.judge(replace(self._attempt, variant=variant)).verdict
