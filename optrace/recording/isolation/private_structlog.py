"""Importing structlog without a trace that the program could see.

structlog imports rich if it can, and rich draws from the program's `random` stream as it loads. Putting the stream
back would repeat the numbers that other threads drew meanwhile. So optrace loads structlog without rich, and keeps
that copy to itself. If the program imports structlog later, it gets a whole one, just as it would without capture.
"""

import sys
from importlib import import_module
from threading import get_ident
from typing import Any


class _RichBlocker:
    """An import finder that refuses rich to the thread that made the finder."""

    def __init__(self) -> None:
        self._thread = get_ident()

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if get_ident() == self._thread and _package_of(name) == "rich":
            raise ModuleNotFoundError(name, name=name)


def import_structlog() -> Any:
    """Return the `structlog` module: the program's if it has imported one, and else a private copy."""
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
    """Unload structlog, and the parts of any package that failed to load: asyncio's would break each later import."""
    for name in new_names:
        package = _package_of(name)
        if package == "structlog" or package not in sys.modules:
            sys.modules.pop(name, None)


def _package_of(module_name: str) -> str:
    return module_name.partition(".")[0]
