"""A `gen_case` folder, as a recording process writes it.

A case's text has two parts. The head holds the inputs, and is written before the call runs, as an unfinished case
with a temporary id. The tail holds the outcome. It is added after the call, and the case then gets its final id.

The folder also has a call log, which lists the process's calls, and value files, which have the raw bytes of tensors.
The budget is the disk space that the recording may take. Each write is charged to it, and its `Need` says how
important the write is.

An `OwnFile` is a file that is opened again if the recorded program has closed or reused its descriptor.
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
from optrace.store.budget import DiskAccount, DiskBudget, DiskLimitReached, Need, file_cost, whole_blocks
from optrace.store.case import is_readable_case
from optrace.store.case_file import UNFINISHED_SUFFIX, UNFINISHED_TAIL
from optrace.store.files import safe_name
from optrace.store.log.entries import ProcessInfo
from optrace.store.values import ValueFiles
from optrace.store.versions import declare_version
from optrace.store.writers.call_log_writer import CallLogWriter
from optrace.store.writers.own_file import OwnFile
from optrace.store.writers.value_file_writer import ValueFileWriter

_UNFINISHED_ID_SUFFIX = UNFINISHED_SUFFIX.removesuffix(".json")
_MAX_OPEN_CASES = 4  # thousands of async calls in flight must not use up the program's file descriptors
_MAX_TRIES = 20  # to create a file in an op's folder, which another process removes whenever it is empty


class UnfinishedCase(msgspec.Struct, gc=False):
    """The file of a case whose call is running."""

    id: str
    op_folder: str
    file: OwnFile
    head: bytes
    cost: int  # the bytes of disk that it is charged for
    is_within_limit: bool  # If not, the file is there only in case of a crash, and is deleted after the call.


class CaseFolder:
    """The owner of a folder's call log, cases and value files in this process. Get one from `open_folder`.

    Nothing is created on disk until something is recorded.
    """

    def __init__(self, path: str, process: ProcessInfo, budget: DiskBudget, warn: Callable[[str], None]) -> None:
        self.path = path
        self.account = DiskAccount(path, budget)
        self.log = CallLogWriter(path, process, self.account, warn)
        self.deletions = 0  # how often the folder was found to have been deleted
        self._pid = os.getpid()
        self._is_finalizing = sys.is_finalizing
        self._users: set[weakref.ref[object]] = set()
        self._value_files = ValueFileWriter(self.account)
        self._case_sizes: BoundedCache[str, int] = BoundedCache(32768)  # of the finished cases on disk, by id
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
        if self.log.replace_if_lost():
            self.account.release_all()
            self.deletions += 1

    def note_missing(self, reason: str, op: str) -> None:
        """Count, in the folder, one call of `op` that was not recorded. This raises no `OSError`."""
        with suppress(OSError):
            self.check_for_deletion()
        self.log.note_missing(reason, op)

    def store_values(self, op: str, contents: ValueFiles, text_bytes: int) -> dict[str, str] | None:
        """Write the value files that the op's folder lacks, if the limit has room for them and `text_bytes` more.

        Returns None if it has not. Otherwise the result has the true hash of each file whose tensor changed after
        the file was named, by that name.
        """
        if not contents and text_bytes <= self.account.budget.room(Need.VALUES):
            return {}  # All of a small case's values are in its text. The shortcut is for speed.
        return self._value_files.store(f"{self.path}/{safe_name(op)}", contents, text_bytes)

    def has_value_file(self, op: str, name: str) -> bool:
        return os.access(f"{self.path}/{safe_name(op)}/{name}", os.F_OK)

    def has_case(self, op: str, case_id: str) -> bool:
        """Return whether a finished case is on disk and can be read. It may have been edited."""
        return self._is_readable(f"{self.path}/{safe_name(op)}/{case_id}.json", case_id)

    def _is_readable(self, path: str, case_id: str) -> bool:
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
        """Write an unfinished case. Past the disk limit, it uses the space reserved for recording a crash."""
        self.log.create()
        op_name = safe_name(op)
        op_folder = f"{self.path}/{op_name}"
        unfinished_id = f"{op_name}_{files.unique_name()}{_UNFINISHED_ID_SUFFIX}"
        head = declare_version(head, head)
        text = head + UNFINISHED_TAIL
        cost = file_cost(unfinished_id, len(text))
        is_within_limit = self.account.spend(cost, Need.HISTORY)
        if not is_within_limit and not self.account.spend(cost, Need.CRASH):
            raise DiskLimitReached
        try:
            file = self._create_file(f"{op_folder}/{unfinished_id}.json", text)
        except BaseException:
            self.account.release(cost)
            raise
        if len(self._open_case_ids) < _MAX_OPEN_CASES:
            self._open_case_ids.add(unfinished_id)
        else:
            file.close()
        return UnfinishedCase(unfinished_id, op_folder, file, head, cost, is_within_limit)

    def _create_file(self, path: str, text: bytes) -> OwnFile:
        for _ in range(_MAX_TRIES):
            try:
                return OwnFile(path, files.create_and_keep_open(path, text))
            except FileNotFoundError:
                self.account.make_directory(os.path.dirname(path))
        return OwnFile(path, files.create_and_keep_open(path, text))

    def finish_case(self, case: UnfinishedCase, case_id: str, tail: bytes) -> bool:
        """Add the tail to an unfinished case, and give it its final id. Return False if the limit has no room for it.

        Raises `FileNotFoundError` if the case was deleted while its call ran.
        """
        path = f"{case.op_folder}/{case_id}.json"
        if os.access(path, os.F_OK) and self._is_readable(path, case_id):
            self.discard_case(case)
            return True
        tail = tail.ljust(len(UNFINISHED_TAIL))
        size = len(case.head) + len(tail)
        added_bytes = whole_blocks(size) - whole_blocks(len(case.head) + len(UNFINISHED_TAIL))
        if not case.is_within_limit or (added_bytes and not self.account.spend(added_bytes, Need.HISTORY)):
            self.discard_case(case)
            return False
        head = declare_version(case.head, tail)
        if head != case.head:
            case.file.write_at(head, 0)
        case.file.write_at(tail, len(head))
        self.close_case(case)
        os.rename(case.file.path, path)
        self._case_sizes.put(case_id, size)
        return True

    def write_case(self, op: str, case_id: str, head: bytes, tail: bytes) -> bool:
        """Write a finished case in one step. Return False if the limit has no room for it."""
        case = self.begin_case(op, head)
        try:
            return self.finish_case(case, case_id, tail)
        except BaseException:
            self.discard_case(case)
            raise

    def discard_case(self, case: UnfinishedCase) -> None:
        """Delete an unfinished case, and its op's folder if that is then empty."""
        self.close_case(case)
        with suppress(FileNotFoundError):
            os.unlink(case.file.path)
            self.account.release(case.cost)
            self.account.remove_empty_directory(case.op_folder)

    def close_case(self, case: UnfinishedCase) -> None:
        """Close an unfinished case's file, which stays on disk."""
        self._open_case_ids.discard(case.id)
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
