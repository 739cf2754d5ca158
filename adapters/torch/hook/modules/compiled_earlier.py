"""Telling the user of `nn.Module`s that cannot be recorded, because they run in code that was compiled earlier.

Code that `torch.compile` made before recording began never calls optrace. But each compiled version of a function has
*guards*: the checks that decide whether that version can be used for a call. They are kept in a tree of *guard
managers*, with one manager for each object that the code has used. So the tree shows the classes of the modules in the
code. This file adds one more guard, which always passes and counts the runs.

The code is not compiled again, since that takes long and a program may forbid it.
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
        self._times_read = 0
        if self.class_names:
            # An epilogue guard runs after all others have passed. This one has no Python code, in which an exception
            # from a signal handler would be lost. The guard's argument becomes the default of `next`, and is unused.
            root_manager.add_epilogue_lambda_guard(partial(next, self._counter), ["optrace counts the runs"], None)

    def count_runs(self) -> int:
        """Return how often the version has run since this object was made."""
        self._times_read += 1  # Reading the counter advances it too.
        return next(self._counter) - self._times_read


@contextmanager
def reporting_earlier_compiled_modules() -> Iterator[None]:
    """Report the modules of any already compiled code that runs within the `with` block as not recorded.

    They are named in the summary that optrace prints at exit.
    """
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
    # These are weak references to the code of each function that has been compiled.
    code_references = getattr(getattr(compiler, "input_codes", None), "seen", ())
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
    """Return whether the class is a module with a `forward`. A container such as `ModuleList` has none."""
    is_module = isinstance(cls, type) and issubclass(cls, Module)
    return is_module and any("forward" in vars(base) for base in cls.__mro__ if base is not Module)
