"""Capturing a program that has no decorators: hooks and patches that apply as libraries are imported."""

import atexit
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from optrace.model.errors import UsageError
from optrace.recording.decorator import op, tap
from optrace.recording.identity import HOOKS, PATCHES, listed
from optrace.recording.session import load_hook
from optrace.recording.summary import tally

_attached = ExitStack()


def install_from_environment() -> None:
    """Each process of `optrace run` calls this as it starts."""
    for framework in listed(HOOKS):
        tally.unhooked.add(framework)
        wrapt.register_post_import_hook(partial(_attach, framework), framework)
    for target in listed(PATCHES):
        module, pattern = parse_patch(target)
        tally.unpatched.add(target)
        wrapt.register_post_import_hook(partial(_patch, target, pattern), module)


def parse_patch(target: str) -> tuple[str, str]:
    module, _, pattern = (part.strip() for part in target.partition(":"))
    if not module or not pattern or ";" in target:
        raise UsageError(f"a patch is MODULE:GLOB, as in 'scipy.signal:*conv*', not {target!r}")
    return module, pattern


def _attach(framework: str, _: ModuleType) -> None:
    _attached.enter_context(load_hook(framework).attach(tap, everywhere=True))
    atexit.register(_attached.close)
    tally.unhooked.discard(framework)


def _patch(target: str, pattern: str, module: ModuleType) -> None:
    """`conv*` matches functions, and `Conv*.forward` methods."""
    classes, _, functions = pattern.rpartition(".")
    owners: dict[str, Any] = {module.__name__: module}
    if classes:
        found = _matching(module, classes).items()
        owners = {f"{module.__name__}.{name}": cls for name, cls in found if isinstance(cls, type)}
    for prefix, owner in owners.items():
        for name, value in _matching(owner, functions).items():
            if _is_patchable(value, module, bool(classes), named=name == functions):
                setattr(owner, name, op(f"{prefix}.{name}")(value))
                tally.unpatched.discard(target)


def _matching(owner: Any, pattern: str) -> dict[str, Any]:
    members = vars(owner).items()
    return {
        name: value for name, value in members if fnmatchcase(name, pattern) and (name[0] != "_" or pattern[0] == "_")
    }


def _is_patchable(value: Any, module: ModuleType, is_method: bool, named: bool) -> bool:
    if hasattr(value, "__optrace_op__") or isinstance(value, type):
        return False
    if is_method:
        return isinstance(value, FunctionType | classmethod | staticmethod)
    # A wildcard means the library's own functions, not the helpers that it imported.
    home = (getattr(value, "__module__", None) or module.__name__).partition(".")[0].strip("_")
    return callable(value) and (named or home.startswith(module.__name__.partition(".")[0].strip("_")))
