"""Explaining an exception that came about because a file of the user's hides an installed package.

Python searches the user's folder before the installed packages. So if that folder has a `kernels.py`, a library that
imports the package `kernels` gets that file, and fails with a message that does not say why.
"""

import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from traceback import walk_tb
from types import ModuleType

from optrace.runtime.names import LIBRARY_FOLDERS

# In a traceback, frames of these packages may lie between an `import` statement and the module that it loads.
_IMPORT_MACHINERY = ("importlib", "optrace")


def explain_hidden_package(error: BaseException) -> str:
    """Return a clause to append to the error's message if a hidden package caused the error, and else an empty text."""
    for name in _modules_that_libraries_could_not_use(error):
        file = _file_that_hides(name.partition(".")[0])
        if file:
            return (
                f"; {file} hides the installed package `{file.stem}`, which a library imports, "
                f"so give that file another name, such as my_{file.name}"
            )
    return ""


def _modules_that_libraries_could_not_use(error: BaseException) -> Iterator[str]:
    """Yield the name of each module that an installed library failed on, in this error or in those that led to it."""
    for each_error in _errors_that_led_to(error):
        is_in_library = False
        for frame, _ in walk_tb(each_error.__traceback__):
            module_name = frame.f_globals.get("__name__", "")
            if is_in_library and frame.f_code.co_name == "<module>":  # The library was importing this module.
                yield module_name
            if module_name.partition(".")[0] not in _IMPORT_MACHINERY:
                is_in_library = _is_installed(frame.f_code.co_filename)
        if is_in_library and isinstance(each_error, ImportError):
            yield each_error.name or ""
        if is_in_library and isinstance(each_error, AttributeError) and isinstance(each_error.obj, ModuleType):
            yield each_error.obj.__name__


def _errors_that_led_to(error: BaseException) -> list[BaseException]:
    """Return the error, the one that was being handled when it was raised, and so on."""
    errors = [error]
    while (earlier := errors[-1].__cause__ or errors[-1].__context__) and earlier not in errors:
        errors.append(earlier)
    return errors


def _file_that_hides(package: str) -> Path | None:
    """Return the user's file that Python finds in place of the installed package of this name, if there is one."""
    library_folders = [folder for folder in sys.path if _is_installed(folder)]
    if not package or PathFinder.find_spec(package, library_folders) is None:
        return None
    spec = PathFinder.find_spec(package)
    if spec is None or spec.origin is None or spec.submodule_search_locations or _is_installed(spec.origin):
        return None
    return Path(spec.origin)


def _is_installed(path: str) -> bool:
    """Return whether the path lies in a folder such as `site-packages`."""
    return not LIBRARY_FOLDERS.isdisjoint(path.split(os.sep))
