"""`@optrace.implements`."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from optrace.model.dtypes import dtype_named
from optrace.model.errors import UsageError
from optrace.model.mask import Mask

F = TypeVar("F")


class Claim(NamedTuple):
    function: Any
    ops: Mask
    dtypes: frozenset[str] | None
    framework: str | None
    module: str  # the one that made the claim, which need not keep a name for the function


claims: list[Claim] = []


def implements(ops: str, *, dtypes: Iterable[Any] | None = None, framework: str | None = None) -> Callable[[F], F]:
    """Declare that a function implements an op, or each op of a mask, for replay.

    With `dtypes`, it takes only cases whose first input has one of them. With `framework`, it gets its tensors
    in that framework, whichever one they were recorded in.
    """
    if not isinstance(ops, str) or not ops.strip():
        raise UsageError('implements needs the name of an op, as in @optrace.implements("rms_norm")')
    given = [dtypes] if isinstance(dtypes, str) else dtypes
    names = None if given is None else frozenset(dtype_named(getattr(d, "__name__", str(d))).name for d in given)
    module = sys._getframe(1).f_globals.get("__name__", "")

    def claim(function: F) -> F:
        claims.append(Claim(function, Mask(ops), names, framework, module))
        return function

    return claim
