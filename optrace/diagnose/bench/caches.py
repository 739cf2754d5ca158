"""Taking the cost of cold caches out of a call's time.

Before each timed call its inputs are written, and afterwards its results are saved. That pushes its tensors out of the
processor's caches, which can double the time of a kernel that is limited by memory. So such a call is *repeated* a few
times on the same values, as in a plain benchmark. But a kernel could answer a repeat from stored results. So the time
of the repeats is used only if cold caches can explain all the time that they save.
"""

from typing import NamedTuple

# Measured on kernels of 0.1 to 1 ms, cold caches cost up to 20 us for each MB, and just over half of the call's time.
_MOST_SECONDS_PER_BYTE = 30e-12
_MOST_SHARE_FOR_DATA = 2 / 3

# The code and the interpreter's data are cold too.
_MOST_SECONDS_FOR_CODE = 30e-6
_MOST_SHARE_FOR_CODE = 0.2

# Data that is larger than any cache is always cold.
_LARGEST_CACHE_BYTES = 128 << 20
_NEGLIGIBLE_SHARE = 0.05  # of a call's time


class CacheUse(NamedTuple):
    """How many bytes a call reads and writes, and whether it runs on the CPU. Calls on a device are not repeated."""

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
