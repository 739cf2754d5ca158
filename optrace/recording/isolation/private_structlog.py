"""Importing the logging library structlog without any effect that the program could see.

structlog imports the library rich if that is installed, and rich draws numbers from the global `random` generator as it
loads. That would change the program's random numbers. Restoring the generator afterwards would repeat the numbers that
other threads drew meanwhile. So optrace loads structlog without rich, and removes that copy from `sys.modules`. If the
program imports structlog later, it gets a new copy that can use rich.
"""

import sys
from importlib import import_module
from threading import get_ident
from typing import Any


class _RichBlocker:
    """An import finder that makes `import rich` fail, but only in the thread that made the finder."""

    def __init__(self) -> None:
        self._thread = get_ident()

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if get_ident() == self._thread and _package_of(name) == "rich":
            raise ModuleNotFoundError(name, name=name)


def import_structlog() -> Any:
    """Return the `structlog` module: the program's copy if it has imported one, and otherwise a private copy."""
    if "structlog" in sys.modules:
        return import_module("structlog")
    earlier_modules = set(sys.modules)
    blocker = _RichBlocker()
    # The list is replaced and not changed, because another thread may be going through it.
    sys.meta_path = [blocker, *sys.meta_path]
    try:
        return import_module("structlog")
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not blocker]
        _forget_modules(set(sys.modules) - earlier_modules)


def _forget_modules(new_names: set[str]) -> None:
    """Remove structlog from `sys.modules`, and also the new submodules of any package that failed to load.

    If asyncio fails to load and its submodules stay, then every later import of asyncio fails too.
    """
    for name in new_names:
        package = _package_of(name)
        if package == "structlog" or package not in sys.modules:
            sys.modules.pop(name, None)


def _package_of(module_name: str) -> str:
    return module_name.partition(".")[0]
