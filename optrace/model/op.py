"""`Op` and `Arg`, which say what is known about an operator and its arguments before it is called.

Every program that imports optrace loads this module, so it must not import NumPy or any other large package.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

from optrace.model.criteria import Criteria
from optrace.model.dtypes import dtype_named
from optrace.model.errors import UsageError
from optrace.model.layouts import layout_named

# What a call does with an argument. It reads an "in", writes an "out", and does both to an "inout". The values of a
# "scratch" buffer mean nothing. A "context", such as a stream or a handle, is not recorded.
Role: TypeAlias = Literal["in", "out", "inout", "scratch", "context"]


@dataclass(frozen=True, kw_only=True)
class Arg:
    """Hints about one argument of an op: facts that optrace cannot see in the argument itself.

    To replay a call, optrace generates random values for each tensor whose values were not recorded. `range` (low
    included, high not) or `gaussian` (mean, standard deviation) says how to generate them. `real` says that the
    argument needs its real values, because random ones would be invalid, as with indices.

    `position`, `scale` and `offset` describe a quantised tensor, in which a stored `q` stands for `(q - offset) *
    2**position / scale`. `layout` names the axes, as in `"NCHW"`. `onchip_dtype` is the dtype in which the kernel
    computes, if that differs from the argument's dtype.

    `rows` has the indices, along the first dimension, of the rows that the call touches, such as its pages of a KV
    cache. Only those rows are recorded. It may be an integer tensor of any shape, a boolean mask, or nested lists.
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
    # `==` ignores the indices, so that calls which differ only in the rows they touch can share one description.
    rows: Any = field(default=None, compare=False)
    has_rows: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.role not in (None, *get_args(Role)):
            raise UsageError(f"unknown role {self.role!r}; the roles are {', '.join(get_args(Role))}")
        if self.range is not None and self.gaussian is not None:
            raise UsageError("give an Arg either range or gaussian, not both")
        self._normalise()
        if self.range is not None:
            low, high = self.range
            if low > high:
                raise UsageError(f"range {self.range} is reversed")

    def _normalise(self) -> None:
        """Make the fields hashable and fit for JSON. Callers may pass lists, NumPy scalars or a framework's dtypes."""
        fields = vars(self)  # the class is frozen, so its attributes cannot be assigned
        fields["range"] = _finite_pair("range", self.range)
        fields["gaussian"] = _finite_pair("gaussian", self.gaussian)
        fields["layout"] = layout_named(self.layout)
        if self.onchip_dtype:
            fields["onchip_dtype"] = dtype_named(str(self.onchip_dtype)).name
        fields["position"] = int(self.position)
        fields["scale"] = float(self.scale)
        fields["offset"] = int(self.offset)
        fields["has_rows"] = self.rows is not None

    def without_indices(self) -> "Arg":
        """Return an equal hint with `rows=None`, which does not keep the program's tensor of indices alive."""
        hint = object.__new__(Arg)  # this runs on every call, and the constructor would check each field again
        vars(hint).update(vars(self), rows=None)
        return hint


def _finite_pair(name: str, given: tuple[float, float] | None) -> tuple[float, float] | None:
    if given is None:
        return None
    if len(given) != 2 or not all(map(math.isfinite, given)):
        raise UsageError(f"{name} takes two finite numbers, not {given!r}")
    return float(given[0]), float(given[1])


Hints: TypeAlias = Mapping[str, Arg]  # by the argument's name


@dataclass(eq=False)
class Op:
    """An operator that can be recorded. It is made once, by `@optrace.op` or for a framework's op, and then reused."""

    name: str
    source: str = ""  # "module:qualname" of the function. It is only a label, and is never imported.
    parameters: tuple[str, ...] = ()  # names of the positional arguments
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The hints, or a function that takes each call's arguments and returns the hints for that call.
    hints: Hints | Callable[..., Hints] = field(default_factory=dict)
    criteria: Criteria = field(default_factory=dict)  # how close its outputs must be to the expected ones
    meta: Mapping[str, Any] = field(default_factory=dict)  # free-form notes, which are copied into each recorded call
    random: bool = False  # its outputs depend on a random generator
    uninitialised: bool = False  # its outputs are uninitialised memory
    real_integers: bool = False  # each of its integer and boolean tensors counts as having `Arg(real=True)`
    declares_writes: bool = False  # every input that it writes has a hint that says so
    on_request: bool = False  # it is recorded only if the user selects it by name, not by a pattern
    # The framework that dispatches it. That framework's settings are recorded even if a call has no tensors.
    framework: str | None = None
    class_name: str | None = None  # the qualified name of the class in whose body its function was defined

    @property
    def is_dispatched_by_framework(self) -> bool:
        """Whether a framework dispatches the op, as PyTorch does `aten.add`. It is false for a decorated function."""
        return self.framework is not None

    def is_called_on(self, first_argument: object) -> bool:
        """Return whether the op is a method of `first_argument`, even if its first parameter is not named `self`."""
        if self._starts_with_self:
            return True
        return any(cls.__qualname__ == self.class_name for cls in type(first_argument).__mro__)

    @cached_property
    def _starts_with_self(self) -> bool:
        """Whether the first parameter is a method's `self`. In ops like `aten.add`, `self` is an ordinary argument."""
        return self.parameters[:1] == ("self",) and self.framework is None

    @cached_property
    def has_plain_arguments(self) -> bool:
        """Whether the arguments can be recorded as they are.

        They cannot if the op is a method, has a "context" argument, or gets its hints from a function.
        """
        if self._starts_with_self or self.class_name or callable(self.hints):
            return False
        return all(hint.role != "context" for hint in self.hints.values())
