"""Process groups on `torch.distributed`, and the store of `torchrun`."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from optrace.model.errors import Unsupported
from optrace.model.protocols import Seat

_PATIENCE = timedelta(days=7)  # optrace's own timeout ends a hang, and knows whom to blame
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def launcher_store() -> Store:
    store: Store = next(rendezvous("env://"))[0]
    return store


def select(device: str) -> None:
    try:
        torch.empty(1, device=device)
        if (chosen := torch.device(device)).type not in ("cpu", "meta"):
            torch.accelerator.set_device_index(chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Unsupported(f"cannot use the device {device} ({_first_line(error)})") from error


def join(seat: Seat, device: str, backend: str | None) -> None:
    try:
        backend = backend or dist.get_default_backend_for_device(device)
        if seat.is_local or os.environ.get("GROUP_WORLD_SIZE") == "1":  # torchrun's count of machines
            _keep_to_loopback()
        store = FileStore(seat.meeting, seat.world_size) if seat.is_local else _launcher_client(seat)
        dist.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.world_size, timeout=_PATIENCE)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise ConnectionError(f"cannot start the backend {backend or f'for {device}'}: {_first_line(error)}") from error


def _keep_to_loopback() -> None:
    """Left alone, gloo listens on whichever address the host's name has."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(dict.fromkeys(_INTERFACES, loopback))


def _launcher_client(seat: Seat) -> Store:
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PATIENCE)
    return PrefixStore(seat.meeting, store)


def barrier() -> None:
    try:
        dist.barrier()
    except (RuntimeError, ValueError) as error:
        raise ConnectionError(f"lost the other ranks: {_first_line(error)}") from error


def waits_in(file: str) -> bool:
    return file.startswith(os.path.dirname(dist.__file__))


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
