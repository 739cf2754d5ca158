"""A `gen_case` folder, as a recording process writes it."""

import os
import shutil
from functools import cached_property
from io import FileIO

from optrace.runtime.bounded_cache import BoundedCache
from optrace.store import files
from optrace.store.case_file import IN_FLIGHT, UNFINISHED
from optrace.store.files import safe_name
from optrace.store.log.entries import ProcessInfo, start_log
from optrace.store.values import ValueFiles

_BLOCK = 4096
_LARGEST_ADVANCE = 32  # blocks
_IN_FLIGHT = IN_FLIGHT.removesuffix(".json")
_OPEN_DRAFTS = 4  # thousands of async calls in flight must not use up the program's descriptors

_logs: dict[tuple[str, int], str] = {}  # by folder and process: `capture` blocks share their process's log


class Folder:
    """Nothing is created until something is recorded."""

    def __init__(self, path: str, process: ProcessInfo, max_bytes: int | None) -> None:
        self.path = path
        self.is_full = False
        self._process = process
        self._max_bytes = max_bytes
        self._total = self._credit = self._advances = 0
        self._homes: BoundedCache[str, str] = BoundedCache(
            8192
        )  # where a value file was last seen, to link other ops to it
        self._open: dict[str, int] = {}  # the descriptors of unfinished cases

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

    def admit(self, op: str, contents: ValueFiles, text_bytes: int, after: int = 0) -> bool:
        """Write the value files that the op's folder lacks, unless they and the text pass the disk limit.

        The text continues a file of `after` bytes, whose last disk block is paid for.
        """
        missing, blocks = {}, _blocks(text_bytes - -after % _BLOCK)
        for name, data in contents.items():
            if not self._provide(op, name):
                missing[name], blocks = data, blocks + _blocks(len(data))
        if blocks and not self._spend(blocks):
            return False
        for name, data in missing.items():
            files.write_atomically(self._homes.put(name, f"{self.path}/{safe_name(op)}/{name}"), data)
        return True

    def _provide(self, op: str, name: str) -> bool:
        path, home = f"{self.path}/{safe_name(op)}/{name}", self._homes.get(name)
        found = os.access(path, os.F_OK) or (home is not None and files.link(home, path))
        if found:
            self._homes.put(name, path)
        return found

    def _spend(self, blocks: int) -> bool:
        """All processes of a run append a byte for each block to one file, whose length is thus their total.

        While the limit is far off, a busy process pays for a few blocks in advance.
        """
        if blocks * _BLOCK > self.max_bytes:
            self.is_full = True
        elif blocks > self._credit and not self.is_full:
            advance = min(self._advances, _LARGEST_ADVANCE) if 2 * self._total < self.max_bytes else 0
            self._ledger.write(b"." * (blocks + advance))
            self._total = self._ledger.tell() * _BLOCK
            self._credit, self._advances = self._credit + blocks + advance, self._advances + 1
            self.is_full = self._total > self.max_bytes
        self._credit -= blocks
        return not self.is_full

    def begin_case(self, op: str, head: bytes) -> str:
        """Put a new call on disk as a whole, unfinished case. Returns that case's id."""
        op = safe_name(op)
        draft = f"{op}_{files.unique_name()}{_IN_FLIGHT}"
        descriptor = files.create_open(f"{self.path}/{op}/{draft}.json", head + UNFINISHED)
        if len(self._open) < _OPEN_DRAFTS:
            self._open[draft] = descriptor
        else:
            os.close(descriptor)
        return draft

    def finish_case(self, op: str, draft: str | None, head: bytes, tail: bytes, case: str) -> None:
        """Complete the unfinished case `draft`, or write the case whole if the call needed none."""
        folder = f"{self.path}/{safe_name(op)}"
        if draft is None:
            files.write_atomically(f"{folder}/{case}.json", head + tail)
            return
        descriptor = self._open.pop(draft) if draft in self._open else os.open(f"{folder}/{draft}.json", os.O_WRONLY)
        try:
            files.write_at(descriptor, tail.ljust(len(UNFINISHED)), len(head))
        finally:
            os.close(descriptor)
        files.rename_unless_present(f"{folder}/{draft}.json", f"{folder}/{case}.json")

    def discard(self, op: str, draft: str) -> None:
        if draft in self._open:
            os.close(self._open.pop(draft))
        os.unlink(f"{self.path}/{safe_name(op)}/{draft}.json")


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)
