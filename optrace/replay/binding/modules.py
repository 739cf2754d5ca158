"""Importing the modules that the user names with `--impl` (kernels) and `--ref` (references).

The import may run in a worker process. A `StageMonitor` tells the parent process what the worker is doing.
"""

import importlib
import importlib.util
import os
import sys
from itertools import takewhile
from pathlib import Path
from traceback import format_exception_only
from types import ModuleType
from typing import NamedTuple

from optrace.model.errors import UsageError
from optrace.replay.binding.hidden_packages import explain_hidden_package
from optrace.replay.binding.import_scope import ImportScope
from optrace.replay.monitor import ProcessStage, StageMonitor
from optrace.runtime import adapters, stack


class UserModule(NamedTuple):
    """A module of the user's. `scope` has the module's own `sys.path` and packages: enter it before its code runs."""

    module: ModuleType
    scope: ImportScope


_imported: dict[str, UserModule] = {}  # A module that is both kernel and reference is imported once.


def is_file_name(name: str) -> bool:
    """Return whether the user means the path of a file, and not the name of a module."""
    return name.endswith(".py") or os.sep in name


def import_user_module(name: str | ModuleType, stage_monitor: StageMonitor) -> UserModule:
    """Import a module by its name, or a `.py` file by its path. Raises `UsageError` if that fails.

    `stage_monitor` is told of the import and of its progress, so that the parent process can time it and explain a
    crash.
    """
    if isinstance(name, ModuleType):  # The program has imported it already.
        return UserModule(name, ImportScope([]))
    if name not in _imported:
        _imported[name] = _import_in_new_scope(name, stage_monitor)
    return _imported[name]


def _import_in_new_scope(name: str, stage_monitor: StageMonitor) -> UserModule:
    is_file = is_file_name(name)
    if is_file and not os.path.isfile(name):
        raise UsageError(f"{name}: no such file")
    scope = ImportScope(_folders_to_search(Path(os.path.abspath(name))) if is_file else [os.getcwd()])
    registered_before = _registered_ops()
    stage_monitor.begin_stage(ProcessStage.IMPORTING_USER_MODULES)
    try:
        # `stack.paused` keeps the calls that the module makes while it loads from being recorded.
        with (
            scope.loading(on_progress=lambda: stage_monitor.begin_stage(ProcessStage.IMPORTING_USER_MODULES)),
            stack.paused(),
        ):
            module = _import_file(Path(name).resolve()) if is_file else importlib.import_module(name)
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        message = "".join(format_exception_only(error)).strip()
        raise UsageError(f"cannot import {name}: {message}{explain_hidden_package(error)}") from error
    stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)
    for op, definition in _registered_ops().items():
        if registered_before.get(op, definition) is not definition:
            raise UsageError(
                f"{name} registers the op {op} again, so every module would run this version of it; "
                "compare with the recorded results, or save the reference's results with `optrace golden`"
            )
    return UserModule(module, scope)


def _registered_ops() -> dict[str, object]:
    """Return the custom ops that frameworks know. Such an op is global: a process can have only one version of it."""
    # An adapter is optrace's interface to one framework. These are the imported ones that can list their custom ops.
    imported_adapters = adapters.adapters_with_op_semantics()
    return {op: definition for adapter in imported_adapters for op, definition in adapter.custom_ops().items()}


def _packages_around(file: Path) -> list[Path]:
    """Return the folders of the packages that the file lies in, outermost first."""
    return list(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))[::-1]


def _folders_to_search(file: Path) -> list[str]:
    """Return the folders to put first in `sys.path`: the file's own, and the one that holds its top package.

    With these, a file in a package imports its own package, and not another checkout or an installed version of it.
    """
    packages = _packages_around(file)
    return [str(file.parent), str(packages[0].parent)] if packages else [str(file.parent)]


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    while name in sys.modules:  # The kernel and its reference may both be called ops.py.
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = importlib.util.module_from_spec(spec)
    module.__package__ = ".".join(folder.name for folder in _packages_around(path))  # for relative imports
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
