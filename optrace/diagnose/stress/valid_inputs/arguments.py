"""The habits of a call's integer arguments: how they must change when its sizes and its index tensors do.

A variant is a copy of the call with other sizes or values. A `SizeLocation` says where a size stands: in an axis of a
tensor, or in an integer argument. An argument is *ignored* if the reference's result does not depend on it. The kernel
may still depend on it, as on a block size, and then the reference cannot tell a wrong value.

*Habits* are what is true of the recorded inputs, and what the op may rely on. A *segment* is the stretch between two
consecutive offsets. A `LaunchGrid` works out the grid of a kernel launch, such as Triton's, for other sizes.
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
    """The largest integer in a tensor, or with `of_steps` the largest step between two: its longest segment."""

    tensor: str
    of_steps: bool

    def value_in(self, variant: Variant) -> int:
        values = variant.values[self.tensor].astype(np.int64).reshape(-1)
        return int((np.diff(values) if self.of_steps else values).max(initial=0))


class ValidArguments:
    """Fits the integer arguments of a variant to its tensors, as they fitted in the recorded call.

    - An argument that equals the longest segment, or the largest length, goes on doing so.
    - One that fitted within a size, as a length does, is lowered if that size shrinks below it.
    - Whatever fitted within an ignored argument, as a row may within a block, has to stay within it.
    """

    def __init__(
        self, recorded: Variant, measures: Iterable[IndexMeasure], ignored: Collection[IntArgumentPath]
    ) -> None:
        self._recorded = recorded
        self._grid = LaunchGrid(recorded)
        self._measures = {measure: measure.value_in(recorded) for measure in measures}
        self._axes = {size: value for size, value in recorded.sizes.items() if isinstance(size, TensorAxis)}
        # `integer_arguments` are the integer arguments that do not just repeat a tensor's stride or element count.
        arguments = {
            argument: value
            for argument, value in recorded.integer_arguments.items()
            if argument not in self._grid.arguments
        }
        # An integer up to `LARGEST_AXIS_OR_MODE` is more likely a setting, such as an axis, than a size.
        self._followed = {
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
            if value >= max(highest_rank, 2) and argument not in ignored and argument not in self._followed
        }

    @property
    def is_grid_launch(self) -> bool:
        """Whether the call launches a kernel on a grid. Such a kernel gets bare pointers, and sees no strides."""
        return bool(self._grid.arguments)

    @property
    def computed_arguments(self) -> set[IntArgumentPath]:
        """The arguments whose values follow from the rest of the call."""
        return {*self._followed, *self._grid.arguments}

    def largest_valid_value(self, argument: IntArgumentPath, variant: Variant) -> int | None:
        """Return the largest value that an argument may take in the variant, or None if no size bounds it."""
        return min((bound.largest_in(variant.sizes) for bound in self._bounds.get(argument, ())), default=None)

    def fit(self, variant: Variant, tied: Collection[SizeLocation]) -> Variant | None:
        """Return the variant with arguments that fit it, or None if there are none. `tied` sizes stay as they are."""
        values: dict[SizeLocation, int] = {
            argument: measure.value_in(variant) for argument, measure in self._followed.items()
        }
        for argument in self._bounds:
            largest = self.largest_valid_value(argument, variant)
            if largest is not None and variant.integer_arguments[argument] > largest:
                values[argument] = max(largest, 1) if largest >= 0 else 0
        variant = variant.with_sizes({argument: value for argument, value in values.items() if argument not in tied})
        if not all(self._is_within_ceiling(argument, variant) for argument in self._ceilings):
            return None
        return self._grid.fit(variant)

    def _is_within_ceiling(self, argument: IntArgumentPath, variant: Variant) -> bool:
        old_ceiling, new_ceiling = self._recorded.integer_arguments[argument], variant.integer_arguments[argument]
        amounts = [measure.value_in(variant) for measure, value in self._measures.items() if value <= old_ceiling]
        # An argument that was an axis's size, or a segment's length, is no room that other axes have to fit in.
        if old_ceiling not in self._axes.values() and argument not in self._followed:
            amounts += [variant.sizes[axis] for axis, value in self._axes.items() if value <= old_ceiling]
        return max(amounts, default=-math.inf) <= new_ceiling
