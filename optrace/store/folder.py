"""Writing into a `gen_case` folder, in which a running program's calls are recorded as test cases.

A case's text has two parts. The *head* holds the inputs. It is written before the call runs, as an *unfinished* case
with a temporary id. The *tail* says how the call ended. It is added after the call, and the case then gets its final
id. A case's *id* is the name of its file without `.json`, and each op has a subfolder for its cases.

The folder also has a *call log*, which lists the process's calls, and *value files*, which have the raw bytes of
tensors. Each write is charged to the *budget*, which keeps the recording within its limit on disk space.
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
_MAX_OPEN_CASES = 4  # Thousands of async calls may run at once. They must not use up the program's file descriptors.
# How often to try to create a file in an op's folder. Another process may remove that folder whenever it is empty.
_MAX_TRIES = 20


class TemporaryName(msgspec.Struct, gc=False):
    """The name of an unfinished case. When the case is finished, the op's next unfinished case reuses the name.

    A file is created and deleted more quickly under a name that the system has just looked up.
    """

    op: str
    id: str
    op_folder: str
    path: str
    cost: int  # the bytes of disk that the name takes in its directory


class UnfinishedCase(msgspec.Struct, gc=False):
    """The file of a case whose call is running."""

    name: TemporaryName
    file: ReopeningFile
    head: bytes
    cost: int  # the bytes of disk that have been charged to the budget for it
    # If this is false, the disk limit is reached. The file is only there to show a crash, and is deleted later.
    is_within_limit: bool


class CaseFolder:
    """Writes this process's call log, cases and value files in one folder. Get one from `open_folder`.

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
        self._case_sizes: BoundedCache[str, int] = BoundedCache(32768)  # the file size of each finished case, by id
        self._free_names: BoundedCache[str, TemporaryName] = BoundedCache(4096)  # a name to reuse, for each op
        self._open_case_ids: set[str] = set()  # the unfinished cases whose files are open

    def add_user(self, user: object) -> None:
        """Keep the folder's files open for as long as `user` exists. A user is any object that records into it."""
        self._users.add(weakref.ref(user, self._remove_user))

    def _remove_user(self, user: weakref.ref[object]) -> None:
        """Forget a user that no longer exists. After the last one, close the log and clear the caches.

        A program may record into thousands of folders, one after another.
        """
        self._users.discard(user)
        # While Python shuts down, the log is closed already, and the globals of modules may have been cleared.
        if self._is_finalizing():
            return
        if not self._users and self._pid == os.getpid():  # A forked child must leave its parent's log alone.
            self.log.close()
            self._value_files.forget_paths()
            self._case_sizes.clear()

    def check_for_deletion(self) -> None:
        """Start a new log if the log was deleted. If the cases were deleted too, release their disk space."""
        # The schedule says when to check next. A fuller folder takes longer to delete, so it is checked less often.
        self.log.schedule.note_folder_size(len(self._case_sizes))
        were_cases_deleted = self.log.replace_if_lost()
        if were_cases_deleted:
            self.account.release_all()
            self._case_sizes.clear()
            self.deletions += 1

    def check_for_deletion_if_due(self, now: int) -> None:
        """Call `check_for_deletion` if the time for the next check has come. `now` is in nanoseconds."""
        if now >= self.log.schedule.next_check:
            self.check_for_deletion()

    def note_missing(self, reason: str, op: str) -> None:
        """Count in the call log one call of `op` that was not recorded. This raises no `OSError`."""
        with suppress(OSError):
            self.check_for_deletion()
        self.log.note_missing(reason, op)

    def store_values(self, op: str, contents: ValueFiles, text_bytes: int) -> dict[str, str] | None:
        """Write the value files that the op's folder lacks. `contents` has each file's bytes, by the file's name.

        Return None if the disk limit has no room for the files and for `text_bytes`, the size of the case's own text.

        A file is named after its hash, but another thread may have changed a tensor since it was hashed. Return the
        true hash of each file to which that happened, by the name that it has in `contents`.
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
        """Return whether there is a valid case at `path`. The file is parsed only if its size has changed."""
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
        """Write an unfinished case. If the disk limit is reached, use the space that is reserved for showing a crash.

        To save time, this does not first check that the folder exists. If the write fails, it checks and tries again.
        """
        self.log.create()
        name = self._free_names.pop(op, None) or self._new_name(op)
        try:
            return self._create_case(name, head)
        except (FileNotFoundError, DiskLimitReached):
            return self._create_case_and_folder(name, head)

    def _create_case_and_folder(self, name: TemporaryName, head: bytes) -> UnfinishedCase:
        """Try again to write an unfinished case, after checking for a deletion and making the op's folder."""
        self.check_for_deletion()
        self.log.create()
        for _ in range(_MAX_TRIES):
            with suppress(FileNotFoundError):
                self.account.make_directory(name.op_folder)
                return self._create_case(name, head)
        return self._create_case(name, head)

    def _create_case(self, name: TemporaryName, head: bytes) -> UnfinishedCase:
        """Charge an unfinished case to the budget, and write it. Raises `FileNotFoundError` if its op has no folder."""
        text = head + UNFINISHED_TAIL
        cost = name.cost + whole_blocks(len(text))
        # `HISTORY` is the priority of an ordinary write. `CRASH_RECORD` may also use the space reserved for crashes.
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

        `head` may differ from the head on disk, by declaring a newer version of the format. Raises `FileNotFoundError`
        if the case was deleted while its call ran.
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
        """Move a case's file to its final path, and return whether it was moved.

        A readable case at that path is not replaced, since the user may have edited it.
        """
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
    """Return this process's only `CaseFolder` for a path. Its later writes are charged to `budget`.

    `warn` is called with a message whenever the log drops older calls to make room for later ones.
    """
    folder = _folders.get(path) or _folders.setdefault(path, CaseFolder(path, process, budget, warn))
    folder.account.budget = budget
    return folder


def _close_logs() -> None:
    for folder in list(_folders.values()):
        folder.log.close()


atexit.register(_close_logs)
os.register_at_fork(after_in_child=_folders.clear)  # A forked child must not share its parent's logs and locks.
