"""A `gen_case` folder, as a recording process writes it.

A case's text has two parts. The head holds the inputs, and is written before the call runs, as an unfinished case
with a temporary id. The tail holds the outcome. It is added after the call, and the case then gets its final id.

The folder also has a call log, which lists the process's calls, and value files, which have the raw bytes of tensors.
Each write is charged to the budget, which is the disk space that the recording may take.
"""

import atexit
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from optrace.runtime.bounded_cache import BoundedCache
from optrace.store import files
from optrace.store.budget import DiskAccount, DiskBudget, DiskLimitReached, WritePriority, file_cost, whole_blocks
from optrace.store.case import is_readable_case
from optrace.store.case_file import UNFINISHED_SUFFIX, UNFINISHED_TAIL
from optrace.store.files import safe_name
from optrace.store.log.entries import ProcessInfo
from optrace.store.values import ValueFiles
from optrace.store.writers.call_log_writer import CallLogWriter
from optrace.store.writers.reopening_file import ReopeningFile
from optrace.store.writers.value_file_writer import ValueFileWriter

_UNFINISHED_ID_SUFFIX = UNFINISHED_SUFFIX.removesuffix(".json")
_MAX_OPEN_CASES = 4  # thousands of async calls in flight must not use up the program's file descriptors
_MAX_TRIES = 20  # to create a file in an op's folder, which another process removes whenever it is empty


class TemporaryName(msgspec.Struct, gc=False):
    """The name of an unfinished case. Once that is finished, the op's next case gets the same name.

    A file is created and deleted more quickly under a name that the system has just looked up.
    """

    op: str
    id: str
    op_folder: str
    path: str
    cost: int  # the bytes of disk for its entry in the directory


class UnfinishedCase(msgspec.Struct, gc=False):
    """The file of a case whose call is running."""

    name: TemporaryName
    file: ReopeningFile
    head: bytes
    cost: int  # the bytes of disk that it is charged for
    is_within_limit: bool  # If not, the file is there only in case of a crash, and is deleted after the call.


