"""Calling a function once the program has imported a framework, without importing that framework first.

The library wrapt can do the same, but importing wrapt loads asyncio and ssl, which would slow the start of every
recorded program.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks_by_module: dict[str, list[Callable[[], None]]] = {}


def call_after_import(module_name: str, callback: Callable[[], None]) -> None:
    """Call `callback` once the top-level module has been imported. If it is imported already, call it now."""
    _callbacks_by_module.setdefault(module_name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if sys.modules.get(module_name) is not None:
        _run_callbacks(module_name)


def _run_callbacks(module_name: str) -> None:
    for callback in _callbacks_by_module.pop(module_name, ()):
        callback()


class _CallbackFinder:
    """An import finder that gives a `_CallbackLoader` to each module that has callbacks.

    It leaves the search itself to the later finders in `sys.meta_path`.
    """

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _callbacks_by_module:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _CallbackLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _CallbackLoader:
    """A wrapper around a module's real loader, which runs the callbacks after it has executed the module.

    It gives the module its real loader back first, so the module's code never sees the wrapper.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _run_callbacks(module.__spec__.name)


_FINDER = _CallbackFinder()
