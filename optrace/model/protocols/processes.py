"""The protocols through which optrace sets up a framework's processes.

A *case* is one recorded call, and a `Record` is its content. A *worker* is a child process in which optrace runs cases
again. A *rank* is one of the processes that run a distributed job together.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from optrace.model.record import Record


class WorkerSetup(Protocol):
    """The entry point `<framework>.workers`. Every worker loads it, so it must not import its framework."""

    def variables(self, records: Sequence[Record]) -> Mapping[str, str]:
        """Return the environment variables to set in a worker that is about to run these cases."""


class Launcher(Protocol):
    """The entry point `<framework>.launcher`, for a program that starts a job's ranks, such as torchrun.

    This entry point loads as soon as recording starts, so it must import neither its framework nor NumPy.
    """

    def job_name(self) -> str | None:
        """Return a name that all the ranks of this job share, or None if the launcher did not start this process."""

    def launcher_id(self) -> str:
        """Return a name for the launcher's process on this machine. It tells apart two launches with one job name."""

    def world_size(self) -> int:
        """Return how many ranks the job has, on all machines together."""

    def restart_count(self) -> int:
        """Return how often the launcher has restarted the job."""


class Store(Protocol):
    """Keys and values that all processes of a launcher share, on however many machines."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes:
        """Return the key's value, and wait for it if it is not set yet."""

    def add(self, key: str, amount: int, /) -> int:
        """Add to a counter that starts at 0, and return its new value."""

    def check(self, keys: list[str], /) -> bool:
        """Return whether all the keys are set, without waiting."""


class Seat(NamedTuple):
    """One rank's place in a process group, and how it finds the other ranks."""

    rank: int
    world_size: int
    meeting: str  # where the group's ranks meet: a file's path if `is_local`, and else a name in the launcher's `Store`
    is_local: bool  # all ranks are on this machine, and must not listen on any network


class Collectives(Protocol):
    """The entry point `<framework>.collectives`, with process groups for cases that several ranks run together."""

    def launcher_store(self) -> Store:
        """Return the store of the launcher that started this process."""

    def select(self, device: str) -> None:
        """Make `device` this process's current device. Raises `Unsupported` if there is no such device."""

    def join(self, seat: Seat, device: str, backend: str | None) -> None:
        """Set up the default process group. Raises `ConnectionError` if that fails."""

    def barrier(self) -> None:
        """Wait for the other ranks. Raises `ConnectionError` if one of them is gone."""

    def waits_in(self, file: str) -> bool:
        """Return whether a rank that is stuck in this source file is only waiting for other ranks."""
