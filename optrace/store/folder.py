"""A `gen_case` folder, as a recording process writes it.

A case's text has two parts. The head holds the inputs, and is written before the call runs, as an unfinished case
with a temporary id. The tail holds the outcome. It is added after the call, and the case then gets its final id.
"""

import os
import threading
import weakref
from io import FileIO

from optrace.runtime.bounded_cache import BoundedCache
from optrace.store import files
from optrace.store.budget import DiskBudget, count_blocks
from optrace.store.case_file import UNFINISHED_SUFFIX, UNFINISHED_TAIL
from optrace.store.files import safe_name
from optrace.store.log.entries import ProcessInfo, start_log
from optrace.store.values import ValueFiles

_UNFINISHED_ID_SUFFIX = UNFINISHED_SUFFIX.removesuffix(".json")
_MOST_OPEN_CASES = 4  # thousands of async calls in flight must not use up the program's file descriptors


class CaseFolder:
    """The owner of a folder's call log, value files and disk budget in this process. Get one from `open_folder`.

    Nothing is created on disk until something is recorded.
    """

    def __init__(self, path: str, process: ProcessInfo) -> None:
        self.path = path
        self.budget = DiskBudget(path, process.run)
        self.log: FileIO | None = None  # this process's call log, while it is open
        self._log_path: str | None = None
        self._log_lock = threading.Lock()
        self._process = process
        self._users: set[weakref.ref[object]] = set()
        self._value_file_paths: BoundedCache[str, str] = BoundedCache(8192)  # where each file was last seen
        self._case_descriptors: dict[str, int] = {}  # of unfinished cases, by id

    def add_user(self, user: object) -> None:
        """Keep the folder's files open for as long as `user` exists."""
        self._users.add(weakref.ref(user, self._remove_user))

    def _remove_user(self, user: weakref.ref[object]) -> None:
        """Free files and memory after the last user, since a program may record into thousands of folders in turn."""
        self._users.discard(user)
        if not self._users:
            self.log = None
            self.budget.close_ledger()
            self._value_file_paths.clear()

    def is_deleted(self) -> bool:
        """Return whether the call log that this process wrote here is gone."""
        return self._log_path is not None and not os.path.exists(self._log_path)

    def open_log(self) -> FileIO:
        """Open and return this process's call log, which is created the first time."""
        with self._log_lock:
            if self._log_path is None:
                self._log_path = start_log(self.path, self._process)
            log = self.log = files.Appender(self._log_path)
        return log

    def note_missing(self, reason: str, op: str) -> None:
        """Count, in the folder, one call of `op` that was not recorded. This raises no `OSError`."""

    def store_values(self, op: str, contents: ValueFiles, text_blocks: int) -> bool:
        """Write the value files that the op's folder lacks, and charge for them and for `text_blocks` of case text.

        Returns False, and writes nothing, if that would pass the disk limit.
        """
        missing = {}
        blocks = text_blocks
        for name, data in contents.items():
            if not self._reuse_value_file(op, name):
                missing[name] = data
                blocks += count_blocks(len(data))
        if blocks and not self.budget.spend(blocks):
            return False
        for name, data in missing.items():
            path = f"{self.path}/{safe_name(op)}/{name}"
            files.write_atomically(path, data)
            self._value_file_paths.put(name, path)
        return True

    def _reuse_value_file(self, op: str, name: str) -> bool:
        """Return whether the op's folder has this value file, after trying to link it from another op's folder."""
        path = f"{self.path}/{safe_name(op)}/{name}"
        if not os.access(path, os.F_OK):
            other_path = self._value_file_paths.get(name)
            if other_path is None or not files.try_link(other_path, path):
                return False
        self._value_file_paths.put(name, path)
        return True

    def begin_case(self, op: str, head: bytes) -> str:
        """Write an unfinished case, and return its temporary id."""
        op_folder = safe_name(op)
        unfinished_id = f"{op_folder}_{files.unique_name()}{_UNFINISHED_ID_SUFFIX}"
        descriptor = files.create_and_keep_open(f"{self.path}/{op_folder}/{unfinished_id}.json", head + UNFINISHED_TAIL)
        if len(self._case_descriptors) < _MOST_OPEN_CASES:
            self._case_descriptors[unfinished_id] = descriptor
        else:
            os.close(descriptor)
        return unfinished_id

    def finish_case(self, op: str, unfinished_id: str, case_id: str, head: bytes, tail: bytes) -> None:
        """Add the tail to an unfinished case, and give the case its final id."""
        op_path = f"{self.path}/{safe_name(op)}"
        unfinished_path = f"{op_path}/{unfinished_id}.json"
        descriptor = self._case_descriptors.pop(unfinished_id, None)
        if descriptor is None:
            descriptor = os.open(unfinished_path, os.O_WRONLY)
        try:
            files.write_at(descriptor, tail.ljust(len(UNFINISHED_TAIL)), len(head))
        finally:
            os.close(descriptor)
        files.rename_unless_present(unfinished_path, f"{op_path}/{case_id}.json")

    def write_case(self, op: str, case_id: str, text: bytes) -> None:
        """Write a finished case in one step."""
        files.write_atomically(f"{self.path}/{safe_name(op)}/{case_id}.json", text)

    def discard_case(self, op: str, unfinished_id: str) -> None:
        """Delete an unfinished case."""
        if unfinished_id in self._case_descriptors:
            os.close(self._case_descriptors.pop(unfinished_id))
        os.unlink(f"{self.path}/{safe_name(op)}/{unfinished_id}.json")


_folders: dict[str, CaseFolder] = {}  # by path


def open_folder(path: str, process: ProcessInfo) -> CaseFolder:
    """Return this process's one `CaseFolder` for a path. A folder that has been deleted gets a new one."""
    folder = _folders.get(path)
    if folder is None:
        return _folders.setdefault(path, CaseFolder(path, process))  # another thread may have come first
    if folder.is_deleted():
        folder = _folders[path] = CaseFolder(path, process)
    return folder


# A forked child must not share its parent's call logs, locks or prepaid disk blocks.
os.register_at_fork(after_in_child=_folders.clear)
