"""The environment variables that JAX needs in the worker processes in which optrace replays recorded calls.

This module loads in every worker, so it must not import JAX. That is why it lies outside the package `jax`. A `Record`
describes one recorded call, and its `state` has each framework's settings during that call.
"""

import os
from collections.abc import Sequence

from optrace.model.protocols import Record

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_HOST_DEVICES_FLAG = "--xla_force_host_platform_device_count"
_MAX_HOST_DEVICES = 1024  # A record may come from a stranger, and each device costs threads.


def variables(records: Sequence[Record]) -> dict[str, str]:
    """Return the variables for a worker that is about to replay these calls. Values that the user has set are kept.

    By default, each process takes 75% of a GPU's memory when JAX starts, so a second worker would get none. JAX also
    has only one host device by default, whereas a call may have been recorded on several devices.
    """
    settings = {_PREALLOCATE: os.environ.get(_PREALLOCATE, "false")}
    device_count = max(map(_device_count_of, records), default=1)
    flags = os.environ.get("XLA_FLAGS", "")
    if device_count > 1 and _HOST_DEVICES_FLAG not in flags:
        settings["XLA_FLAGS"] = f"{flags} {_HOST_DEVICES_FLAG}={device_count}".strip()
    return settings


def _device_count_of(record: Record) -> int:
    """Return how many devices JAX had when the call was recorded, or 1 if that is unknown or too many."""
    count = record.state.get("jax", {}).get("device_count")
    return count if isinstance(count, int) and count <= _MAX_HOST_DEVICES else 1
