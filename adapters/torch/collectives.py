"""Process groups of `torch.distributed`, for replaying recorded calls that several ranks run together.

The ranks find each other through a *store* of keys and values. That is a file if optrace started the ranks, and
otherwise it is torchrun's store. A `Seat` tells one process its `rank`, the group's `world_size`, and whether all ranks
are on this machine (`is_local`). Its `meeting` is the path of the file, or the prefix of the group's keys in torchrun's
store.
"""

import os
import socket
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, TCPStore
from torch._C._distributed_c10d import Store as TorchStore
from torch.distributed.rendezvous import rendezvous

from optrace import Unsupported
from optrace.model.protocols import Seat, Store

# This is long enough never to expire. optrace has its own timeout, which also reports the rank that caused a hang.
_TIMEOUT = timedelta(days=7)
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def launcher_store() -> Store:
    """Return the store of the torchrun that started this process."""
    store, _rank, _world_size = next(rendezvous("env://"))
    return cast(Store, store)  # PyTorch's type stubs say that `set` takes only text, but it takes bytes too


def select(device: str) -> None:
    """Make `device` this process's current device. Raises `Unsupported` if it cannot be used."""
    try:
        torch.empty(1, device=device)
        chosen = torch.device(device)
        if chosen.type not in ("cpu", "meta"):
            torch.accelerator.set_device_index(chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Unsupported(f"cannot use the device {device} ({_first_line(error)})") from error


def join(seat: Seat, device: str, backend: str | None) -> None:
    """Set up the default process group, in which this process has the rank that `seat` gives."""
    try:
        backend = backend or dist.get_default_backend_for_device(device)
        if seat.is_local or os.environ.get("GROUP_WORLD_SIZE") == "1":  # torchrun's count of machines
            _listen_only_on_loopback()
        store = _open_group_store(seat)
        dist.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.world_size, timeout=_TIMEOUT)
    except (RuntimeError, ValueError, AssertionError) as error:
        backend_name = backend or f"for {device}"
        raise ConnectionError(f"cannot start the backend {backend_name}: {_first_line(error)}") from error


def _listen_only_on_loopback() -> None:
    """Keep the backends off the network. By default, gloo listens on whichever address the host's name has."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    for variable in _INTERFACE_VARIABLES:
        os.environ[variable] = loopback


def _open_group_store(seat: Seat) -> TorchStore:
    """Return a store that only this group's ranks use: a file, or the keys with one prefix in torchrun's store."""
    if seat.is_local:
        return FileStore(seat.meeting, seat.world_size)
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_TIMEOUT)
    return PrefixStore(seat.meeting, store)


def barrier() -> None:
    """Wait for the other ranks. Raises `ConnectionError` if one of them is gone."""
    try:
        dist.barrier()
    except (RuntimeError, ValueError) as error:
        raise ConnectionError(f"lost the other ranks: {_first_line(error)}") from error


def waits_in(file: str) -> bool:
    """Return whether a rank that is stuck in this source file is only waiting for other ranks.

    The files of `torch.cuda` and `torch.accelerator` count too. NCCL's collectives return at once, so with NCCL a rank
    waits when it next synchronises with its device.
    """
    folders = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (dist, torch.accelerator, torch.cuda))
    return file.startswith(folders)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
