"""The limit on the disk space that a run's values may take in one folder.

Space is counted in disk blocks. The ledger is a file that all processes of the run share: each appends one byte for
each block that it pays for, so the ledger's length is their total, and no lock is needed.
"""

import os
import shutil
from io import FileIO

from optrace.store.files import Appender, safe_name

_BLOCK_BYTES = 4096
_MOST_PREPAID_BLOCKS = 32


def count_blocks(size: int) -> int:
    """Return how many disk blocks a file of `size` bytes takes."""
    return (size + _BLOCK_BYTES - 1) // _BLOCK_BYTES


class DiskBudget:
    """One process's view of the disk space that its run has left in a folder."""

    def __init__(self, folder: str, run: str) -> None:
        self.is_used_up = False
        self._folder = folder
        self._ledger_path = f"{folder}/.spent-{safe_name(run)}"
        self._ledger: FileIO | None = None
        self._given_limit: int | None = None
        self._default_limit: int | None = None
        self._spent_bytes = 0  # by all processes, as of this one's latest payment
        self._prepaid_blocks = 0
        self._payments = 0

    def set_limit(self, max_bytes: int | None) -> None:
        """Set the limit, where None means a quarter of the free disk space. What has been spent still counts."""
        if max_bytes != self._given_limit:
            self._prepaid_blocks = 0
        self._given_limit = max_bytes
        self.is_used_up = False  # the next payment finds out

    def spend(self, blocks: int) -> bool:
        """Charge for these blocks, and return whether they are within the limit."""
        limit = self._limit_bytes()
        if blocks * _BLOCK_BYTES > limit:
            self.is_used_up = True
        elif blocks > self._prepaid_blocks and not self.is_used_up:
            self._pay(blocks, limit)
        if self.is_used_up:
            self._prepaid_blocks = 0
            return False
        self._prepaid_blocks -= blocks
        return True

    def close_ledger(self) -> None:
        """Close the ledger's file until the next payment."""
        self._ledger = None

    def _pay(self, blocks: int, limit: int) -> None:
        """Add blocks to the ledger. While the limit is far off, a busy process prepays some, to write less often."""
        if 2 * self._spent_bytes < limit:
            blocks += min(self._payments, _MOST_PREPAID_BLOCKS)
        ledger = self._ledger or self._open_ledger()
        ledger.write(b"." * blocks)
        self._spent_bytes = ledger.tell() * _BLOCK_BYTES
        self._prepaid_blocks += blocks
        self._payments += 1
        self.is_used_up = self._spent_bytes > limit

    def _open_ledger(self) -> FileIO:
        os.makedirs(self._folder, exist_ok=True)
        ledger = self._ledger = Appender(self._ledger_path)
        return ledger

    def _limit_bytes(self) -> int:
        if self._given_limit is not None:
            return self._given_limit
        if self._default_limit is None:
            os.makedirs(self._folder, exist_ok=True)
            self._default_limit = shutil.disk_usage(self._folder).free // 4
        return self._default_limit
