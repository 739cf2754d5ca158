"""Naming the modules that run unrecorded in code which was compiled before `--hook modules` was attached.

Such code calls nothing of optrace's. But each compiled version of a function has *guards*, which are the checks that
decide whether it can be used for a call. They are kept in a tree of *guard managers*, with one for each object that the
code has used, so the tree shows the classes of its modules. One more guard, which always passes, counts the runs.

Nothing is compiled again, since that takes long and a program may forbid it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.nn import Module

from optrace.adapter_api import report_compiled_op


class _CompiledVersion:
    """One compiled version of a function: the names of its modules' classes, and a count of its runs."""

    def __init__(self, root_manager: Any) -> None:
        self.class_names = {cls.__name__ for cls in _guarded_classes(root_manager) if _is_callable_module(cls)}
        self._counter = count(1)
        self._readings = 0
        if self.class_names:
            # An epilogue guard runs after all others have passed. This one is a C function, because an exception that
            # a signal handler raised in a guard's Python code would be lost. `next` ignores the guard's argument.
            root_manager.add_epilogue_lambda_guard(partial(next, self._counter), ["optrace counts the runs"], None)

    def count_runs(self) -> int:
        self._readings += 1  # Reading the counter advances it too.
        return next(self._counter) - self._readings


@contextmanager
def reporting_earlier_compiled_modules() -> Iterator[None]:
    """Report as not recorded the modules in any code that is compiled already and that runs in the `with` block."""
    runs_before = {version: version.count_runs() for version in _compiled_versions()}
    try:
        yield
    finally:
        for version, runs in runs_before.items():
            if version.count_runs() > runs:
                for name in sorted(version.class_names):
                    report_compiled_op(name)


def _compiled_versions() -> Iterator[_CompiledVersion]:
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    code_references = getattr(getattr(compiler, "input_codes", None), "seen", ())  # weak ones, to all compiled code
    for code in filter(None, [reference() for reference in code_references]):
        for entry in torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code):
            guards: Any = entry.guard_manager
            if getattr(guards, "root", None) is None:  # This version is out of date.
                continue
            if not hasattr(guards, "optrace_version"):
                guards.optrace_version = _CompiledVersion(guards.root)
            yield guards.optrace_version


def _guarded_classes(manager: Any) -> Iterator[type]:
    """Yield the class of the object that a guard manager checks, and of those that the managers below it check."""
    yield manager.get_type_of_guarded_value()
    children = list(manager.get_child_managers())
    if hasattr(manager, "get_key_value_managers"):  # It checks a dict.
        children += [value_manager for _, value_manager in manager.get_key_value_managers().values()]
    for child in filter(None, children):
        yield from _guarded_classes(child)


def _is_callable_module(cls: Any) -> bool:
    """Return whether the class is a module that has a `forward`, which a `ModuleList`, for one, has not."""
    is_module = isinstance(cls, type) and issubclass(cls, Module)
    return is_module and any("forward" in vars(base) for base in cls.__mro__ if base is not Module)
