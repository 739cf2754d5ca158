"""The environment variables that JAX needs in replay's worker processes.

This module is outside the package of JAX's adapter because it loads in every worker, and so must not import JAX.
A `Record` is the content of a case.
"""

import os
from collections.abc import Sequence

from optrace.model.protocols import Record

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_HOST_DEVICES_FLAG = "--xla_force_host_platform_device_count"
_MAX_HOST_DEVICES = 1024  # A case may come from a stranger, and each device costs threads.


def variables(records: Sequence[Record]) -> dict[str, str]:
    """Return the variables for a worker that is about to run these cases. The user's own settings stay.

    By default, each process takes 75% of a GPU's memory when JAX starts, so a second worker would get none. And JAX
    has one host device, whereas a case may have been recorded on several devices.
    """
    settings = {_PREALLOCATE: os.environ.get(_PREALLOCATE, "false")}
    device_count = max(map(_device_count_of, records), default=1)
    flags = os.environ.get("XLA_FLAGS", "")
    if device_count > 1 and _HOST_DEVICES_FLAG not in flags:
        settings["XLA_FLAGS"] = f"{flags} {_HOST_DEVICES_FLAG}={device_count}".strip()
    return settings


def _device_count_of(record: Record) -> int:
    count = record.state.get("jax", {}).get("device_count")
    return count if isinstance(count, int) and count <= _MAX_HOST_DEVICES else 1
