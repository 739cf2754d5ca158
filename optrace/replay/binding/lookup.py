"""Finding the function that implements an op.

In each of the user's modules, the search is for a claim by `@optrace.implements`, then for a function that
`@optrace.op` gave the op's name, then for a function of that name, and last for a custom op of a framework.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, Protocol

from optrace.model.errors import Unsupported, did_you_mean
from optrace.model.record import Record
from optrace.replay.binding.implementation import Implementation
from optrace.replay.binding.implements import Claim, claims
from optrace.replay.binding.modules import import_user_module
from optrace.runtime import adapters
from optrace.runtime.names import find_exported


class NoImplementation(Unsupported):
    """The error for an op that no module implements, or that none implements for this dtype."""


class Implementations(Protocol):
    """A place in which to look for the kernel, or for the reference, of a case."""

    def find(self, record: Record) -> Implementation:
        """Return the implementation of the record's op. Raises `NoImplementation` if there is none."""


class UserModules:
    """The modules that were given as `--impl`, or as `--ref`. The first module that has an op is used."""

    def __init__(self, names: Sequence[str]) -> None:
        self._modules = [import_user_module(name) for name in names]
        self._cache: dict[tuple[str, str, tuple[str, ...]], Implementation] = {}

    def find(self, record: Record) -> Implementation:
        dtypes = _input_dtypes(record)
        key = (record.op, record.source, dtypes)
        if key not in self._cache:
            self._cache[key] = self._search(record, dtypes)
        return self._cache[key]

    def _search(self, record: Record, dtypes: tuple[str, ...]) -> Implementation:
        other_dtypes: set[str] = set()
        for module in self._modules:
            class_modules = [module, *self._modules]
            module_claims = _claims_on(record.op, module)
            for claim in module_claims:
                if claim.covers_dtypes(dtypes):
                    return Implementation(claim.function, class_modules, claim.framework)
                other_dtypes.update(claim.dtypes or ())
            if not module_claims and (function := _find_unclaimed(record, module)) is not None:
                return Implementation(function, class_modules)
        if other_dtypes:
            listed = ", ".join(sorted(other_dtypes))
            raise NoImplementation(f"{record.op} is implemented for {listed}, not for {dtypes[0]}")
        names = (name for module in self._modules for name, value in vars(module).items() if callable(value))
        raise NoImplementation(f"{record.op} is not implemented{did_you_mean(record.op, names)}")


class SingleFunction:
    """One function that is taken to implement every op. This is what `optrace.check` is given."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def find(self, record: Record) -> Implementation:
        dtypes = _input_dtypes(record)
        its_claims = [claim for claim in claims if claim.function is self._function]
        if its_claims and not any(claim.covers_dtypes(dtypes) for claim in its_claims):
            raise NoImplementation(f"{record.op} is not implemented for {dtypes[0]}")
        framework = its_claims[0].framework if its_claims else None
        return Implementation(self._function, self._class_modules(), framework)

    def _class_modules(self) -> list[ModuleType]:
        """Return the function's module, unless it is the standard library's, whose classes a case may not name."""
        module = sys.modules.get(getattr(self._function, "__module__", None) or "")
        if module is None or module.__name__.partition(".")[0] in sys.stdlib_module_names:
            return []
        return [module]


@lru_cache(4096)
def find_builtin(op: str) -> Implementation | None:
    """Return the op itself if a framework brings it, as PyTorch does ATen's. Raises `Unsupported` if it may not run."""
    builtins = adapters.builtins_of(op)
    return Implementation(builtins.function(op), is_builtin=True) if builtins else None


def _input_dtypes(record: Record) -> tuple[str, ...]:
    """Return each dtype once, in the order of the inputs."""
    return tuple(dict.fromkeys(tensor.dtype for tensor in record.tensors.values()))


def _claims_on(op: str, module: ModuleType) -> list[Claim]:
    """Return the module's claims on the op, best first: names before patterns, then certain dtypes before all."""
    member_ids = {id(value) for value in vars(module).values()}
    its_claims = (claim for claim in claims if claim.module == module.__name__ or id(claim.function) in member_ids)
    matching = (claim for claim in its_claims if op in claim.ops)
    return sorted(matching, key=lambda claim: (not claim.ops.choose(op).by_name, claim.dtypes is None))


def _find_unclaimed(record: Record, module: ModuleType) -> Any:
    for find in (_find_decorated, _find_by_function_name, _find_custom_op):
        function = find(record, module)
        if function is not None:
            return function
    return None


def _find_decorated(record: Record, module: ModuleType) -> Any:
    for function in _functions_and_methods(module):
        op = getattr(function, "__optrace_op__", None)
        if getattr(op, "name", None) == record.op:
            return function
    return None


def _functions_and_methods(module: ModuleType) -> Iterator[Any]:
    for value in list(vars(module).values()):
        if isinstance(value, type):
            yield from map(_unwrap_method, vars(value).values())
        elif _is_runnable(value):
            yield value


def _find_by_function_name(record: Record, module: ModuleType) -> Any:
    """Look for the op's name, and for the function's own part of it: `convolve` for `scipy.signal.convolve`."""
    names = [record.op, record.op.removeprefix(f"{module.__name__}.")]
    recorded_function = record.source.partition(":")[2]
    if f".{recorded_function}." in f"{record.op}.":
        names.append(recorded_function)
    for name in names:
        function = _unwrap_method(find_exported(module, name))
        if _is_runnable(function):
            return function
    return None


def _find_custom_op(record: Record, module: ModuleType) -> Any:
    for framework in adapters.imported_frameworks("builtins"):
        function = adapters.builtins(framework).defined_by(record.op, module)
        if function is not None:
            return function
    return None


def _is_runnable(value: Any) -> bool:
    is_function = callable(value) and not isinstance(value, type)
    return is_function or adapters.kernels_of(value) is not None


def _unwrap_method(member: Any) -> Any:
    return member.__func__ if isinstance(member, classmethod | staticmethod) else member
