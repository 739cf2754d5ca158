"""Finding the tensors that a call stores in its arguments, as a KV cache's `update` does. They count as outputs.

The arguments are scanned before and after the call. A scan collects their tensors, and gives each argument a *key*
(`CacheKey`): a hashable form of the argument, with everything but the values of its tensors. A *node* is an argument as
JSON.
"""

from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

from optrace.model.nodes import container_items
from optrace.model.record import JsonNode
from optrace.runtime.flatten import ArgumentScanner, CacheKey, MethodInstance
from optrace.runtime.key_to_json import to_node


def container_arguments(named_arguments: Iterable[tuple[str, JsonNode]]) -> dict[str, int]:
    """Return the name and the position of each argument that is a container, and so could receive a tensor."""
    return {
        name: position for position, (name, node) in enumerate(named_arguments) if container_items(node) is not None
    }


class StoredTensors:
    """Notes which tensors the arguments contain before a call, so that `stored` can list those that the call added."""

    def __init__(self, containers: dict[str, int], arguments: Sequence[Any]) -> None:
        """`containers` comes from `container_arguments`. It has the name and position of each argument to watch."""
        self._containers: dict[str, Any] = {}
        for name, position in containers.items():
            argument = arguments[position]
            # The first argument may be a method's `self`. The wrapper makes the scan always search its attributes.
            self._containers[name] = MethodInstance(argument) if position == 0 else argument
        self._keys_before, self._tensors_before = self._scan_containers()

    def stored(self) -> dict[str, Any]:
        """Return the tensors that were not in their places before the call, by paths such as `cache.keys[0]`."""
        keys, tensors = self._scan_containers()
        if keys == self._keys_before and all(map(is_, tensors, self._tensors_before)):
            return {}
        before = self._tensors_by_path(self._keys_before, self._tensors_before)
        after = self._tensors_by_path(keys, tensors)
        return {path: tensor for path, tensor in after.items() if not _is_same_tensor(tensor, before.get(path))}

    def _scan_containers(self) -> tuple[tuple[CacheKey, ...], list[Any]]:
        """Return the cache key of each container as it is now, and the tensors in all of them."""
        scanner = ArgumentScanner()
        keys = scanner.scan(self._containers.values())
        return keys, scanner.tensors

    def _tensors_by_path(self, keys: tuple[CacheKey, ...], tensors: list[Any]) -> dict[str, Any]:
        paths: list[str] = []
        for name, key in zip(self._containers, keys, strict=True):
            # Turning a key into a node reports the path of each tensor in it, in the order of `tensors`.
            to_node(key, name, name_tensor=paths.append)
        return dict(zip(paths, tensors, strict=True))


def _is_same_tensor(tensor: Any, other: Any) -> bool:
    """Return whether both are one object, or equal views of the same memory.

    Views count because `optrace.register_type` lets the user supply the function that lists an object's tensors, and
    that function may make new views each time.
    """
    if tensor is other:
        return True
    scanner = ArgumentScanner()
    key, other_key = scanner.scan((tensor, other))
    if key != other_key:
        return False
    address, other_address = scanner.addresses
    return address == other_address and address != 0  # 0 means that the address is unknown
