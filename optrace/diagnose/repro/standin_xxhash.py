"""A repro script's stand-in for `xxhash`. A script only asks whether its inputs changed, so any digest will do."""

from hashlib import blake2b
from typing import Any


def xxh3_128_hexdigest(data: Any) -> str:
    return blake2b(data, digest_size=16).hexdigest()
