"""Distributions, from which a tensor's values are drawn when a test case does not store them.

A test case's JSON file names the class of a distribution by its `tag`, under the key "kind".
"""

import math
from typing import Literal, TypeAlias

from optrace.model.descriptor import CaseFileStruct
from optrace.model.errors import UsageError

NonFinite: TypeAlias = Literal["nan", "inf", "-inf"]  # JSON has no such numbers


class Uniform(CaseFileStruct, frozen=True, tag="uniform", tag_field="kind"):
    """Values from `low` up to, but not including, `high`. With a `step`, only its multiples are drawn."""

    low: float
    high: float
    step: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        is_valid_range = 0 <= self.high - self.low < math.inf
        is_bad_step = self.step is not None and self.step <= 0
        if not is_valid_range or is_bad_step:
            raise UsageError(f"cannot draw from {self.low} to {self.high}, step {self.step}")


class Gaussian(CaseFileStruct, frozen=True, tag="gaussian", tag_field="kind"):
    """Normally distributed values."""

    mean: float = 0.0
    std: float = 1.0
    seed: int | None = None


class Constant(CaseFileStruct, frozen=True, tag="constant", tag_field="kind"):
    """The same value in every element."""

    value: int | float | NonFinite


class MluOpsUniform(CaseFileStruct, frozen=True, tag="minstd", tag_field="kind"):
    """Uniform values that equal, bit for bit, those drawn by the tests of Cambricon's mlu-ops library.

    The tag "minstd" is the name of the C++ random generator which those tests use. `high` may be below `low`. Values
    of int8 and int16 are rounded to the nearest integer, unless `floor` is set. Other integers are always rounded down.
    """

    low: float | NonFinite
    high: float | NonFinite
    seed: int
    floor: bool = False


Distribution: TypeAlias = Uniform | Gaussian | Constant | MluOpsUniform
