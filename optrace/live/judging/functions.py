"""Finding the user's kernel and reference for a live call, among the modules given as `impl` and `ref`.

An `Implementation` wraps a function that was found. A `Record` is the content of a case, and a `ReplayOptions` has
replay's options. A *claim* is one use of `@optrace.implements`. A module's *scope* is its own `sys.path` and packages.

A *live* call is one that the running program is making. `program_scope.left_for_a_while()` restores the program's own
`sys.path` and packages at the end of its block. `UserModules` imports modules and searches them; `NoMonitor` means that
nobody is told of its progress. `MistypedName` is raised for a name that looks like a slip, and `Unsupported` declines a
call. An implementation `is_builtin` if it is a framework's own op.
"""

import sys
from copy import copy
from pathlib import Path
from types import ModuleType

from optrace.live.options import WatchOptions
from optrace.model.criteria import parse_criteria
from optrace.model.errors import did_you_mean
from optrace.model.nodes import find_tagged
from optrace.model.record import Record
from optrace.replay.binding.implementation import Implementation, MistypedName
from optrace.replay.binding.implements import claims
from optrace.replay.binding.import_scope import scope_lock
from optrace.replay.binding.lookup import NoImplementation, UserModules
from optrace.replay.binding.program_scope import ProgramScope
from optrace.replay.monitor import NoMonitor
from optrace.replay.options import FLOAT64_REFERENCE, ReplayOptions
from optrace.runtime import adapters
from optrace.runtime.types import type_cache
from optrace.store.case import Case

_TAGS_THAT_NAME = ("name", "object", "enum", "namedtuple")  # A case names a class or a function under each of these.


class UserFunctions:
    """The user's modules. Making this imports them, and raises `UsageError` if that fails."""

    def __init__(self, options: WatchOptions, program_scope: ProgramScope) -> None:
        self.program_scope = program_scope
        has_float64 = FLOAT64_REFERENCE in options.ref
        self.replay_options = ReplayOptions(
            reference_names=(FLOAT64_REFERENCE,) if has_float64 else (), criteria=parse_criteria(options.criteria)
        )
        reference_modules = [module for module in options.ref if module != FLOAT64_REFERENCE]
        with program_scope.left_for_a_while():
            self._kernels = UserModules(options.impl, NoMonitor()) if options.impl else None
            self._references = UserModules(reference_modules, NoMonitor()) if reference_modules else None

    def find_kernel(self, record: Record) -> Implementation | None:
        """Return the kernel for a call, or None if the user gave no `impl`. Raises `Unsupported` if that lacks one."""
        return None if self._kernels is None else self._search(self._kernels, record)

    def find_reference(self, record: Record) -> Implementation | None:
        """Return the function of the user's that is the reference for a call, or None if there is none."""
        try:
            return None if self._references is None else self._search(self._references, record)
        except NoImplementation:
            return None

    def _search(self, modules: UserModules, record: Record) -> Implementation:
        if implementation := modules.found_earlier(record):
            return implementation
        try:
            # The lock keeps other threads from changing which modules are imported while the search looks at them.
            with scope_lock, self.program_scope.left_for_a_while():
                return modules.find(Case(record, Path(), record.op))
        except MistypedName:
            if any(record.op in claim.ops for claim in claims):
                raise
            # The module only imports the program's own function. Replay checks that against the ops in a folder, but
            # nobody knows yet which other ops this program will call.
            names = [entry.name for claim in claims for entry in claim.ops.entries]
            raise NoImplementation(f"{record.op} is not implemented{did_you_mean(record.op, names)}") from None


def with_programs_classes(implementation: Implementation, record: Record) -> Implementation:
    """Return the implementation with permission to use the classes and functions that a call's arguments name.

    Replay withholds those unless the kernel's module offers them, since a case may be a stranger's. A live call is not.
    """
    if implementation.is_builtin:
        return implementation
    arguments = [*record.args, *record.kwargs.values()]
    names = [name for tag in _TAGS_THAT_NAME for name in find_tagged(arguments, tag)]
    if not names:
        return implementation
    extended = copy(implementation)
    extended.modules_with_classes = [*implementation.modules_with_classes, *_modules_that_define(names)]
    return extended


def _modules_that_define(names: list[str]) -> list[ModuleType]:
    """Return modules in which each `module:qualname` is found. A framework's come last, as others reuse its names."""
    local_names = {name.partition(":")[2] for name in names if "<locals>" in name}
    local_classes = ModuleType("the program")
    for cls in list(type_cache):  # It has the class of each value that has been described lately.
        if cls.__qualname__ in local_names:
            setattr(local_classes, cls.__name__, cls)
    module_names = dict.fromkeys(["__main__", *(name.partition(":")[0] for name in names)])
    ordered = sorted(module_names, key=lambda name: name.partition(".")[0] in adapters.supported_frameworks())
    return [local_classes, *(sys.modules[name] for name in ordered if name in sys.modules)]
