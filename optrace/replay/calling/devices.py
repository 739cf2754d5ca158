"""The devices that a call runs on: making one current, waiting for them, and noticing that one has faulted.

A *fault* is an error such as an illegal memory access on a GPU. It is reported only when the host next waits for the
device, and after it nothing runs on that device until the process ends. So it counts as a crash, and not as an
exception. An *adapter* is optrace's interface to one framework.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import numpy as np

from optrace.model.errors import OptraceError, Unsupported
from optrace.model.record import Tensor
from optrace.replay.monitor import StageMonitor
from optrace.runtime import adapters


class DeviceFault(OptraceError):
    """The error for a device fault while kernels run in the user's own process. A worker process just exits."""


class DeviceInUse(NamedTuple):
    """A device other than the CPU, and the framework through which it is used."""

    framework: str
    name: str

    def wait(self) -> None:
        """Wait for all the work that is queued on the device. This raises if the device cannot be used."""
        adapter = adapters.load(self.framework)
        # `sync` waits for the device of a tensor, so a tensor of one byte is made there. `False` says that no other
        # framework shares that byte.
        adapter.sync(adapter.upload(np.zeros(1, np.uint8), self.name, False))


def accelerators_of(tensors: Iterable[Tensor]) -> list[DeviceInUse]:
    """Return the devices of these tensors, in order, each once, and without the CPU."""
    devices = []
    for tensor in tensors:
        if tensor.framework and not tensor.device.startswith(("cpu", "meta")):
            devices.append(DeviceInUse(tensor.framework, tensor.device))
    return list(dict.fromkeys(devices))


def using_first_device(devices: list[DeviceInUse]) -> AbstractContextManager[object]:
    """Return a context manager within which the first of the devices is its framework's current one."""
    # The adapter is None if the framework has no notion of a current device.
    if devices and (adapter := adapters.adapter_with_devices(devices[0].framework)):
        return adapter.using_device(devices[0].name)
    return nullcontext()


def check_for_faults(devices: list[DeviceInUse], stage_monitor: StageMonitor) -> None:
    """Raise `DeviceFault` if one of the devices does not work. With no devices, check all that this process has used.

    The fault is first reported to `stage_monitor`. In a worker process, that ends the process.
    """
    for device in devices or _started_devices():
        try:
            device.wait()
        except Exception as error:  # Each framework has its own classes of error.
            message = str(error.__cause__ or error).partition("\n")[0]
            stage_monitor.report_device_fault(message)
            raise DeviceFault(message) from error


def _started_devices() -> list[DeviceInUse]:
    """Return the devices that this process has used. A kernel that gets CPU tensors may still use one."""
    devices = []
    for framework in adapters.imported_frameworks():
        with suppress(Unsupported):  # The framework is too old for its adapter.
            if adapter := adapters.adapter_with_devices(framework):
                devices += [DeviceInUse(framework, name) for name in adapter.started_devices()]
    return devices
