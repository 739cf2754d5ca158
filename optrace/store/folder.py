"""A `gen_case` folder, as a recording process writes it."""

import os
import shutil
from functools import cached_property
from io import FileIO

from optrace.runtime.memo import Memo
from optrace.store import files
from optrace.store.call_log import Process, start_log
from optrace.store.case_file import IN_FLIGHT, UNFINISHED
from optrace.store.files import safe_name
from optrace.store.values import Files

_BLOCK = 4096

_logs: dict[tuple[str, int], str] = {}  # by folder and process: `capture` blocks share their process's log


class Folder:
    """Nothing is created until something is recorded."""

    def __init__(self, path: str, process: Process, max_bytes: int | None) -> None:
        self.path = path
        self.is_full = False
        self._process = process
        self._max_bytes = max_bytes
        self._homes: Memo[str, str] = Memo(8192)  # where a value file was last seen, to link other ops to it

    @cached_property
    def log(self) -> FileIO:
        key = (self.path, os.getpid())
        if not os.path.exists(_logs.get(key, "")):
            _logs[key] = start_log(self.path, self._process)
        return files.Appender(_logs[key])

    @cached_property
    def max_bytes(self) -> int:
        os.makedirs(self.path, exist_ok=True)
        return shutil.disk_usage(self.path).free // 4 if self._max_bytes is None else self._max_bytes

    @cached_property
    def _ledger(self) -> FileIO:
        return files.Appender(f"{self.path}/.spent-{safe_name(self._process.run)}")

    def admit(self, op: str, contents: Files, text_bytes: int, after: int = 0) -> bool:
        """Write the value files that the op's folder lacks, unless they and the text pass the disk limit.

        The text continues a file of `after` bytes, whose last disk block is paid for.
        """
        missing = {name: data for name, data in contents.items() if not self._provide(op, name)}
        if not self._spend(
            _blocks(after + text_bytes) - _blocks(after) + sum(_blocks(len(data)) for data in missing.values())
        ):
            return False
        for name, data in missing.items():
            files.publish(self._homes.put(name, f"{self.path}/{safe_name(op)}/{name}"), data)
        return True

    def _provide(self, op: str, name: str) -> bool:
        path, home = f"{self.path}/{safe_name(op)}/{name}", self._homes.get(name)
        found = os.access(path, os.F_OK) or (home is not None and files.link(home, path))
        if found:
            self._homes.put(name, path)
        return found

    def _spend(self, blocks: int) -> bool:
        """All processes of a run append a byte for each block to one file, whose length is thus their total."""
        if blocks * _BLOCK > self.max_bytes:
            self.is_full = True
        elif blocks and not self.is_full:
            self._ledger.write(b"." * blocks)
            self.is_full = self._ledger.tell() * _BLOCK > self.max_bytes
        return not self.is_full

    def begin_case(self, op: str, head: bytes) -> str:
        """Put a new call on disk as a whole, unfinished case. Returns that case's id."""
        name = f"{safe_name(op)}_{files.unique()}{IN_FLIGHT}"
        files.create(f"{self.path}/{safe_name(op)}/{name}", head + UNFINISHED)
        return name.removesuffix(".json")

    def finish_case(self, op: str, draft: str | None, head: bytes, tail: bytes, case: str) -> None:
        """Complete the unfinished case `draft`, or write the case whole if the call needed none."""
        path = f"{self.path}/{safe_name(op)}/{case}.json"
        if draft is None:
            files.publish(path, head + tail)
            return
        draft = f"{self.path}/{safe_name(op)}/{draft}.json"
        descriptor = os.open(draft, os.O_WRONLY)
        try:
            files.write_at(descriptor, tail.ljust(len(UNFINISHED)), len(head))
        finally:
            os.close(descriptor)
        files.settle(draft, path)

    def discard(self, op: str, draft: str) -> None:
        os.unlink(f"{self.path}/{safe_name(op)}/{draft}.json")


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)
