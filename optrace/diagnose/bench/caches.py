"""Taking the cost of cold caches out of a call's time.

Writing a call's inputs and saving its results push its tensors out of the processor's caches. That can double the time
of a kernel that is limited by memory. So such a call is *repeated* a few times on the same values, as a plain benchmark
does. A kernel could answer a repeat from a cache of its own, so the repeats' time is believed only if cold caches can
explain all that it saves.
"""

from typing import NamedTuple

# Measured on kernels of 0.1 to 1 ms, cold caches cost up to 20 us for each MB, and just over half of the call's time.
_MOST_SECONDS_PER_BYTE = 30e-12
_MOST_SHARE_FOR_DATA = 2 / 3

# The code and the interpreter's data are cold too.
_MOST_SECONDS_FOR_CODE = 30e-6
_MOST_SHARE_FOR_CODE = 0.2

_LARGEST_CACHE_BYTES = 128 << 20
_NEGLIGIBLE_SHARE = 0.05


class CacheUse(NamedTuple):
    """How many bytes a call reads and writes, and whether it runs on the host. Calls on a device are not repeated."""

    bytes_moved: int
    is_on_host: bool

    def most_cold_seconds(self, call_seconds: float) -> float:
        """Return the most that cold caches can have added to a call which took this long."""
        if not self.is_on_host or self.bytes_moved > _LARGEST_CACHE_BYTES:
            return 0
        for_data = min(self.bytes_moved * _MOST_SECONDS_PER_BYTE, call_seconds * _MOST_SHARE_FOR_DATA)
        for_code = min(_MOST_SECONDS_FOR_CODE, call_seconds * _MOST_SHARE_FOR_CODE)
        return max(for_data, for_code)

    def is_worth_repeating(self, call_seconds: float) -> bool:
        return self.most_cold_seconds(call_seconds) > call_seconds * _NEGLIGIBLE_SHARE
