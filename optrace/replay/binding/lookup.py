"""Loading the user's modules, and finding an op's implementation in them."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from traceback import format_exception_only
from types import ModuleType
from typing import Any

from optrace.model.dtypes import DTYPES
from optrace.model.errors import Unsupported, UsageError, did_you_mean
from optrace.model.record import Record
from optrace.replay.binding.implementation import Implementation
from optrace.replay.binding.implements import Claim, claims
from optrace.runtime import adapters, stack
from optrace.runtime.names import find_exported


class NotImplementedHere(Unsupported):
    """No module has the op, or none has it for this dtype."""


class Library:
    """The modules given as `--impl`, or as `--ref`. The first one that has an op wins."""

    def __init__(self, names: Sequence[str]) -> None:
        self.modules = [import_user_module(name) for name in names]
        self._found: dict[tuple[Any, ...], Implementation] = {}

    def __bool__(self) -> bool:
        return bool(self.modules)

    def find(self, record: Record) -> Implementation:
        dtypes = tuple(dict.fromkeys(tensor.dtype for tensor in record.tensors.values()))
        key = (record.op, record.source, dtypes)
        if key not in self._found:
            self._found[key] = self._look_up(record, dtypes)
        return self._found[key]

    def _look_up(self, record: Record, dtypes: tuple[str, ...]) -> Implementation:
        offered: set[str] = set()
        for module in self.modules:
            modules = [module, *self.modules]
            claimed = _claims_on(record.op, module)
            for claim in claimed:
                if _takes(claim, dtypes):
                    return Implementation(claim.function, modules, claim.framework)
                offered |= claim.dtypes or set()
            if not claimed and (function := _defined(record, module)):
                return Implementation(function, modules)
        if offered:
            raise NotImplementedHere(
                f"{record.op} is implemented for {', '.join(sorted(offered))}, not for {dtypes[0]}"
            )
        names = (name for module in self.modules for name, value in vars(module).items() if callable(value))
        raise NotImplementedHere(f"{record.op} is not implemented{did_you_mean(record.op, names)}")


class Single(Library):
    """One function, for every op: what `optrace.check` is given."""

    def __init__(self, function: Any) -> None:
        super().__init__([])
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        self.modules = [module] if module and module.__name__.partition(".")[0] not in sys.stdlib_module_names else []
        self._function = function

    def __bool__(self) -> bool:
        return True

    def _look_up(self, record: Record, dtypes: tuple[str, ...]) -> Implementation:
        own = [claim for claim in claims if claim.function is self._function]
        if own and not any(_takes(claim, dtypes) for claim in own):
            raise NotImplementedHere(f"{record.op} is not implemented for {dtypes[0]}")
        return Implementation(self._function, self.modules, own[0].framework if own else None)


def _claims_on(op: str, module: ModuleType) -> list[Claim]:
    """Names before patterns, and claims on certain dtypes before those on all."""
    members = {id(value) for value in vars(module).values()}
    own = (claim for claim in claims if claim.module == module.__name__ or id(claim.function) in members)
    matching = (claim for claim in own if op in claim.ops)
    return sorted(matching, key=lambda claim: (not claim.ops.choose(op).by_name, claim.dtypes is None))


def _takes(claim: Claim, dtypes: tuple[str, ...]) -> bool:
    if claim.dtypes is None or not dtypes:
        return True
    # A claim on float types alone is about the data, not about indices that happen to come first.
    kinds = {DTYPES[name].inexact for name in claim.dtypes}
    return next((name for name in dtypes if DTYPES[name].inexact in kinds), None) in claim.dtypes


def _defined(record: Record, module: ModuleType) -> Any:
    custom = (
        adapters.builtins(name).defined_by(record.op, module) for name in adapters.imported_frameworks("builtins")
    )
    found = chain([_decorated(record.op, module), _named(record, module)], custom)
    return next((function for function in found if function is not None), None)


def _decorated(op: str, module: ModuleType) -> Any:
    return next(
        (f for f in _functions(module) if getattr(getattr(f, "__optrace_op__", None), "name", None) == op), None
    )


def _functions(module: ModuleType) -> Iterator[Any]:
    for value in list(vars(module).values()):
        if isinstance(value, type):
            yield from map(_unbound, vars(value).values())
        elif _is_runnable(value):
            yield value


def _named(record: Record, module: ModuleType) -> Any:
    """By the op's name, or by the function's own part of it: `convolve` for `scipy.signal.convolve`."""
    own_name = record.source.partition(":")[2]
    names = [record.op, record.op.removeprefix(f"{module.__name__}.")]
    if f".{own_name}." in f"{record.op}.":
        names.append(own_name)
    functions = (_unbound(find_exported(module, name)) for name in names)
    return next((f for f in functions if _is_runnable(f)), None)


def _is_runnable(value: Any) -> bool:
    return (callable(value) and not isinstance(value, type)) or adapters.kernels_of(value) is not None


def _unbound(member: Any) -> Any:
    return member.__func__ if isinstance(member, classmethod | staticmethod) else member


def import_user_module(name: str) -> ModuleType:
    """A module's name, or the path of a `.py` file."""
    is_file = name.endswith(".py") or os.sep in name
    if is_file and not os.path.isfile(name):
        raise UsageError(f"{name}: no such file")
    folder = os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        with stack.paused():
            return _import_file(Path(name).resolve()) if is_file else importlib.import_module(name)
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise UsageError(f"cannot import {name}: {''.join(format_exception_only(error)).strip()}") from error


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    while name in sys.modules:  # the kernel and its reference may both be called ops.py
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
