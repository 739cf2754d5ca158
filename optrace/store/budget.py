"""The limit on the disk space that a recorded run may take, in all of its folders and processes together.

A *run* is one execution of a program, with all its processes. Space is counted as `du` counts it, in disk blocks.

The *ledger* is a file that the run's processes share. A process *pays* for disk space by appending one byte for each
block to the ledger. So the ledger's length is the total of all processes, and no lock is needed. A process *spends*
space on each write. It may pay for more than one write needs, and the *prepaid* rest is spent on later writes.
"""

import os
from contextlib import suppress
from enum import IntEnum

from optrace.store.files import safe_name

BLOCK_BYTES = 4096
PAST_DISK_LIMIT = "past the disk limit, GEN_CASE_MAX_BYTES"

# A folder with one log and one case needs about this much. With a lower limit, the run still gets this much space, but
# writes no values of tensors.
_MIN_LIMIT = 64 << 10
_UNCOUNTED_BYTES = 4 * BLOCK_BYTES  # the ledger's first block, and the directories that are made to hold the ledger
# Bounds on the bytes that a less important write must leave free for more important ones.
_MIN_RESERVE = 24 << 10
_MAX_RESERVE = 256 << 20
_MAX_PREPAID_BYTES = 1 << 20


class WritePriority(IntEnum):
    """How important a write is. As the limit comes near, the less important writes are refused first."""

    VALUES = 0  # the values of tensors
    HISTORY = 1  # test cases without values, and more lines in the log of calls
    CRASH_RECORD = 2  # what shows which call killed a process: the latest lines of the log, and the running call's case


class DiskLimitReached(OSError):
    """Raised when not even the smallest record of a call fits within the limit."""

    def __init__(self) -> None:
        super().__init__(None, PAST_DISK_LIMIT)


def whole_blocks(size: int) -> int:
    """Return a number of bytes, rounded up to whole disk blocks."""
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES * BLOCK_BYTES


def file_cost(name: str, size: int) -> int:
    """Return the bytes of disk that a file takes, including its entry in its directory."""
    # An entry takes about 12 bytes more than the name. The factor allows for directory blocks that are partly empty.
    return whole_blocks(size) + 3 * (len(name.encode()) + 12)


