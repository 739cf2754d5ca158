"""What is known about one output besides its actual and its expected values.

The actual values are the kernel's. The expected ones are a reference's or, without one, the recorded ones.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from optrace.metrics.default.nudges import NudgedResults
from optrace.metrics.default.simulation.runs import Simulation
from optrace.metrics.tiles import Window
from optrace.model.elements import Array


@dataclass(frozen=True)
class ExtraResults:
    """Other results of the same op on the same inputs. All have the shape of the output."""

    precise: Array  # the reference's result from float64 inputs, which stands for the truth
    recorded: Array | None = None  # the recorded result, if that is not the expected one
    nudged: NudgedResults = field(default_factory=dict)  # like `precise`, for each small change of the inputs
    simulation: Simulation | None = None  # like `precise`, with random rounding errors in the intermediate values

    def read(self, window: Window, as_type: type[np.inexact]) -> Self:
        """Return the part of each result that the slices in `window` select."""

        def read_part(values: Array) -> Array:
            return np.atleast_1d(values)[window].astype(as_type)

        recorded = None if self.recorded is None else read_part(self.recorded)
        nudged = {nudge: read_part(values) for nudge, values in self.nudged.items()}
        simulation = None
        if self.simulation:
            # The slopes say how far each element moves when all inputs grow by the same share.
            results, slopes, has_thresholds = self.simulation
            simulation = Simulation(tuple(map(read_part, results)), read_part(slopes), has_thresholds)
        return type(self)(read_part(self.precise), recorded, nudged, simulation)
