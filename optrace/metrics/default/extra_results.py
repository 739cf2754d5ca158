"""Further results of an op, which show how much error rounding can make in one of its outputs.

They come in addition to the kernel's result and the expected result. The expected result is a reference
implementation's or, without a reference, the recorded one.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from optrace.metrics.default.nudges import NudgedResults, is_sum_of_products
from optrace.metrics.default.simulation.runs import Simulation
from optrace.metrics.tiles import TileSlices
from optrace.model.elements import Array


@dataclass(frozen=True)
class ExtraResults:
    """Further values of one output of an op. All arrays have the shape of that output."""

    float64_result: Array  # the reference's result from float64 inputs, which counts as the true result
    recorded: Array | None = None  # the recorded result, if that is not the expected one
    nudged: NudgedResults = field(default_factory=dict)  # the float64 result for each nudge (a change of the inputs)
    simulation: Simulation | None = None  # float64 results with random rounding errors in intermediate values

    @cached_property
    def only_sums_products(self) -> bool:
        """Whether the nudged results show that the op only adds up products, as a matmul does."""
        return is_sum_of_products(self.float64_result, self.nudged)

    def read(self, slices: TileSlices, as_type: type[np.inexact]) -> Self:
        """Return the part of each result that `slices` selects, converted to `as_type`."""

        def read_part(values: Array) -> Array:
            return np.atleast_1d(values)[slices].astype(as_type)

        recorded = None if self.recorded is None else read_part(self.recorded)
        nudged = {nudge: read_part(values) for nudge, values in self.nudged.items()}
        simulation = None
        if self.simulation:
            # The slopes say how far each element moves when all inputs grow by the same share.
            results, slopes, has_thresholds = self.simulation
            simulation = Simulation(tuple(map(read_part, results)), read_part(slopes), has_thresholds)
        return type(self)(read_part(self.float64_result), recorded, nudged, simulation)
