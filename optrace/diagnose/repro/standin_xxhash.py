"""A stand-in for `xxhash`, for a script that shows a kernel's failure where optrace is not installed.

The script uses hashes only to see whether the kernel changed its inputs, so any hash function will do.
"""

from hashlib import blake2b
from typing import Any


def xxh3_128_hexdigest(data: Any) -> str:
    return blake2b(data, digest_size=16).hexdigest()
