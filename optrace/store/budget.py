"""The limit on the disk space that a run may take, in all of its folders and processes together.

A run is a program with its child processes and ranks. Space is counted as `du` counts it, in disk blocks. A process
"pays" for space before it writes, by appending one byte for each block to the ledger, a file that the run's processes
share. So the ledger's length is their total, and no lock is needed.
"""

import os
from contextlib import suppress
from enum import IntEnum

from optrace.store.files import safe_name

BLOCK_BYTES = 4096
PAST_DISK_LIMIT = "past the disk limit, GEN_CASE_MAX_BYTES"

_MIN_LIMIT = 64 << 10  # No folder with a log and a case is much smaller. A lower limit only keeps values out.
_UNCOUNTED_BYTES = 4 * BLOCK_BYTES  # the ledger's first block, and the directories that are made to hold the ledger
# Bounds on the bytes that a less important write must leave free for more important ones.
_MIN_RESERVE = 24 << 10
_MAX_RESERVE = 256 << 20
_MAX_PREPAID_BYTES = 1 << 20


class WritePriority(IntEnum):
    """How important a write is. As the limit comes near, the less important writes are refused first."""

    VALUES = 0  # the values of tensors
    HISTORY = 1  # cases without values, and a longer log
    CRASH_RECORD = 2  # what shows which call killed a process: a short log, and the case of the running call


class DiskLimitReached(OSError):
    """Raised when not even the smallest record of a call fits within the limit."""

    def __init__(self) -> None:
        super().__init__(None, PAST_DISK_LIMIT)


def whole_blocks(size: int) -> int:
    """Return a number of bytes, rounded up to whole disk blocks."""
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES * BLOCK_BYTES


def file_cost(name: str, size: int) -> int:
    """Return the bytes of disk that a file takes, with its entry in a directory whose blocks may be half empty."""
    return whole_blocks(size) + 3 * (len(name.encode()) + 12)


