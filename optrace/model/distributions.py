"""How to generate values that a case does not hold."""

import math
from typing import Literal, TypeAlias

from optrace.model.descriptor import CaseStruct
from optrace.model.errors import UsageError

NonFinite: TypeAlias = Literal["nan", "inf", "-inf"]  # JSON has no such numbers


class Uniform(CaseStruct, frozen=True, tag="uniform", tag_field="kind"):
    """From `low` up to, but not including, `high`; only multiples of `step`, if there is one."""

    low: float
    high: float
    step: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.high - self.low < math.inf or (self.step is not None and self.step <= 0):
            raise UsageError(f"cannot draw from {self.low} to {self.high}, step {self.step}")


class Gaussian(CaseStruct, frozen=True, tag="gaussian", tag_field="kind"):
    mean: float = 0.0
    std: float = 1.0
    seed: int | None = None


class Constant(CaseStruct, frozen=True, tag="constant", tag_field="kind"):
    value: int | float | NonFinite


class Minstd(CaseStruct, frozen=True, tag="minstd", tag_field="kind"):
    """Uniform, with the very bits that mlu-ops draws. `high` may be below `low`.

    int8 and int16 are rounded, unless `floor` is set. Other integers are always floored.
    """

    low: float | NonFinite
    high: float | NonFinite
    seed: int
    floor: bool = False


Distribution: TypeAlias = Uniform | Gaussian | Constant | Minstd