def _ceilings(limit: int) -> list[int]:
    """Return a limit for each `WritePriority`: the most bytes that the run may have spent after such a write."""
    usable = max(limit, _MIN_LIMIT) - _UNCOUNTED_BYTES
    # for the rest of the ledger, and for the blocks in which the file system indexes large files
    usable -= usable // 64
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
        """Make the budget of the run that is named `run`.

        Without `max_bytes`, the run may take a quarter of the space that is free on `disk` now. It also stops early if
        other programs fill the disk, so that a quarter of that free space is left.
        """
        self._ledger_name = f".spent-{safe_name(run)}"
        self._ledger_folder = ledger_folder
        self._disk_at_start = disk if max_bytes is None else None
        self._ceilings = _ceilings(disk.f_bavail * disk.f_frsize // 4 if max_bytes is None else max_bytes)
        self._ledger_bytes = 0  # what all processes had paid when this process last read the ledger
        self._bytes_not_in_ledger = 0  # what this process paid while the ledger could not be written
        self.forget_prepayment()

    def forget_prepayment(self) -> None:
        """Forget what this process has paid. A forked child must do so, since those payments are its parent's."""
        self._prepaid_bytes = 0
        self._own_paid_bytes = 0  # what this process has paid in all

    def spend(self, size: int, priority: WritePriority, folder: str) -> bool:
        """Spend `size` bytes on a write in `folder`. Return False, and spend nothing, if they would pass the limit."""
        if size > self.room(priority):
            return False
        if size > self._prepaid_bytes and not self._pay(size, priority, folder):
            return False
        self._prepaid_bytes -= size
        return True

    def release(self, size: int) -> None:
        """Give back bytes that were spent, and then deleted or never written. This process may spend them again."""
        self._prepaid_bytes += size

    def read_ledger(self, folder: str) -> None:
        """Read how much the run has paid. If the ledger was deleted, start again with a new ledger in `folder`."""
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
            if os.stat(path).st_size * BLOCK_BYTES <= self._own_paid_bytes:
                os.unlink(path)

    def room(self, priority: WritePriority) -> int:
        """Return how many bytes were left for writes of this priority when the process last read the ledger."""
        return self._ceilings[priority] - self._ledger_bytes - self._bytes_not_in_ledger + self._prepaid_bytes

    def _pay(self, size: int, priority: WritePriority, folder: str) -> bool:
        """Pay for `size` bytes if there is room. A busy process pays a little more, to write the ledger less often."""
        self.read_ledger(folder)
        room = self.room(priority)
        if size > room or (priority < WritePriority.CRASH_RECORD and self._would_leave_too_little_free(size, folder)):
            return False
        extra_bytes = min(self._own_paid_bytes // 8, (room - size) // 32, _MAX_PREPAID_BYTES)
        payment = whole_blocks(max(size - self._prepaid_bytes, 0) + extra_bytes)
        self._append_to_ledger(payment)
        self._prepaid_bytes += payment
        self._own_paid_bytes += payment
        return size <= self.room(priority)  # Another process may have paid at the same moment.

    def _append_to_ledger(self, payment: int) -> None:
        """Add a payment to the ledger. The file is not kept open, since the program might close its descriptor."""
        bytes_in_ledger = 0
        with suppress(OSError):
            if not self._ledger_bytes:
                os.makedirs(self._ledger_folder, exist_ok=True)
            with open(f"{self._ledger_folder}/{self._ledger_name}", "ab", buffering=0) as ledger:
                bytes_in_ledger = ledger.write(b"." * (payment // BLOCK_BYTES)) * BLOCK_BYTES
                self._ledger_bytes = ledger.tell() * BLOCK_BYTES
        self._bytes_not_in_ledger += payment - bytes_in_ledger

    def _would_leave_too_little_free(self, size: int, folder: str) -> bool:
        """Return whether a write would leave less than a quarter of the bytes or inodes that were free at the start.

        The answer is always False if the user has set a limit.
        """
        start = self._disk_at_start
        if start is None:
            return False
        disk = os.statvfs(_nearest_directory(folder))
        free_bytes = disk.f_bavail * disk.f_frsize - size
        return free_bytes < start.f_bavail * start.f_frsize // 4 or disk.f_favail < start.f_favail // 4


class DiskAccount:
    """Spends a budget on the writes in one folder, and keeps their total, to give it back if the folder is deleted."""

    def __init__(self, folder: str, budget: DiskBudget) -> None:
        self.budget = budget
        self._folder = folder
        self._spent_bytes = 0

    def spend(self, size: int, priority: WritePriority) -> bool:
        """Spend `size` bytes. Return False, and spend nothing, if they would pass the limit."""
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
        """Make a directory and its missing parents, and spend their space. Raises `OSError` if there is no room."""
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
        """Remove a directory if it is empty, and give its space back."""
        with suppress(OSError):
            os.rmdir(path)
            self.release(file_cost(os.path.basename(path), BLOCK_BYTES))


# The key is the run's name, the limit, and the disk's device number. That number is None if the user has set a limit.
_budgets: dict[tuple[str, int | None, int | None], DiskBudget] = {}


def budget_for(run: str, max_bytes: int | None, folder: str) -> DiskBudget:
    """Return the budget for this run and limit. The first call makes it, with its ledger in that call's `folder`."""
    directory = _nearest_directory(folder)
    key = (run, max_bytes, os.stat(directory).st_dev if max_bytes is None else None)
    budget = _budgets.get(key) or _budgets.setdefault(key, DiskBudget(run, max_bytes, folder, os.statvfs(directory)))
    budget.read_ledger(folder)
    return budget


def _forget_prepayments() -> None:
    for budget in _budgets.values():
        budget.forget_prepayment()


os.register_at_fork(after_in_child=_forget_prepayments)
