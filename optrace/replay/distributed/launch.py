"""The copies of one command that `torchrun` started, and what they tell each other.

They run no kernel themselves: each supervises workers and ranks, so none dies with a case.
"""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from msgspec import msgpack

from optrace.model.errors import OptraceError
from optrace.model.protocols import Store
from optrace.replay.distributed.collective import FRAMEWORK
from optrace.runtime import adapters

POLL_SECONDS = 0.01


class Team:
    """A command that runs alone."""

    rank, size = 0, 1
    local_rank: int | None = None
    name: str | None = None  # under which its keys lie in the launcher's store

    def __init__(self) -> None:
        self._flags: set[str] = set()

    def gather(self, value: Any, kind: Any) -> list[Any]:
        """Every member's value, which is a `kind`. All members must call it, in the same order."""
        return [value]

    def agree(self, status: int) -> int:
        """Rank 0's exit status, once it has said all that it has to say."""
        return status

    def raise_flag(self, flag: str) -> None:
        self._flags.add(flag)

    def sees(self, flag: str) -> bool:
        return flag in self._flags


class _Launched(Team):
    def __init__(self, store: Store) -> None:
        self.rank, self.size, self.local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        # The store outlives a command: a job may run several, or be restarted.
        job = f"optrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.name = f"{job}/{store.add(f'{job}/commands/{self.rank}', 1)}"
        self._store, self._rounds = store, count()

    def gather(self, value: Any, kind: Any) -> list[Any]:
        keys = self._keys(f"round {next(self._rounds)}")
        self._store.set(keys[self.rank], msgpack.encode(value))  # not pickle: anyone can write to the store
        self._await(keys)
        return [msgpack.decode(self._store.get(key), type=kind) for key in keys]

    def agree(self, status: int) -> int:
        sys.stdout.flush()
        agreed: int = self.gather(status, int)[0]
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun sends it to the rest when one exits with a failure
        return agreed

    def raise_flag(self, flag: str) -> None:
        self._store.set(f"{self.name}/{flag}", b"1")

    def sees(self, flag: str) -> bool:
        self._heed_failure()
        return self._store.check([f"{self.name}/{flag}"])

    def fail(self, reason: str) -> None:
        """Keeps the others from waiting for this member."""
        self._store.set(f"{self.name}/failure", f"rank {self.rank}: {reason}".encode(errors="replace"))

    def leave(self) -> None:
        """The store may end with rank 0, so that leaves last."""
        self._store.set(self._keys("left")[self.rank], b"1")
        self._await(self._keys("left") if self.rank == 0 else [])

    def _keys(self, topic: str) -> list[str]:
        return [f"{self.name}/{topic}/{rank}" for rank in range(self.size)]

    def _await(self, keys: Iterable[str]) -> None:
        for key in keys:
            while not self._store.check([key]):
                self._heed_failure()
                time.sleep(POLL_SECONDS)

    def _heed_failure(self) -> None:
        if self._store.check([key := f"{self.name}/failure"]):
            raise _OtherFailed(self._store.get(key).decode())


class _OtherFailed(OptraceError):
    pass


@contextmanager
def joined() -> Iterator[Team]:
    """Only torchrun's own variable counts: a cluster's shells often have RANK and WORLD_SIZE set."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Team()
        return
    team = _Launched(adapters.collectives(FRAMEWORK).launcher_store())
    try:
        yield team
    except (OptraceError, OSError) as error:
        if not isinstance(error, _OtherFailed):
            team.fail(str(error))
        raise
    team.leave()
