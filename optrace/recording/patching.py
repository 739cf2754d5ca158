"""Recording a program that has no `@optrace.op` decorators, by changing its libraries as they are imported.

This does the work of two options of `optrace run`. `--hook FRAMEWORK` attaches a hook, which is code that sees all the
ops of a framework such as PyTorch. `--patch MODULE:GLOB` applies `@optrace.op` to the functions of a module that match
a pattern.
"""

import atexit
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from optrace.model.errors import UsageError
from optrace.recording import identity
from optrace.recording.choosing.steps import switch_recording_for_step
from optrace.recording.control import load_hook
from optrace.recording.decorator import dispatcher, op
from optrace.recording.isolation.deferring import deferring_signals_and_forks
from optrace.recording.summary_data import run_summary
from optrace.runtime import adapters

_attached_hooks = ExitStack()


def install_from_environment() -> None:
    """Prepare the hooks and patches that `optrace run` asked for. Each process of the program calls this first."""
    for name in identity.read_list(identity.HOOKS_VARIABLE):
        wrapt.register_post_import_hook(partial(_attach_hook, name), adapters.framework_of_hook(name))
    for patch_option in identity.read_list(identity.PATCHES_VARIABLE):
        module_name, pattern = parse_patch(patch_option)
        wrapt.register_post_import_hook(partial(_patch_module, patch_option, pattern), module_name)


def parse_patch(patch_option: str) -> tuple[str, str]:
    """Return the module's name and the pattern in a `--patch` option. Raises `UsageError` if either is missing."""
    module_name, _, pattern = (part.strip() for part in patch_option.partition(":"))
    if not module_name or not pattern or ";" in patch_option:
        raise UsageError(f"a patch is MODULE:GLOB, as in 'scipy.signal:*conv*', not {patch_option!r}")
    return module_name, pattern


@deferring_signals_and_forks
def _attach_hook(name: str, _module: ModuleType) -> None:
    # The hook hands the ops of all threads to `dispatcher`, which runs and records them.
    _attached_hooks.enter_context(load_hook(name).attach(dispatcher, everywhere=True))
    atexit.register(_attached_hooks.close)
    switch_recording_for_step()  # turns the hook off for now, if `--steps` leaves out the current turn of the main loop
    run_summary.note("used hook", name)  # the summary at exit names the hooks and patches that were not used


@deferring_signals_and_forks
def _patch_module(patch_option: str, pattern: str, module: ModuleType) -> None:
    """Apply `@optrace.op` to the module's members that match the pattern.

    A pattern such as `conv*` matches functions, and one such as `Conv*.forward` matches methods.
    """
    class_pattern, _, function_pattern = pattern.rpartition(".")
    owners = _matching_classes(module, class_pattern) if class_pattern else {module.__name__: module}
    for owner_name, owner in owners.items():
        for name, value in _matching_members(owner, function_pattern).items():
            if _is_patchable(value, module, is_method=bool(class_pattern), is_exact_name=name == function_pattern):
                setattr(owner, name, op(f"{owner_name}.{name}")(value))
                run_summary.note("used patch", patch_option)


def _matching_classes(module: ModuleType, pattern: str) -> dict[str, Any]:
    """Return the module's classes that match the pattern, by their full names."""
    members = _matching_members(module, pattern)
    return {f"{module.__name__}.{name}": value for name, value in members.items() if isinstance(value, type)}


def _matching_members(owner: Any, pattern: str) -> dict[str, Any]:
    """Return the members that match the pattern, by name. A name with a leading `_` needs a pattern with one too."""
    members = {}
    for name, value in vars(owner).items():
        if fnmatchcase(name, pattern) and (pattern.startswith("_") or not name.startswith("_")):
            members[name] = value
    return members


def _is_patchable(value: Any, module: ModuleType, is_method: bool, is_exact_name: bool) -> bool:
    """Return whether a member should become an op. `is_exact_name` says that the pattern is the member's name."""
    if hasattr(value, "__optrace_op__") or isinstance(value, type):  # It is an op already, or a class.
        return False
    if is_method:
        return isinstance(value, FunctionType | classmethod | staticmethod)
    # A wildcard matches only the functions that the library defines, and not those that it imports from other packages.
    defining_module = getattr(value, "__module__", None) or module.__name__
    is_from_library = _package_of(defining_module).startswith(_package_of(module.__name__))
    return callable(value) and (is_exact_name or is_from_library)


def _package_of(module_name: str) -> str:
    """Return a module's top-level package without underscores around it, so that `_operator` counts as `operator`."""
    return module_name.partition(".")[0].strip("_")
