"""Importing the modules that the user names with `--impl` and `--ref`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from traceback import format_exception_only
from types import ModuleType

from optrace.model.errors import UsageError
from optrace.runtime import stack


def is_file_name(name: str) -> bool:
    """Return whether the user means the path of a file, and not the name of a module."""
    return name.endswith(".py") or os.sep in name


def import_user_module(name: str) -> ModuleType:
    """Import a module by its name, or a `.py` file by its path. Raises `UsageError` if that fails."""
    is_file = is_file_name(name)
    if is_file and not os.path.isfile(name):
        raise UsageError(f"{name}: no such file")
    folder = os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        with stack.paused():
            return _import_file(Path(name).resolve()) if is_file else importlib.import_module(name)
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        message = "".join(format_exception_only(error)).strip()
        raise UsageError(f"cannot import {name}: {message}") from error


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
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
