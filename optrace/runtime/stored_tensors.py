"""The tensors that a call stores in its arguments, as a KV cache's `update` does. They are outputs too."""

from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

from optrace.model.nodes import children
from optrace.model.record import Node
from optrace.runtime.flatten import ArgumentWalk, Key, SelfArgument, to_node


def container_arguments(passed: Iterable[tuple[str, Node]]) -> dict[str, int]:
    """The arguments that could hold a tensor, each with its place among all that were passed."""
    return {name: i for i, (name, node) in enumerate(passed) if children(node) is not None}


class StoredTensors:
    """Made before the call."""

    def __init__(self, containers: dict[str, int], arguments: Sequence[Any]) -> None:
        self._containers = {
            name: SelfArgument(arguments[i]) if i == 0 else arguments[i] for name, i in containers.items()
        }
        self._before = self._walk()

    def stored(self) -> dict[str, Any]:
        """The tensors that were not in their places before the call, by path."""
        (old_keys, old), (keys, new) = self._before, self._walk()
        if keys == old_keys and all(map(is_, new.tensors, old.tensors)):
            return {}
        before = self._by_path(old_keys, old)
        return {path: t for path, t in self._by_path(keys, new).items() if not _is_same(t, before.get(path))}

    def _walk(self) -> tuple[tuple[Key, ...], ArgumentWalk]:
        walk = ArgumentWalk()
        return walk.keys(self._containers.values()), walk

    def _by_path(self, keys: tuple[Key, ...], walk: ArgumentWalk) -> dict[str, Any]:
        paths: list[str] = []
        for name, key in zip(self._containers, keys, strict=True):
            to_node(key, name, paths.append)
        return dict(zip(paths, walk.tensors, strict=True))


def _is_same(tensor: Any, other: Any) -> bool:
    """A registered type may make a new view of the same memory each time that it is flattened."""
    walk = ArgumentWalk()
    first, second = walk.keys((tensor, other))
    return tensor is other or (first == second and walk.addresses[0] == walk.addresses[1] != 0)
