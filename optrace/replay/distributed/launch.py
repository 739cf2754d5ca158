"""The processes of one command: just one, or the copies of it that a launcher such as torchrun started.

A copy's *rank* is its number. A copy runs no kernel itself. It only starts and watches child processes, so a kernel's
crash cannot kill it. The copies exchange messages through the launcher's key-value *store*.
"""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol

from msgspec import msgpack

from optrace.model.errors import OptraceError
from optrace.model.protocols import Store
from optrace.runtime import adapters

_POLL_SECONDS = 0.01


class LaunchedProcesses(Protocol):
    """This process's place among the copies of the command, and the messages that they exchange."""

    rank: int
    process_count: int  # how many copies there are
    local_rank: int | None  # this copy's number among those on its machine; None without a launcher
    # The prefix of this command's keys in the launcher's store. It is None without a launcher.
    launcher_key_prefix: str | None

    def gather_from_all(self, value: Any, value_type: Any) -> list[Any]:
        """Send `value`, and return every copy's value by rank. All copies must call this equally often, in step."""

    def agree_on_exit_status(self, status: int) -> int:
        """Return rank 0's exit status, once rank 0 has printed all its output."""

    def set_flag(self, flag: str) -> None:
        """Set a flag that every copy can see."""

    def is_flag_set(self, flag: str) -> bool: ...


class SingleProcess:
    """The `LaunchedProcesses` of a command that no launcher started. This process is the only copy."""

    def __init__(self) -> None:
        self.rank = 0
        self.process_count = 1
        self.local_rank: int | None = None
        self.launcher_key_prefix: str | None = None
        self._flags: set[str] = set()

    def gather_from_all(self, value: Any, value_type: Any) -> list[Any]:
        return [value]

    def agree_on_exit_status(self, status: int) -> int:
        return status

    def set_flag(self, flag: str) -> None:
        self._flags.add(flag)

    def is_flag_set(self, flag: str) -> bool:
        return flag in self._flags


class _OtherCopyFailed(OptraceError):
    """The error that ends this copy of the command because another copy has failed. It has that copy's message."""


class _LaunchedCopy:
    """One of the copies that a launcher started. The copies talk through the launcher's key-value store."""

    def __init__(self, store: Store, restart_count: int) -> None:
        self.rank = int(os.environ["RANK"])
        self.process_count = int(os.environ["WORLD_SIZE"])
        self.local_rank: int | None = int(os.environ["LOCAL_RANK"])
        # The store outlives a command: a job may run several commands, or be restarted.
        job = f"optrace/{restart_count}"
        command_number = store.add(f"{job}/commands/{self.rank}", 1)
        self.launcher_key_prefix: str | None = f"{job}/{command_number}"
        self._store = store
        self._rounds = count()

    def gather_from_all(self, value: Any, value_type: Any) -> list[Any]:
        keys = self._key_of_each_rank(f"round {next(self._rounds)}")
        # Anyone on the network can write to the store, so its values must never be unpickled.
        self._store.set(keys[self.rank], msgpack.encode(value))
        self._wait_for(keys)
        return [msgpack.decode(self._store.get(key), type=value_type) for key in keys]

    def agree_on_exit_status(self, status: int) -> int:
        sys.stdout.flush()
        status_of_rank_0: int = self.gather_from_all(status, int)[0]
        # When one copy exits with a failure, the launcher sends SIGTERM to the others, which are about to exit anyway.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return status_of_rank_0

    def set_flag(self, flag: str) -> None:
        self._store.set(f"{self.launcher_key_prefix}/{flag}", b"1")

    def is_flag_set(self, flag: str) -> bool:
        self._raise_if_another_failed()
        return self._store.check([f"{self.launcher_key_prefix}/{flag}"])

    def announce_failure(self, reason: str) -> None:
        """Tell the other copies that this one has failed, so that they do not wait for it."""
        self._store.set(f"{self.launcher_key_prefix}/failure", f"rank {self.rank}: {reason}".encode(errors="replace"))

    def leave(self) -> None:
        """Tell the other copies that this one is done. Rank 0 waits for them all, because the store may end with it."""
        keys = self._key_of_each_rank("left")
        self._store.set(keys[self.rank], b"1")
        if self.rank == 0:
            self._wait_for(keys)

    def _key_of_each_rank(self, topic: str) -> list[str]:
        return [f"{self.launcher_key_prefix}/{topic}/{rank}" for rank in range(self.process_count)]

    def _wait_for(self, keys: Iterable[str]) -> None:
        for key in keys:
            while not self._store.check([key]):
                self._raise_if_another_failed()
                time.sleep(_POLL_SECONDS)

    def _raise_if_another_failed(self) -> None:
        key = f"{self.launcher_key_prefix}/failure"
        if self._store.check([key]):
            raise _OtherCopyFailed(self._store.get(key).decode())


@contextmanager
def join_launch() -> Iterator[LaunchedProcesses]:
    """Connect to the other copies of this command until the `with` block ends. An error in one copy ends them all."""
    framework = adapters.launching_framework()  # the framework whose launcher started this process, or None
    if framework is None:
        yield SingleProcess()
        return
    copy = _LaunchedCopy(adapters.collectives(framework).launcher_store(), adapters.launcher(framework).restart_count())
    try:
        yield copy
    except _OtherCopyFailed:
        raise
    except (OptraceError, OSError) as error:
        copy.announce_failure(str(error))
        raise
    copy.leave()
