"""Keeping a call's integer arguments valid when its sizes and its index tensors change.

A *variant* is a copy of a recorded call with other sizes, layouts or values. A `SizeLocation` is an axis of a tensor,
or an integer argument. A *segment* is the range between two consecutive offsets in a tensor of offsets.

An argument is *ignored* if the result of the op's trusted reference does not depend on it. The kernel may still depend
on it, as on a block size, and then the reference cannot show that a value is wrong.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from optrace.diagnose.stress.valid_inputs.bounds import IndexBound, SizeProduct, bounds_on
from optrace.diagnose.stress.valid_inputs.launch_grid import LaunchGrid
from optrace.diagnose.variants.sizes import LARGEST_AXIS_OR_MODE, IntArgumentPath, SizeLocation, TensorAxis
from optrace.diagnose.variants.variant import Variant


class IndexMeasure(NamedTuple):
    """A number measured in a tensor of integers: its largest element, or with `of_steps` its longest segment."""

    tensor: str
    of_steps: bool

    def value_in(self, variant: Variant) -> int:
        values = variant.values[self.tensor].astype(np.int64).reshape(-1)
        return int((np.diff(values) if self.of_steps else values).max(initial=0))


class ValidArguments:
    """Fits the integer arguments of a variant to its tensors, as they fitted in the recorded call.

    - An argument that equalled an `IndexMeasure`, such as the longest segment, stays equal to that measure.
    - An argument that was no larger than a size, as a length is, is lowered if that size shrinks below it.
    - Whatever was no larger than an ignored argument, as a row may be within a block size, has to stay no larger.
    """

    def __init__(
        self, recorded: Variant, measures: Iterable[IndexMeasure], ignored: Collection[IntArgumentPath]
    ) -> None:
        self._recorded = recorded
        self._grid = LaunchGrid(recorded)  # the numbers of blocks, if the call launches a kernel as Triton does
        self._measures = {measure: measure.value_in(recorded) for measure in measures}
        self._axes = {size: value for size, value in recorded.sizes.items() if isinstance(size, TensorAxis)}
        arguments = {
            argument: value
            for argument, value in recorded.integer_arguments.items()
            if argument not in self._grid.arguments
        }
        # An integer up to `LARGEST_AXIS_OR_MODE` is more likely a setting, such as an axis, than a size.
        self._measure_by_argument = {
            argument: measure
            for argument, value in arguments.items()
            for measure, measured in self._measures.items()
            if value == measured and value > (1 if argument in ignored else LARGEST_AXIS_OR_MODE)
        }
        # A ceiling is an ignored argument, such as a block size, that other amounts may have to stay within.
        self._ceilings = [argument for argument in ignored if arguments.get(argument, 0) > LARGEST_AXIS_OR_MODE]
        highest_rank = max(map(len, recorded.shapes.values()), default=0)  # A smaller integer may be an axis.
        products = [SizeProduct((axis,)) for axis, value in self._axes.items() if value > 1]
        # A bound is a size that an argument fitted within, and so has to stay within.
        self._bounds: dict[IntArgumentPath, list[IndexBound]] = {
            argument: bounds_on(value, products, recorded)
            for argument, value in arguments.items()
            if value >= max(highest_rank, 2) and argument not in ignored and argument not in self._measure_by_argument
        }

    @property
    def is_grid_launch(self) -> bool:
        """Whether the call launches a grid of blocks, as in Triton. Such a kernel gets pointers and no strides."""
        return bool(self._grid.arguments)

    @property
    def computed_arguments(self) -> set[IntArgumentPath]:
        """The arguments whose values follow from the rest of the call."""
        return {*self._measure_by_argument, *self._grid.arguments}

    def largest_valid_value(self, argument: IntArgumentPath, variant: Variant) -> int | None:
        """Return the largest value that an argument may take in the variant, or None if no size bounds it."""
        return min((bound.largest_in(variant.sizes) for bound in self._bounds.get(argument, ())), default=None)

    def fit(self, variant: Variant, kept: Collection[SizeLocation]) -> Variant | None:
        """Return the variant with arguments that fit it, or None if there are none. The `kept` sizes do not change."""
        values: dict[SizeLocation, int] = {
            argument: measure.value_in(variant) for argument, measure in self._measure_by_argument.items()
        }
        for argument in self._bounds:
            largest = self.largest_valid_value(argument, variant)
            if largest is not None and variant.integer_arguments[argument] > largest:
                values[argument] = max(largest, 1) if largest >= 0 else 0
        variant = variant.with_sizes({argument: value for argument, value in values.items() if argument not in kept})
        if not all(self._is_within_ceiling(argument, variant) for argument in self._ceilings):
            return None
        return self._grid.fit(variant)

    def _is_within_ceiling(self, argument: IntArgumentPath, variant: Variant) -> bool:
        """Return whether the amounts that were no larger than this argument when recorded are still no larger."""
        old_ceiling, new_ceiling = self._recorded.integer_arguments[argument], variant.integer_arguments[argument]
        amounts = [measure.value_in(variant) for measure, value in self._measures.items() if value <= old_ceiling]
        # An argument that equalled an axis or a segment's length probably just states that length. It sets no limit on
        # the other axes.
        if old_ceiling not in self._axes.values() and argument not in self._measure_by_argument:
            amounts += [variant.sizes[axis] for axis, value in self._axes.items() if value <= old_ceiling]
        return max(amounts, default=-math.inf) <= new_ceiling
