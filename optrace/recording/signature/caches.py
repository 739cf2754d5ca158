"""Caches of signatures, which share one limit on memory.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. Those other arguments may be megabytes of text, or long lists. So a limit on the number of entries is not
enough: all of these caches are emptied together when their signatures have grown too large.
"""

from typing import Any, TypeVar
from weakref import WeakValueDictionary

from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.flatten import CacheKey

K = TypeVar("K")
V = TypeVar("V")

_MOST_BYTES = 32 << 20
# One huge call must not empty the caches by itself, or each repeat of it would be worked out again.
_MOST_BYTES_COUNTED_AT_ONCE = _MOST_BYTES // 4
_BYTES_PER_ITEM = 64  # a rough cost of one number
_BYTES_PER_TENSOR = 1024  # for its description, and for its line in a case
_BYTES_PER_CHARACTER = 3  # a string is kept three times: in the call's key, and in two texts of its case file

_caches: WeakValueDictionary[int, "SignatureCache[Any, Any]"] = WeakValueDictionary()  # by id
_counted_bytes = 0


class SignatureCache(BoundedCache[K, V]):
    """A dict that is emptied when it is full, and whose keys or values keep signatures alive."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        _caches[id(self)] = self


def limit_memory_of_caches(key: CacheKey) -> None:
    """Count the memory of a new signature, and empty all the caches if the total passes their limit.

    The memory is estimated from `key`, which is the hashable form of the call's arguments or result, as nested tuples.
    """
    global _counted_bytes
    new_bytes = min(_estimate_bytes(key), _MOST_BYTES_COUNTED_AT_ONCE)
    _counted_bytes += new_bytes
    if _counted_bytes > _MOST_BYTES:
        _counted_bytes = new_bytes
        for reference in _caches.valuerefs():  # a copy, since another thread may add a cache
            if cache := reference():
                cache.clear()


def _estimate_bytes(key: tuple[CacheKey, ...]) -> int:
    total = _BYTES_PER_ITEM * len(key)
    for part in key:
        if type(part) is tuple:
            is_tensor = part and isinstance(part[0], type)  # a tensor's key starts with its class
            total += _BYTES_PER_TENSOR if is_tensor else _estimate_bytes(part)
        elif type(part) is str:
            total += _BYTES_PER_CHARACTER * len(part)
        elif type(part) is int:
            total += part.bit_length() // 8 * _BYTES_PER_CHARACTER
    return total
