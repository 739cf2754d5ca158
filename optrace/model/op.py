"""What a user says about an op and its arguments. Loaded with capture off, so it needs only the stdlib."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

from optrace.model.criteria import Criteria
from optrace.model.dtypes import dtype_named
from optrace.model.errors import UsageError
from optrace.model.layouts import layout_named

Role: TypeAlias = Literal["in", "out", "inout", "scratch", "context"]


@dataclass(frozen=True, kw_only=True)
class Arg:
    """Hints about one argument of an op.

    `range` (low included, high not) or `gaussian` (mean, standard deviation) says how to generate values
    that were not kept. `real` marks values that cannot be made up, such as indices.
    """

    role: Role | None = None
    real: bool = False
    range: tuple[float, float] | None = None
    gaussian: tuple[float, float] | None = None
    layout: str = "ARRAY"
    onchip_dtype: str | None = None
    position: int = 0
    scale: float = 1.0
    offset: int = 0

    def __post_init__(self) -> None:
        if self.role not in (None, *get_args(Role)):
            raise UsageError(f"unknown role {self.role!r}; the roles are {', '.join(get_args(Role))}")
        if self.range is not None and self.gaussian is not None:
            raise UsageError("give an Arg either range or gaussian, not both")
        # Callers pass lists and NumPy scalars; a hint has to be hashable, and fit for JSON.
        vars(self).update(
            range=_pair("range", self.range),
            gaussian=_pair("gaussian", self.gaussian),
            layout=layout_named(self.layout),
            onchip_dtype=self.onchip_dtype and dtype_named(str(self.onchip_dtype)).name,
            position=int(self.position),
            scale=float(self.scale),
            offset=int(self.offset),
        )
        if self.range and self.range[0] > self.range[1]:
            raise UsageError(f"range {self.range} is reversed")


def _pair(name: str, given: tuple[float, float] | None) -> tuple[float, float] | None:
    if given is None:
        return None
    if len(given) != 2 or not all(map(math.isfinite, given)):
        raise UsageError(f"{name} takes two finite numbers, not {given!r}")
    return float(given[0]), float(given[1])


Hints: TypeAlias = Mapping[str, Arg]


@dataclass(eq=False)
class Op:
    """An operator that can be recorded. Made once, by the decorator or by a hook."""

    name: str
    source: str = ""  # "module:qualname" of the function; a label, never imported
    parameters: tuple[str, ...] = ()  # names of the positional arguments
    defaults: Mapping[str, Any] = field(default_factory=dict)
    hints: Hints | Callable[..., Hints] = field(default_factory=dict)
    criteria: Criteria = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)
    random: bool = False
    uninitialised: bool = False  # its outputs are whatever the memory held
    real_integers: bool = False  # integer and boolean tensors count as `real`
    declares_writes: bool = False  # its hints name each input that it writes, small running statistics aside
    on_request: bool = False  # left out unless the mask names it
    framework: str | None = None  # whose state matters even to a call with no tensors

    @cached_property
    def is_method(self) -> bool:
        return self.parameters[:1] == ("self",) and self.framework is None  # ATen's `self` is a mere tensor

    @cached_property
    def is_plain(self) -> bool:
        """Whether its calls' arguments are recorded just as they come."""
        return not (self.is_method or callable(self.hints) or any(h.role == "context" for h in self.hints.values()))
