"""Keeping the imports of the user's modules apart, so that each of them runs its own code.

A kernel and its reference often import different files of the same name: a `helpers.py` beside each, or two checkouts
of one package. Python would give both the one that was loaded first, and a wrong kernel would be compared with
itself. So each module gets a scope, with its own `sys.path`. Entering a scope swaps, in `sys.modules`, just those
packages that the scope would find in another file. All other packages are shared.
"""

import builtins
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeAlias

from optrace.runtime.types import registered_types

# Where a top-level package comes from: its file, or for a namespace package, its first folder.
_Location: TypeAlias = str | None


class _ProcessImports:
    """What this process has imported since its first scope began. Packages from before that are never swapped."""

    def __init__(self) -> None:
        self.current_scope: ImportScope | None = None
        self.original_path: list[str] = []
        # For each package, the version that is in `sys.modules`, or that the next import will put there.
        self.active_locations: dict[str, _Location] = {}
        self._packages_from_before_scopes: set[str] = set()
        self._swapped_out_modules: dict[tuple[str, _Location], dict[str, ModuleType]] = {}
        self._module_count = 0  # the length of `sys.modules` when it was last searched

    def begin(self) -> None:
        self.original_path = list(sys.path)
        self._packages_from_before_scopes = {*sys.modules, *sys.stdlib_module_names}

    def find_new_packages(self) -> dict[str, _Location]:
        """Return the packages that were first loaded since the last call."""
        if len(sys.modules) == self._module_count:
            return {}
        self._module_count = len(sys.modules)
        names = [
            name for name in list(sys.modules) if "." not in name and name not in self._packages_from_before_scopes
        ]
        new = {name: _location_of_loaded(name) for name in names if name not in self.active_locations}
        self.active_locations |= new
        return new

    def swap(self, package: str, wanted: _Location) -> None:
        """Take the package and its submodules out of `sys.modules`. Put in the wanted version, if it was loaded."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] == package]
        self._swapped_out_modules[package, self.active_locations[package]] = {
            name: sys.modules.pop(name) for name in names
        }
        sys.modules.update(self._swapped_out_modules.pop((package, wanted), {}))
        self.active_locations[package] = wanted
        self._module_count = len(sys.modules)


process_imports = _ProcessImports()
# Entering a scope changes `sys.path` and `sys.modules` for all threads. So only the holder of this lock may do it.
scope_lock = threading.RLock()


class ImportScope:
    """The search path, the packages and the working folder of one module that the user named."""

    def __init__(self, folders: list[str]) -> None:
        if process_imports.current_scope is None:
            process_imports.begin()
        self._path = [*folders, *process_imports.original_path]
        self._locations: dict[str, _Location] = {}  # where this scope finds each package that any scope loaded
        self._registered_types: list[type] = []
        self.working_folder: str | None = None  # set if the module changed the working folder while it loaded

    def enter(self) -> None:
        """Make imports resolve as this scope's module expects, until another scope is entered."""
        with scope_lock:
            if process_imports.current_scope is not self:
                self._take_over_from(process_imports.current_scope)

    def _take_over_from(self, previous: "ImportScope | None") -> None:
        """Save the state of the previous scope, and install this scope's `sys.path` and packages."""
        if previous is not None:
            previous._locations |= process_imports.find_new_packages()
            previous._path = list(sys.path)
        process_imports.current_scope = self
        sys.path[:] = self._path
        self._swap_packages()
        # `registered_types` has the classes given to `optrace.register_type`. If two share a name, the later is used,
        # so the classes that this scope's module registered are moved to the end.
        for cls in self._registered_types:
            registered_types[cls] = registered_types.pop(cls)

    @contextmanager
    def loading(self, on_progress: Callable[[], None]) -> Iterator[None]:
        """Enter the scope while its module is imported. `on_progress` is called whenever another module has loaded."""
        self.enter()
        packages_of_other_scopes = list(process_imports.active_locations)
        registered_before, folder_before = set(registered_types), os.getcwd()
        real_import = builtins.__import__

        def watched_import(*args: Any, **kwargs: Any) -> ModuleType:
            if process_imports.current_scope is self and sys.path != self._path:
                self._follow_new_path(packages_of_other_scopes)
            module_count = len(sys.modules)
            module = real_import(*args, **kwargs)
            if len(sys.modules) != module_count:
                on_progress()
            return module

        builtins.__import__ = watched_import
        try:
            yield
        finally:
            builtins.__import__ = real_import
            self._registered_types = [cls for cls in registered_types if cls not in registered_before]
            if os.getcwd() != folder_before:
                self.working_folder = os.getcwd()
                os.chdir(folder_before)

    def _follow_new_path(self, packages_of_other_scopes: list[str]) -> None:
        """Look up the other scopes' packages again, because the module has changed `sys.path`."""
        self._path = list(sys.path)
        self._locations |= process_imports.find_new_packages()
        for package in packages_of_other_scopes:
            self._locations.pop(package, None)
        self._swap_packages()

    def _swap_packages(self) -> None:
        """Replace each loaded package for which this scope's `sys.path` finds another file."""
        if len(self._locations) < len(process_imports.active_locations):
            for package in process_imports.active_locations.keys() - self._locations.keys():
                self._locations[package] = _find_location(package) or process_imports.active_locations[package]
        if self._locations == process_imports.active_locations:
            return
        for package, wanted in self._locations.items():
            if wanted != process_imports.active_locations[package]:
                process_imports.swap(package, wanted)


def _location_of_loaded(package: str) -> _Location:
    return _location_in(getattr(sys.modules.get(package), "__spec__", None))


def _find_location(package: str) -> _Location:
    """Return where importing the package would find it now, if it were not loaded already."""
    for finder in sys.meta_path:
        if spec := finder.find_spec(package, None):
            return _location_in(spec)
    return None


def _location_in(spec: Any) -> _Location:
    if spec is None:
        return None
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    return os.path.realpath(place) if place else None
