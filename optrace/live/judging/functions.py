"""Finding the user's kernel and reference for a call of the running program.

The user gives the modules with kernels as `impl`, and those with reference functions as `ref`. A `Record` describes a
call: its op, its arguments as JSON, and its tensors. An `Implementation` wraps a function that was found.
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

# In a record's JSON, the name of a class or a function stands under one of these keys.
_TAGS_OF_CLASSES_AND_FUNCTIONS = ("name", "object", "enum", "namedtuple")


class UserFunctions:
    """The user's kernels and references. Making this imports their modules, and raises `UsageError` if that fails."""

    def __init__(self, options: WatchOptions, program_scope: ProgramScope) -> None:
        self.program_scope = program_scope  # the program's `sys.path` and packages
        # In place of a module, `ref` may have the word "float64": the same op in double precision.
        has_float64 = FLOAT64_REFERENCE in options.ref
        # Calls are judged by the code of `optrace replay`, with these options.
        self.replay_options = ReplayOptions(
            reference_names=(FLOAT64_REFERENCE,) if has_float64 else (), criteria=parse_criteria(options.criteria)
        )
        reference_modules = [module for module in options.ref if module != FLOAT64_REFERENCE]
        # Each module is imported with a `sys.path` of its own. The program's is put back at the end of this block.
        with program_scope.restored_afterwards():
            no_progress_reports = NoMonitor()
            self._kernels = UserModules(options.impl, no_progress_reports) if options.impl else None
            self._references = UserModules(reference_modules, no_progress_reports) if reference_modules else None

    def find_kernel(self, record: Record) -> Implementation | None:
        """Return the kernel for a call, or None if the user gave no `impl`.

        Raises `NoImplementation` if the modules in `impl` have no kernel for the call.
        """
        return None if self._kernels is None else self._search(self._kernels, record)

    def find_reference(self, record: Record) -> Implementation | None:
        """Return the user's reference function for a call, or None if there is none."""
        try:
            return None if self._references is None else self._search(self._references, record)
        except NoImplementation:
            return None

    def _search(self, modules: UserModules, record: Record) -> Implementation:
        """Return the function that these modules have for a call. Raises `NoImplementation` if they have none."""
        if implementation := modules.found_earlier(record):
            return implementation
        try:
            # The lock keeps other threads from changing which modules are imported while the search looks at them.
            with scope_lock, self.program_scope.restored_afterwards():
                return modules.find(Case(record, Path(), record.op))
        except MistypedName:  # The search has found what looks like a mistake in the user's modules.
            # A claim is one use of `@optrace.implements`, which names the ops that a function implements.
            if any(record.op in claim.ops for claim in claims):
                raise
            # No claim names this op: the module only imports a function of that name from the program. Replay would
            # look for a misspelt claim among the recorded ops, but nobody knows yet which ops this program will call.
            names = [entry.name for claim in claims for entry in claim.ops.entries]
            raise NoImplementation(f"{record.op} is not implemented{did_you_mean(record.op, names)}") from None


def allow_classes_in_arguments(implementation: Implementation, record: Record) -> Implementation:
    """Return the implementation with permission to use the classes and functions that a call's arguments name.

    When arguments are rebuilt from a record, only classes from the kernel's own module are normally allowed, since a
    record on disk may come from a stranger. A call of the running program can be trusted.
    """
    if implementation.is_builtin:  # It is a framework's own op.
        return implementation
    arguments = [*record.args, *record.kwargs.values()]
    names = [name for tag in _TAGS_OF_CLASSES_AND_FUNCTIONS for name in find_tagged(arguments, tag)]
    if not names:
        return implementation
    extended = copy(implementation)
    extended.modules_with_classes = [*implementation.modules_with_classes, *_modules_that_define(names)]
    return extended


def _modules_that_define(names: list[str]) -> list[ModuleType]:
    """Return the modules in which to look up these names, each of the form `module:qualname`.

    A framework's modules come last, because the program may have classes with the same names as the framework's.
    Classes that were defined inside functions are put into a module that is made here.
    """
    local_names = {name.partition(":")[2] for name in names if "<locals>" in name}
    local_classes = ModuleType("the program")
    for cls in list(type_cache):  # This cache has the class of each argument that optrace has seen lately.
        if cls.__qualname__ in local_names:
            setattr(local_classes, cls.__name__, cls)
    module_names = dict.fromkeys(["__main__", *(name.partition(":")[0] for name in names)])
    ordered = sorted(module_names, key=lambda name: name.partition(".")[0] in adapters.supported_frameworks())
    return [local_classes, *(sys.modules[name] for name in ordered if name in sys.modules)]
