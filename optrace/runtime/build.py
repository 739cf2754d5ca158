"""Building a framework's tensors from the descriptions and values in a case.

A `Tensor` is only a description, and a *live* tensor is the framework's own object. Tensors that share memory form a
*storage group*. Each group is laid out in one `HostBlock` of CPU memory, which is filled with values and then uploaded
to the device. An *adapter* is optrace's plugin for one framework.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from optrace.model.elements import Array, copy_elements, count_stored_elements
from optrace.model.errors import Unsupported
from optrace.model.record import Record, Tensor
from optrace.runtime import adapters
from optrace.runtime.memory import HostBlock, storage_groups, tensors_with_touched_rows

_NAN_BYTE = b"\xff"  # Repeated, it is a NaN in most float dtypes, and -1 in the signed integers.
_PHYSICAL_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def build_tensors(tensors: Mapping[str, Tensor], values: Callable[[str], Array]) -> dict[str, Any]:
    """Return a live tensor for each description, by name. `values` returns the elements for a name.

    If a tensor has values for only some of its rows, the others are filled with NaN.
    """
    check_buildable(tensors)
    built: dict[str, Any] = {}
    for group in storage_groups(tensors):
        has_rows_without_values = bool(tensors_with_touched_rows(group))
        block = HostBlock(group, filler=_NAN_BYTE if has_rows_without_values else None)
        fill_block(block, values)
        _, views = upload_block(block)
        built |= views
    return built


def check_buildable(tensors: Mapping[str, Tensor]) -> None:
    """Raise `Unsupported` if a tensor cannot be rebuilt, or if all of them together do not fit in memory."""
    needed = 0
    for name, tensor in tensors.items():
        if tensor.unsupported:  # This names its kind, such as "a nested tensor".
            raise Unsupported(f"{name} is {tensor.unsupported}, which cannot be rebuilt")
        # This counts the distinct elements in memory, so an element that is broadcast counts only once.
        needed += count_stored_elements(tensor, "memory") * tensor.itemsize
    if needed > _PHYSICAL_MEMORY:
        raise Unsupported(f"the tensors take {needed / 2**30:,.0f} GiB, more than this machine's memory")


def fill_block(block: HostBlock, values: Callable[[str], Array]) -> None:
    """Write the elements of each tensor into the block. `values` returns the elements for a name."""
    names = list(block.tensors)
    if len(names) > 1:
        names.sort(key=lambda name: _fill_order(block.tensors[name]))
    for name in names:
        tensor = block.tensors[name]
        if 0 not in tensor.shape:
            copy_elements(block.view(name), values(name), tensor)


def _fill_order(tensor: Tensor) -> tuple[bool, bool]:
    """Return the sort key that decides in which order tensors are written into their block.

    Where tensors overlap, the last write wins. So buffers that the op does not read come first, then tensors with
    generated values, and last those with values from the case.
    """
    is_read = tensor.role not in ("out", "scratch")
    return tensor.has_values, is_read


def upload_block(block: HostBlock) -> tuple[Any, dict[str, Any]]:
    """Upload the block, and return it as one tensor of bytes, together with the live tensors that view it.

    If the tensors belong to several frameworks or devices, the block is uploaded to each, and one upload is returned.
    """
    if len(block.tensors) == 1:  # This branch gives the same result more quickly, for the usual case.
        ((name, tensor),) = block.tensors.items()
        adapter = adapters.load(tensor.framework)
        storage = adapter.upload(block.memory, tensor.device, False)  # False: no other framework uses this memory
        return storage, {name: adapter.view(storage, tensor, block.start(name))}
    targets = {name: (tensor.framework or "numpy", tensor.device) for name, tensor in block.tensors.items()}
    distinct_targets = set(targets.values())
    # With several targets, each adapter should view the block and not copy it, so that the tensors still share memory.
    is_shared = len(distinct_targets) > 1
    storages = {}
    for framework, device in distinct_targets:
        storages[framework, device] = adapters.load(framework).upload(block.memory, device, is_shared)
    views = {}
    for name, (framework, device) in targets.items():
        storage = storages[framework, device]
        views[name] = adapters.load(framework).view(storage, block.tensors[name], block.start(name))
    return next(iter(storages.values())), views


def restored_state(record: Record, frameworks: set[str]) -> ExitStack:
    """Give each framework the settings, such as autocast, that the call in `record` was recorded with.

    The frameworks get their earlier settings back when the returned context exits.
    """
    restored = ExitStack()
    try:
        for framework in frameworks:
            if adapter := adapters.adapter_with_settings(framework):  # Only some frameworks have settings.
                restored.enter_context(adapter.restore(record.state.get(framework, {})))
    except BaseException:
        restored.close()
        raise
    return restored