class CaseFolder:
    """The owner of a folder's call log, cases and value files in this process. Get one from `open_folder`.

    Nothing is created on disk until something is recorded.
    """

    def __init__(self, path: str, process: ProcessInfo, budget: DiskBudget, warn: Callable[[str], None]) -> None:
        self.path = path
        self.account = DiskAccount(path, budget)  # charges this folder's writes to the budget
        self.log = CallLogWriter(path, process, self.account, warn)
        self.deletions = 0  # how often the folder was found to have been deleted
        self._pid = os.getpid()
        self._is_finalizing = sys.is_finalizing
        self._users: set[weakref.ref[object]] = set()
        self._value_files = ValueFileWriter(self.account)
        self._case_sizes: BoundedCache[str, int] = BoundedCache(32768)  # of the finished cases on disk, by id
        self._free_names: BoundedCache[str, TemporaryName] = BoundedCache(4096)  # by op
        self._open_case_ids: set[str] = set()  # the unfinished cases whose files are open

    def add_user(self, user: object) -> None:
        """Keep the folder's files open for as long as `user` exists."""
        self._users.add(weakref.ref(user, self._remove_user))

    def _remove_user(self, user: weakref.ref[object]) -> None:
        """Free files and memory after the last user, since a program may record into thousands of folders in turn."""
        self._users.discard(user)
        if self._is_finalizing():  # The log was closed at exit, and the modules' names may be gone by now.
            return
        if not self._users and self._pid == os.getpid():  # A forked child must leave its parent's log alone.
            self.log.close()
            self._value_files.forget_paths()
            self._case_sizes.clear()

    def check_for_deletion(self) -> None:
        """Start a new log if this one is gone. If the cases are gone too, their disk space can be spent again."""
        self.log.schedule.note_folder_size(len(self._case_sizes))
        if self.log.replace_if_lost():
            self.account.release_all()
            self._case_sizes.clear()
            self.deletions += 1

    def check_for_deletion_if_due(self, now: int) -> None:
        """Do what `check_for_deletion` does, if the log is due for a check at this time in nanoseconds."""
        if now >= self.log.schedule.next_check:
            self.check_for_deletion()

    def note_missing(self, reason: str, op: str) -> None:
        """Count, in the folder, one call of `op` that was not recorded. This raises no `OSError`."""
        with suppress(OSError):
            self.check_for_deletion()
        self.log.note_missing(reason, op)

    def store_values(self, op: str, contents: ValueFiles, text_bytes: int) -> dict[str, str] | None:
        """Write the value files that the op's folder lacks, if the limit has room for them and `text_bytes` more.

        Returns None if there is no room. A file is named after its hash, but another thread may change the tensor
        before it is written. So the result maps the old name of each such file to its true hash.
        """
        return self._value_files.store(f"{self.path}/{safe_name(op)}", contents, text_bytes)

    def has_value_file(self, op: str, name: str) -> bool:
        return os.access(f"{self.path}/{safe_name(op)}/{name}", os.F_OK)

    def case_path(self, op: str, case_id: str) -> str:
        return f"{self.path}/{safe_name(op)}/{case_id}.json"

    def has_case(self, op: str, case_id: str) -> bool:
        """Return whether a finished case is on disk and can be read. It may have been edited."""
        return self.is_readable(self.case_path(op, case_id), case_id)

    def is_readable(self, path: str, case_id: str) -> bool:
        """Return whether there is a valid case at `path`. The file is parsed only if its size is new."""
        try:
            size = os.stat(path).st_size
        except OSError:
            return False
        if size != self._case_sizes.get(case_id):
            if not is_readable_case(Path(path)):
                return False
            self._case_sizes.put(case_id, size)
        return True

    def begin_case(self, op: str, head: bytes) -> UnfinishedCase:
        """Write an unfinished case. Past the disk limit, it uses the space reserved for recording a crash.

        The first try saves a look at the folder, since it fails anyway if the folder has been deleted.
        """
        self.log.create()
        name = self._free_names.pop(op, None) or self._new_name(op)
        try:
            return self._create_case(name, head)
        except (FileNotFoundError, DiskLimitReached):
            return self._create_case_and_folder(name, head)

    def _create_case_and_folder(self, name: TemporaryName, head: bytes) -> UnfinishedCase:
        """Try again to write an unfinished case, after looking for a deletion, and making the op's folder."""
        self.check_for_deletion()
        self.log.create()
        for _ in range(_MAX_TRIES):
            with suppress(FileNotFoundError):
                self.account.make_directory(name.op_folder)
                return self._create_case(name, head)
        return self._create_case(name, head)

    def _create_case(self, name: TemporaryName, head: bytes) -> UnfinishedCase:
        """Pay for an unfinished case, and write it. Raises `FileNotFoundError` if its op has no folder."""
        text = head + UNFINISHED_TAIL
        cost = name.cost + whole_blocks(len(text))
        # Near the limit `HISTORY` is refused first, which leaves a reserve for `CRASH_RECORD`.
        is_within_limit = self.account.spend(cost, WritePriority.HISTORY)
        if not is_within_limit and not self.account.spend(cost, WritePriority.CRASH_RECORD):
            raise DiskLimitReached
        try:
            file = ReopeningFile(name.path, files.create_and_keep_open(name.path, text))
        except BaseException:
            self.account.release(cost)
            raise
        if len(self._open_case_ids) < _MAX_OPEN_CASES:
            self._open_case_ids.add(name.id)
        else:
            file.close()
        return UnfinishedCase(name, file, head, cost, is_within_limit)

    def _new_name(self, op: str) -> TemporaryName:
        op_name = safe_name(op)
        op_folder = f"{self.path}/{op_name}"
        case_id = f"{op_name}_{files.unique_name()}{_UNFINISHED_ID_SUFFIX}"
        return TemporaryName(op, case_id, op_folder, f"{op_folder}/{case_id}.json", file_cost(case_id, 0))

    def finish_case(self, case: UnfinishedCase, case_id: str, head: bytes, tail: bytes) -> bool:
        """Add the tail to an unfinished case, and give it its final id. Return False if the limit has no room for it.

        `head` may declare a newer format version than the one on disk. Raises `FileNotFoundError` if the case was
        deleted while its call ran.
        """
        name = case.name
        path = f"{name.op_folder}/{case_id}.json"
        tail = tail.ljust(len(UNFINISHED_TAIL))
        size = len(head) + len(tail)
        added_bytes = name.cost + whole_blocks(size) - case.cost
        if not case.is_within_limit or (added_bytes and not self.account.spend(added_bytes, WritePriority.HISTORY)):
            is_on_disk_already = self.is_readable(path, case_id)
            self.discard_case(case)
            return is_on_disk_already
        case.cost += added_bytes
        if head != case.head:
            case.file.write_at(head, 0)
        self._open_case_ids.discard(name.id)
        case.file.write_and_close(tail, len(head))
        if self._move_unless_taken(name.path, path, case_id):
            self._case_sizes.put(case_id, size)
            self._free_names.put(name.op, name)
        else:
            self.discard_case(case)
        return True

    def _move_unless_taken(self, temporary: str, path: str, case_id: str) -> bool:
        """Give a case's file its final path. Return False if a readable case is there, which may have been edited."""
        try:
            os.link(temporary, path)  # With `unlink`, this is quicker than a test for the path and a rename.
        except OSError:  # The path is taken, or the file system has no hard links.
            if self.is_readable(path, case_id):
                return False
            os.rename(temporary, path)
        else:
            os.unlink(temporary)
        return True

    def write_case(self, op: str, case_id: str, head: bytes, tail: bytes) -> bool:
        """Write a finished case in one step. Return False if the limit has no room for it."""
        case = self.begin_case(op, head)
        try:
            return self.finish_case(case, case_id, head, tail)
        except BaseException:
            self.discard_case(case)
            raise

    def discard_case(self, case: UnfinishedCase) -> None:
        """Delete an unfinished case, and its op's folder if that is then empty."""
        self.close_case(case)
        with suppress(FileNotFoundError):
            os.unlink(case.file.path)
            self.account.release(case.cost)
            self.account.remove_empty_directory(case.name.op_folder)

    def close_case(self, case: UnfinishedCase) -> None:
        """Close an unfinished case's file, which stays on disk."""
        self._open_case_ids.discard(case.name.id)
        case.file.close()


_folders: dict[str, CaseFolder] = {}  # by path


def open_folder(path: str, process: ProcessInfo, budget: DiskBudget, warn: Callable[[str], None]) -> CaseFolder:
    """Return this process's one `CaseFolder` for a path, which spends `budget` from here on.

    `warn` is told whenever the log drops calls to make room for later ones.
    """
    folder = _folders.get(path) or _folders.setdefault(path, CaseFolder(path, process, budget, warn))
    folder.account.budget = budget
    return folder


def _close_logs() -> None:
    for folder in list(_folders.values()):
        folder.log.close()


atexit.register(_close_logs)
os.register_at_fork(after_in_child=_folders.clear)  # A forked child must not share its parent's logs and locks.
