"""Finding adapters by their entry points, and loading them if their framework is new enough.

An adapter is a plugin that teaches optrace the tensors and ops of one framework. It may have optional *parts*, each of
which has an entry point of its own. For example, the entry point `torch` is the adapter itself, and `torch.hook` is the
part that records all of PyTorch's ops.

The oldest version of a framework that an adapter works with is the `>=` bound in the requirements of the adapter's
package, such as `torch>=2.9`.
"""

from __future__ import annotations

import re
import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Literal, TypeAlias

from optrace.model.errors import Unsupported

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

# The name of a part, which follows the dot in its entry point's name. The empty string means the adapter itself.
AdapterPart: TypeAlias = Literal["", "hook", "builtins", "kernels", "collectives", "launcher", "workers"]

# These parts are loaded without a check of the framework's version, because that check would import the framework.
_PARTS_THAT_IMPORT_NO_FRAMEWORK = ("builtins", "launcher", "workers")


class FrameworkTooOld(Unsupported):
    """The error for a framework that is older than its adapter needs. The message names both versions."""


@cache
def _entry_points() -> dict[str, EntryPoint]:
    """Return the entry points by name. Those that ship with optrace come first, so they are the defaults."""
    from importlib.metadata import entry_points  # slow to import, and not needed while capture is off

    points = sorted(entry_points(group="optrace.adapters"), key=lambda point: "optrace_adapters" not in point.module)
    return {point.name: point for point in points}


@cache
def supported_frameworks(part: AdapterPart = "") -> tuple[str, ...]:
    """Return the frameworks that have an adapter, or that have the optional `part` of one, such as `"hook"`."""
    split_names = (name.partition(".") for name in _entry_points())
    return tuple(framework for framework, _, suffix in split_names if suffix == part)


def imported_frameworks(part: AdapterPart = "") -> list[str]:
    """Return those of `supported_frameworks(part)` that the program has imported.

    A framework that is too old is left out, so that it does not stop the recording of another framework's calls.
    """
    return [
        framework
        for framework in supported_frameworks(part)
        if sys.modules.get(framework) and not _why_too_old(framework)
    ]


@cache
def installed_frameworks(part: AdapterPart) -> list[str]:
    """Return those of `supported_frameworks(part)` that could be imported."""
    from importlib.util import find_spec

    return [framework for framework in supported_frameworks(part) if framework in sys.modules or find_spec(framework)]


@cache
def load_part(framework: str, part: AdapterPart) -> object:
    """Return the object behind an entry point. Raises `Unsupported` if it or its framework cannot be used."""
    if framework not in supported_frameworks(part):
        known = ", ".join(supported_frameworks(part))
        raise Unsupported(f"there is no {part or 'adapter'} for {framework!r}; there are: {known}")
    name = f"{framework}.{part}" if part else framework
    try:
        if part not in _PARTS_THAT_IMPORT_NO_FRAMEWORK:
            check_version(framework)
        return _entry_points()[name].load()
    except ModuleNotFoundError as error:
        raise Unsupported(f"this needs {error.name}, which is not installed") from error


def frameworks_defining(cls: type, part: AdapterPart) -> list[str]:
    """Return those of `supported_frameworks(part)` that define the class or one of its base classes."""
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    return [framework for framework in supported_frameworks(part) if framework in packages]


def check_version(framework: str) -> None:
    """Raise `FrameworkTooOld` if the framework is too old for its adapter."""
    if reason := _why_too_old(framework):
        raise FrameworkTooOld(reason)


@cache
def _why_too_old(framework: str) -> str | None:
    """Return a message if the framework is too old. This imports it, if its adapter needs a minimum version."""
    minimum = _minimum_version(framework)
    if minimum is None:
        return None
    installed = getattr(import_module(framework), "__version__", minimum)
    if _release_numbers(installed) >= _release_numbers(minimum):
        return None
    return f"optrace needs {framework} {minimum} or newer, and this is {framework} {installed}"


def _minimum_version(framework: str) -> str | None:
    """Return the `>=` bound on the framework in the requirements of the package that ships its adapter."""
    package = next(point.dist for name, point in _entry_points().items() if name.partition(".")[0] == framework)
    requirements = package.requires if package else None
    for requirement in requirements or ():
        if bound := re.match(rf"{re.escape(framework)}(?![\w.-])[^;]*?>=\s*([\d.]+)", requirement):
            return bound[1]
    return None


def _release_numbers(version: str) -> tuple[int, ...]:
    """Return `(2, 10, 0)` for "2.10" and for "2.10.0a0+git". Vendors ship builds with versions like the second."""
    numbers = [*map(int, re.findall(r"\d+", version)), 0, 0]
    return tuple(numbers[:3])
