"""Finding adapters. One is loaded only when its framework is in use, or a case or a user names it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from optrace.model.errors import Unsupported
from optrace.runtime.bounded_cache import BoundedCache

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from optrace.model.protocols import Adapter, Fingerprint
    from optrace.model.record import Tensor

_by_class: BoundedCache[type, Adapter | None] = BoundedCache(4096)
_described: BoundedCache[Fingerprint, Tensor] = BoundedCache(4096)


@cache
def _entry_points() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow to import, and not needed while capture is off

    return {point.name: point for point in entry_points(group="optrace.adapters")}


@cache
def frameworks(part: str = "") -> tuple[str, ...]:
    """The frameworks that have an adapter, or that have the optional `part` of one, such as `"hook"`."""
    names = (name.partition(".") for name in _entry_points())
    return tuple(framework for framework, _, its_part in names if its_part == part)


@cache
def load(framework: str, part: str = "") -> Any:
    if framework not in frameworks(part):
        known = ", ".join(frameworks(part))
        raise Unsupported(f"there is no {part or 'adapter'} for {framework!r}; there are: {known}")
    try:
        return _entry_points()[f"{framework}.{part}" if part else framework].load()
    except ModuleNotFoundError as error:
        raise Unsupported(f"this needs {error.name}, which is not installed") from error


def in_use(part: str = "") -> Iterator[tuple[str, Any]]:
    """Each framework that the program has imported, with its adapter."""
    return ((name, load(name, part)) for name in frameworks(part) if name in sys.modules)


def adapter_of(cls: type) -> Adapter | None:
    """The adapter that takes instances of this class for tensors."""
    return _by_class.get(cls) or _by_class.put(cls, next((a for _, a in in_use() if a.recognises(cls)), None))


def describe(tensor: Any) -> Tensor:
    adapter = _by_class.get(type(tensor)) or adapter_of(type(tensor))
    assert adapter, "a walk has found it to be a tensor"
    fingerprint = adapter.locate(tensor)[0]
    return _described.get(fingerprint) or _described.put(fingerprint, adapter.describe(tensor))


def is_vouched_for(value: Any) -> bool:
    """Whether it is a framework's own class or function, which a case may name."""
    return any(hasattr(adapter, "vouches_for") and adapter.vouches_for(value) for _, adapter in in_use())


def kernels_of(value: Any) -> Any:
    """The `Kernels` adapter that can launch this value, if it is a kernel."""
    return next((kernels for _, kernels in in_use("kernels") if kernels.recognises(value)), None)
