"""`Op` and `Arg`, which say what is known about an operator and its arguments before it is called.

This module loads while capture is off, so it imports only the standard library.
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

    `range` (low included, high not) or `gaussian` (mean, standard deviation) says how to generate values
    that were not kept. `real` marks values that cannot be made up, such as indices. `position`, `scale` and
    `offset` describe a quantised tensor, in which a stored `q` stands for `(q - offset) * 2**position / scale`.
    `layout` names the axes, as in `"NCHW"`. `onchip_dtype` is the dtype in which the kernel computes, if it differs.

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
    # Hints that differ only in their indices are equal, so that a new page table does not make a new kind of call.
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
        """Return an equal hint that does not refer to the program's tensor of indices, and so can be kept for long."""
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
    """An operator that can be recorded. `@optrace.op` or an adapter makes it once, and uses it for every call."""

    name: str
    source: str = ""  # "module:qualname" of the function. It is only a label, and is never imported.
    parameters: tuple[str, ...] = ()  # names of the positional arguments
    defaults: Mapping[str, Any] = field(default_factory=dict)
    hints: Hints | Callable[..., Hints] = field(default_factory=dict)  # a function gets each call's arguments
    criteria: Criteria = field(default_factory=dict)  # how close its outputs must be to the expected ones
    meta: Mapping[str, Any] = field(default_factory=dict)  # free-form notes, which are copied into its cases
    random: bool = False  # its outputs depend on a random generator
    uninitialised: bool = False  # its outputs are uninitialised memory
    real_integers: bool = False  # its integer and boolean tensors cannot be made up, as with `Arg(real=True)`
    declares_writes: bool = False  # its hints name every input that it writes, except statistics like batch norm's
    on_request: bool = False  # it is recorded only if the user selects it by name, not by a pattern
    framework: str | None = None  # the framework that dispatches it, whose settings matter even without tensors
    class_name: str | None = None  # the qualified name of the class in whose body its function was defined

    @property
    def is_frameworks_own(self) -> bool:
        """Whether a framework dispatches the op, as PyTorch does `aten.add`. A decorated function is the user's."""
        return self.framework is not None

    def is_called_on(self, first_argument: object) -> bool:
        """Return whether the op is a method, and its first argument is the instance, whatever that is named."""
        if self._starts_with_self:
            return True
        return any(cls.__qualname__ == self.class_name for cls in type(first_argument).__mro__)

    @cached_property
    def _starts_with_self(self) -> bool:
        """Whether the first parameter is `self`. In a framework's own ops, that is an ordinary argument."""
        return self.parameters[:1] == ("self",) and self.framework is None

    @cached_property
    def has_plain_arguments(self) -> bool:
        """Whether the arguments can be recorded as they are.

        They cannot if the op is a method, has a "context" argument, or gets its hints from a function.
        """
        if self._starts_with_self or self.class_name or callable(self.hints):
            return False
        return all(hint.role != "context" for hint in self.hints.values())