def _ceilings(limit: int) -> list[int]:
    """Return, for each `WritePriority`, the most that the run may have spent once such a write is done."""
    usable = max(limit, _MIN_LIMIT) - _UNCOUNTED_BYTES
    usable -= usable // 64  # for the rest of the ledger, and for the file system's maps of large files
    for_history = usable - min(max(usable // 8, _MIN_RESERVE), _MAX_RESERVE)
    for_values = for_history - min(usable // 8, _MAX_RESERVE)
    return [for_values if limit >= _MIN_LIMIT else 0, for_history, usable]


def _nearest_directory(path: str) -> str:
    """Return `path` if it exists, and otherwise the nearest directory above it that does."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


class DiskBudget:
    """One process's view of the disk space that its run has left. Get one from `budget_for`."""

    def __init__(self, run: str, max_bytes: int | None, ledger_folder: str, disk: os.statvfs_result) -> None:
        """Without `max_bytes`, the run may take a quarter of what is free on `disk`, and never the last quarter."""
        self._ledger_name = f".spent-{safe_name(run)}"
        self._ledger_folder = ledger_folder
        self._disk_at_start = disk if max_bytes is None else None
        self._ceilings = _ceilings(disk.f_bavail * disk.f_frsize // 4 if max_bytes is None else max_bytes)
        self._ledger_bytes = 0  # what all processes have paid, as of this one's latest look
        self._private_bytes = 0  # what this process paid while the ledger could not be written
        self.forget_prepayment()

    def forget_prepayment(self) -> None:
        """Start with nothing paid ahead, as a forked child must."""
        self._prepaid_bytes = 0
        self._paid_bytes = 0  # by this process

    def spend(self, size: int, priority: WritePriority, folder: str) -> bool:
        """Charge for `size` bytes in a folder. Return False, and charge nothing, if they would pass the limit."""
        if size > self.room(priority):
            return False
        if size > self._prepaid_bytes and not self._pay(size, priority, folder):
            return False
        self._prepaid_bytes -= size
        return True

    def release(self, size: int) -> None:
        """Take back the charge for bytes that were deleted or never written. This process may spend them again."""
        self._prepaid_bytes += size

    def read_ledger(self, folder: str) -> None:
        """Learn what the run has spent. If the ledger was deleted, the budget starts again with one in `folder`."""
        try:
            ledger_bytes = os.stat(f"{self._ledger_folder}/{self._ledger_name}").st_size * BLOCK_BYTES
        except OSError:
            ledger_bytes = 0
            if self._ledger_bytes:
                self._ledger_folder = folder
        if ledger_bytes < self._ledger_bytes:
            self.forget_prepayment()
        self._ledger_bytes = ledger_bytes

    def delete_unshared_ledger(self) -> None:
        """Delete the ledger if no other process has paid into it."""
        path = f"{self._ledger_folder}/{self._ledger_name}"
        with suppress(OSError):
            if os.stat(path).st_size * BLOCK_BYTES <= self._paid_bytes:
                os.unlink(path)

    def room(self, priority: WritePriority) -> int:
        """Return the bytes that were left for this priority when the process last looked at the ledger."""
        return self._ceilings[priority] - self._ledger_bytes - self._private_bytes + self._prepaid_bytes

    def _pay(self, size: int, priority: WritePriority, folder: str) -> bool:
        """Pay for `size` bytes if there is room. A busy process pays a little ahead, to write the ledger less often."""
        self.read_ledger(folder)
        room = self.room(priority)
        if size > room or (priority < WritePriority.CRASH_RECORD and self._would_leave_too_little_free(size, folder)):
            return False
        ahead = min(self._paid_bytes // 8, (room - size) // 32, _MAX_PREPAID_BYTES)
        payment = whole_blocks(max(size - self._prepaid_bytes, 0) + ahead)
        self._append_to_ledger(payment)
        self._prepaid_bytes += payment
        self._paid_bytes += payment
        return size <= self.room(priority)  # Another process may have paid at the same moment.

    def _append_to_ledger(self, payment: int) -> None:
        """Add a payment to the ledger. The file is not kept open, since the program might close its descriptor."""
        shared_bytes = 0
        with suppress(OSError):
            if not self._ledger_bytes:
                os.makedirs(self._ledger_folder, exist_ok=True)
            with open(f"{self._ledger_folder}/{self._ledger_name}", "ab", buffering=0) as ledger:
                shared_bytes = ledger.write(b"." * (payment // BLOCK_BYTES)) * BLOCK_BYTES
                self._ledger_bytes = ledger.tell() * BLOCK_BYTES
        self._private_bytes += payment - shared_bytes

    def _would_leave_too_little_free(self, size: int, folder: str) -> bool:
        """Return whether, under the default limit, less than a quarter of the free bytes or inodes would be left."""
        start = self._disk_at_start
        if start is None:
            return False
        disk = os.statvfs(_nearest_directory(folder))
        free_bytes = disk.f_bavail * disk.f_frsize - size
        return free_bytes < start.f_bavail * start.f_frsize // 4 or disk.f_favail < start.f_favail // 4


class DiskAccount:
    """What this process has spent of a budget in one folder, so that it can be released if the folder is deleted."""

    def __init__(self, folder: str, budget: DiskBudget) -> None:
        self.budget = budget
        self._folder = folder
        self._spent_bytes = 0

    def spend(self, size: int, priority: WritePriority) -> bool:
        """Charge for `size` bytes. Return False, and charge nothing, if they would pass the limit."""
        if not self.budget.spend(size, priority, self._folder):
            return False
        self._spent_bytes += size
        return True

    def release(self, size: int) -> None:
        self.budget.release(size)
        self._spent_bytes -= size

    def release_all(self) -> None:
        self.release(self._spent_bytes)
        self.budget.read_ledger(self._folder)

    def make_directory(self, path: str) -> None:
        """Make a directory and its missing parents, and charge for each. Raises `OSError` past the limit."""
        if os.path.isdir(path):
            return
        parent, name = os.path.split(path)
        self.make_directory(parent)
        cost = file_cost(name, BLOCK_BYTES)
        if not self.spend(cost, WritePriority.CRASH_RECORD):
            raise DiskLimitReached
        try:
            os.mkdir(path)
        except OSError as error:
            self.release(cost)
            if not isinstance(error, FileExistsError):
                raise

    def remove_empty_directory(self, path: str) -> None:
        """Remove a directory if it is empty, and release its charge."""
        with suppress(OSError):
            os.rmdir(path)
            self.release(file_cost(os.path.basename(path), BLOCK_BYTES))


_budgets: dict[tuple[str, int | None, int | None], DiskBudget] = {}  # by run, limit and, for the default limit, disk


def budget_for(run: str, max_bytes: int | None, folder: str) -> DiskBudget:
    """Return the run's one budget with this limit. Its ledger lies in the first folder that it is asked for."""
    directory = _nearest_directory(folder)
    key = (run, max_bytes, os.stat(directory).st_dev if max_bytes is None else None)
    budget = _budgets.get(key) or _budgets.setdefault(key, DiskBudget(run, max_bytes, folder, os.statvfs(directory)))
    budget.read_ledger(folder)
    return budget


def _forget_prepayments() -> None:
    for budget in _budgets.values():
        budget.forget_prepayment()


os.register_at_fork(after_in_child=_forget_prepayments)
