"""Building live tensors from a case's descriptors and values."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from optrace.model.elements import Array, copy_elements, stored_count
from optrace.model.errors import Unsupported
from optrace.model.record import Record, Tensor
from optrace.runtime import adapters
from optrace.runtime.memory import HostBlock, storage_groups

_PHYSICAL_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def build_tensors(tensors: Mapping[str, Tensor], values: Callable[[str], Array]) -> dict[str, Any]:
    """Each tensor, by name, in its own framework."""
    check_buildable(tensors)
    built: dict[str, Any] = {}
    for group in storage_groups(tensors):
        block = HostBlock(group)
        fill_block(block, values)
        built |= upload_block(block)[1]
    return built


def check_buildable(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.unsupported:
            raise Unsupported(f"{name} is {tensor.unsupported}, which cannot be rebuilt")
    needed = sum(stored_count(tensor, "memory") * tensor.itemsize for tensor in tensors.values())
    if needed > _PHYSICAL_MEMORY:
        raise Unsupported(f"the tensors take {needed / 2**30:,.0f} GiB, more than this machine's memory")


def fill_block(block: HostBlock, values: Callable[[str], Array]) -> None:
    """Where tensors overlap, the last one written wins: so buffers go first, and kept values last."""
    members = list(block.tensors.items())
    if len(members) > 1:
        members.sort(key=lambda item: (item[1].has_values, item[1].role not in ("out", "scratch")))
    for name, tensor in members:
        if 0 not in tensor.shape:
            copy_elements(block.view(name), values(name), tensor)


def upload_block(block: HostBlock) -> tuple[Any, dict[str, Any]]:
    """The block as one tensor of bytes on its device, and its members as views of that."""
    places = {name: (tensor.framework or "numpy", tensor.device) for name, tensor in block.tensors.items()}
    distinct = set(places.values())
    storages = {at: adapters.load(at[0]).upload(block.memory, at[1], len(distinct) > 1) for at in distinct}
    views = {
        name: adapters.load(at[0]).view(storages[at], block.tensors[name], block.start(name))
        for name, at in places.items()
    }
    return next(iter(storages.values())), views


def restored_state(record: Record, frameworks: set[str]) -> ExitStack:
    """Puts each framework in the state that the call was made in, until the returned context exits."""
    with ExitStack() as stack:
        for framework in frameworks:
            if adapter := adapters.stateful(framework):
                stack.enter_context(adapter.restore(record.state.get(framework, {})))
        return stack.pop_all()
