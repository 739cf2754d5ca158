"""`@optrace.implements`, with which a function claims to implement an op."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from optrace.model.criteria import Criteria, parse_criteria
from optrace.model.dtypes import DTYPES, dtype_named
from optrace.model.errors import UsageError
from optrace.model.mask import OpMask

F = TypeVar("F")


class Claim(NamedTuple):
    """One use of `@optrace.implements`."""

    function: Any
    ops: OpMask  # a parsed list of op names and wildcard patterns; `op in ops` tells whether it covers an op
    dtypes: frozenset[str] | None  # None stands for all dtypes.
    framework: str | None  # the framework whose tensors the function wants
    clobbers: tuple[str, ...]  # the inputs that the function may overwrite or return
    criteria: Criteria  # the thresholds for errors
    # The globals of the module that used the decorator. They identify it even if it keeps no name for the function.
    module_globals: dict[str, Any]

    def covers_dtypes(self, input_dtypes: Sequence[str]) -> bool:
        """Return whether the claim covers a call whose inputs have these dtypes, in this order.

        A claim that lists floats is matched against the first float input, so indices that come first do not matter.
        A claim that lists integers is matched against the first input that is not a float.
        """
        if self.dtypes is None or not input_dtypes:
            return True
        # This set has True if the claim lists a float or complex dtype, and False if it lists any other dtype.
        listed_kinds = {DTYPES[name].is_float_or_complex for name in self.dtypes}
        for name in input_dtypes:
            if DTYPES[name].is_float_or_complex in listed_kinds:
                return name in self.dtypes
        return False


claims: list[Claim] = []  # all the claims that were made in this process


def implements(
    ops: str,
    *,
    dtypes: Iterable[Any] | None = None,
    framework: str | None = None,
    clobbers: Iterable[str] = (),
    criteria: str | Mapping[str, float] | None = None,
) -> Callable[[F], F]:
    """Declare, for replay, that a function implements an op. `ops` may list names and patterns, with `;` between.

    With `dtypes`, the function takes only cases whose first input has one of them. If only floats are listed, inputs
    that are not floats are passed over, and the other way round. With `framework`, the function gets its tensors in
    that framework, whichever one they were recorded in. It may overwrite or return the inputs that `clobbers` names.
    `criteria` are the thresholds for its errors, in place of the case's own.
    """
    if not isinstance(ops, str) or not ops.strip():
        raise UsageError('implements needs the name of an op, as in @optrace.implements("rms_norm")')
    dtype_names = None if dtypes is None else _dtype_names(dtypes)
    clobbered = (clobbers,) if isinstance(clobbers, str) else tuple(clobbers)
    thresholds = parse_criteria(criteria)
    module_globals = sys._getframe(1).f_globals

    def add_claim(function: F) -> F:
        claims.append(Claim(function, OpMask(ops), dtype_names, framework, clobbered, thresholds, module_globals))
        return function

    return add_claim


def _dtype_names(dtypes: Iterable[Any]) -> frozenset[str]:
    """Return optrace's names for dtypes that are given as strings, as a framework's dtypes or as scalar classes."""
    if isinstance(dtypes, str):
        dtypes = [dtypes]
    spellings = (getattr(dtype, "__name__", str(dtype)) for dtype in dtypes)
    return frozenset(dtype_named(spelling).name for spelling in spellings)
