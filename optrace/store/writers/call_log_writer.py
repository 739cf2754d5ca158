"""Writing one process's call log, within the limit on disk space.

A call log has a header, and then one line as each call begins and one as it ends. When the log can grow no more, it
keeps its first calls and its latest calls, and its header counts those in between as missing.

The *window* is the part of the file after the header. It is padded with spaces, and then filled with lines. The
*marker* is an empty file beside the log, whose name counts the missing calls if the header cannot be written.

Each write is first paid for from a `DiskAccount`. Ordinary growth has the priority `HISTORY`. What is needed to show in
which call a process crashed has the priority `CRASH_RECORD`, which may use reserved space.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from optrace.model.record import OLDEST_FORMAT_VERSION
from optrace.runtime.adapters import launch_of
from optrace.store.budget import (
    BLOCK_BYTES,
    DiskAccount,
    DiskLimitReached,
    WritePriority,
    file_cost,
    whole_blocks,
)
from optrace.store.case_file import encode_json
from optrace.store.files import create_and_keep_open, safe_name, unique_name
from optrace.store.log.entries import CALL_LOG_PATTERN, CallEnd, LogHeader, MissingCalls, ProcessInfo
from optrace.store.log.markers import LogMarker, hash_run_name
from optrace.store.log.recorded_scope import ROOM_FOR_SCOPE, RecordedScope
from optrace.store.writers.check_schedule import CheckSchedule
from optrace.store.writers.log_window import LogWindow
from optrace.store.writers.missing_counts import ROOM_FOR_COUNTS, MissingCounts
from optrace.store.writers.reopening_file import ReopeningFile

_LARGEST_GROWTH = 64 << 10  # the most bytes of padding that are added to the file at once
_MAX_PENDING_LINES = 1000


class CallLogWriter:
    """Writes this process's call log in a folder. Nothing is created on disk until there is something to write."""

    def __init__(self, folder: str, process: ProcessInfo, account: DiskAccount, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._process = process
        self._account = account
        self._warn = warn
        self._window = LogWindow(self._make_room)
        self.append = self._window.append  # writes a `CallBegin` or a `CallEnd` as a line
        # `schedule.next_check` is the time at which the owner of this writer should next call `replace_if_lost`.
        # Setting it to 0 asks for that call as soon as possible.
        self.schedule = CheckSchedule()
        self.scope = RecordedScope()  # the steps, modules and ranks that the user chose to record
        self._begin_new_log()

    def _begin_new_log(self) -> None:
        host = os.uname().nodename
        run, rank = self._process
        self._header = LogHeader(
            format=OLDEST_FORMAT_VERSION,  # Call logs have only ever had one version of their format.
            run=run,  # the name of this execution of the program, which all its processes share
            rank=rank,
            host=host,
            pid=os.getpid(),
            time=time.time_ns(),
            command=["YOUR_COMMAND"],  # The real command line may hold secrets.
        )
        self._header.scope = self.scope or None
        # These say which launcher, such as torchrun, started this process, and how many ranks its job has.
        self._header.launcher_id, self._header.world_size = launch_of(run)
        label = f"{time.strftime('%Y%m%dT%H%M%S')}-{safe_name(host)}-{unique_name()}-{os.getpid()}"
        self._name = CALL_LOG_PATTERN.replace("*", label)
        self._marker: LogMarker | None = None  # None until the marker is on disk
        self._header_bytes = 0  # the length of the padded header, or 0 until the log is on disk
        self._paid_bytes = 0  # the file size that has been paid for
        self._growth = BLOCK_BYTES  # how many bytes to add the next time that the file grows
        self._missing = MissingCounts()
        self._is_header_stale = False  # whether the header in the file still has to be rewritten
        self._pending_lines: list[CallEnd] = []  # lines that could not be written yet
        self._window.place(ReopeningFile(f"{self._folder}/{self._name}"), start=0, end=0)

    def replace_if_lost(self) -> bool:
        """Begin a new log if this one was deleted or cut short.

        Return True if the recorded test cases in the folder were deleted together with the log.
        """
        with self._window.lock:
            self.schedule.note_check(time.time_ns())
            if not self._is_lost():
                if self._is_header_stale or self._pending_lines:
                    self._retry_failed_writes()
                return False
            is_folder_empty = not _has_op_folders(self._folder)
            if is_folder_empty and self._marker is not None:
                with suppress(OSError):  # The user deleted everything on purpose, so no calls count as missing.
                    os.unlink(self._marker.path(self._folder))
            self._begin_new_log()
            return is_folder_empty

    def _is_lost(self) -> bool:
        """Return whether the log's file was deleted or cut short after it was created."""
        if not self._header_bytes:
            return False
        try:
            return os.stat(self._window.file.path).st_size <= self._window.end
        except (FileNotFoundError, NotADirectoryError):
            return True

    def note_missing(self, reason: str, op: str) -> None:
        """Count a call that was not recorded. If the count cannot be written now, it is written when it can be."""
        with self._window.lock:
            self._missing.add_call(reason, op)
            self._rewrite_header()

    def write_scope(self) -> None:
        """Write `self.scope` into the header. Call this after changing `self.scope`."""
        with self._window.lock:
            self._header.scope = self.scope
            if self._header_bytes:
                self._rewrite_header()

    def append_when_possible(self, line: CallEnd) -> None:
        """Write a line, now or else when the log can be written again."""
        with self._window.lock:
            if len(self._pending_lines) < _MAX_PENDING_LINES:
                self._pending_lines.append(line)
            self._retry_failed_writes()

    def close(self) -> None:
        """Cut the padding off the file, and close it until the next line."""
        window = self._window
        with window.lock, suppress(OSError):
            if not self._is_lost():
                self._retry_failed_writes()
                if self._header_bytes:
                    self._header.size = window.position - self._header_bytes
                    self._rewrite_header()
                    window.resize_file(window.position + 1)
        with window.lock:
            self._growth = BLOCK_BYTES
            window.file.close()

    def _retry_failed_writes(self) -> None:
        """Try again to write what could not be written."""
        if self._is_header_stale:
            self._rewrite_header()
        # `append` may begin a new log, which replaces `self._pending_lines`. So the loop keeps the old list.
        pending_lines = self._pending_lines
        with suppress(OSError):
            while pending_lines:
                self.append(pending_lines[0])
                del pending_lines[0]
        if pending_lines:
            self.schedule.next_check = 0

    def _rewrite_header(self) -> None:
        """Write the header with its counts of missing calls. If that fails, put their total into the marker's name."""
        self._is_header_stale = True
        self._header.missing = self._missing.entries
        try:
            self.create()
            self._window.file.write_at(encode_json(self._header).ljust(self._header_bytes), 0)
            self._is_header_stale = False
        except OSError:
            self.schedule.next_check = 0
            with suppress(OSError):
                self._rename_marker()

    def _rename_marker(self) -> None:
        if self._marker is not None:
            marker = self._marker._replace(missing_calls=self._missing.total)
            os.rename(self._marker.path(self._folder), marker.path(self._folder))
            self._marker = marker

    def create(self) -> None:
        """Create the log with its header, unless that has been done."""
        if self._header_bytes:
            return
        with self._window.lock:
            if not self._header_bytes:
                self._account.make_directory(self._folder)
                self._create_marker()
                self._create_file()

    def _create_marker(self) -> None:
        if self._marker is None:
            marker = LogMarker(self._name, hash_run_name(self._process.run), self._process.rank, missing_calls=0)
            cost_of_both_names = file_cost(marker.name, size=0) + file_cost(self._name, size=0)
            if not self._account.spend(cost_of_both_names, WritePriority.CRASH_RECORD):
                raise DiskLimitReached
            os.close(create_and_keep_open(marker.path(self._folder), b""))
            self._marker = marker

    def _create_file(self) -> None:
        # The padding lets the header be rewritten in place, with counts of missing calls and with a longer scope.
        text = encode_json(self._header) + b" " * (ROOM_FOR_COUNTS + ROOM_FOR_SCOPE)
        if not self._pay_for(len(text) + 1, WritePriority.CRASH_RECORD):
            raise DiskLimitReached
        path = self._window.file.path
        os.close(create_and_keep_open(path, text + b"\n"))
        self._window.place(ReopeningFile(path), start=len(text), end=len(text))
        self._header_bytes = len(text)

    def _make_room(self, size: int) -> None:
        """Make `size` bytes free for a line, by growing the file or else by dropping older calls."""
        if self._is_cut_short():  # Growing the file would hide that, and leave a hole where its header was.
            self._begin_new_log()
        self.create()
        window = self._window
        try:
            self._grow(size, WritePriority.HISTORY)
            return
        except OSError as error:
            reason = error.strerror or type(error).__name__
        if size > window.free_bytes:
            # Lines before `kept_until` are never dropped. The first time, keep the first half of the log.
            if window.kept_until == self._header_bytes:
                window.kept_until += (window.position - self._header_bytes) // 2
            window.drop_older_calls(reason, self._count_dropped)
        if size > window.free_bytes:
            self._grow(size, WritePriority.CRASH_RECORD)

    def _is_cut_short(self) -> bool:
        return self._header_bytes > 0 and self._window.file.size() <= self._window.end

    def _grow(self, size: int, priority: WritePriority) -> None:
        """Make the file long enough for `size` more bytes. Raises `OSError` if the limit or the disk refuses.

        Ordinary growth adds more padding each time, so that a busy log has to grow less often.
        """
        least_size = whole_blocks(self._window.position + size + 1)
        padded_size = least_size + self._growth - BLOCK_BYTES
        sizes_to_try = [padded_size, least_size] if priority < WritePriority.CRASH_RECORD else [least_size]
        for file_size in sizes_to_try:
            if self._pay_for(file_size, priority):
                self._window.resize_file(file_size)
                # The next padding may be 1/8 of the file, or 1/1024 of the space that is left, whichever is more.
                affordable_padding = max(file_size // 8, self._account.budget.room(priority) // 1024)
                self._growth = min(2 * self._growth, whole_blocks(affordable_padding), _LARGEST_GROWTH)
                return
        raise DiskLimitReached

    def _pay_for(self, file_size: int, priority: WritePriority) -> bool:
        """Pay for growing the file to this size, and return whether that is within the limit."""
        added_bytes = whole_blocks(file_size) - self._paid_bytes
        if added_bytes > 0:
            if not self._account.spend(added_bytes, priority):
                return False
            self._paid_bytes += added_bytes
        return True

    def _count_dropped(self, dropped: MissingCalls) -> None:
        self._missing.add(dropped)
        self._rewrite_header()
        self._warn(f"the call log keeps only its start and its latest calls: {dropped.reason}")


def _has_op_folders(folder: str) -> bool:
    """Return whether the folder has any subfolder. Each recorded op has one, for its test cases."""
    try:
        with os.scandir(folder) as entries:
            return any(entry.is_dir() for entry in entries)
    except OSError:
        return False
