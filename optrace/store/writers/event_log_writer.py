"""Writing one process's lines to an event log, within the limit on disk space.

An event log is the file of JSON lines that the variable `GEN_CASE_LOG` names. It has a line, called an *event*, as each
call begins and as it ends. The first line of each process is its *start event*. That line is padded with spaces, so
that it can be rewritten with counts of the calls that are missing.

Other processes may append to the same file, so no line can move. When the limit is reached, a process appends a
*window*: a block of spaces, which it overwrites again and again with its latest calls.

Each write is first paid for from a `DiskAccount`. Ordinary lines have the priority `HISTORY`. The start event and the
window have the priority `CRASH_RECORD`, which may use reserved space, since they show in which call a process crashed.
"""

import os
import stat
import sys
from contextlib import suppress
from os import SEEK_CUR, SEEK_SET, lseek, pwrite
from time import time_ns

from optrace.store.budget import (
    BLOCK_BYTES,
    PAST_DISK_LIMIT,
    DiskAccount,
    DiskLimitReached,
    WritePriority,
    whole_blocks,
)
from optrace.store.case_file import encode_json
from optrace.store.log.entries import MissingCalls, ProcessInfo
from optrace.store.log.events import CallEvent, StartEvent
from optrace.store.log.recorded_scope import ROOM_FOR_SCOPE, RecordedScope
from optrace.store.writers.check_schedule import CheckSchedule
from optrace.store.writers.log_window import LogWindow, encode_json_into
from optrace.store.writers.missing_counts import ROOM_FOR_COUNTS, MissingCounts
from optrace.store.writers.reopening_file import ReopeningFile, new_mark

_LARGEST_WINDOW = 256 << 10
_WINDOW_TITLE = b'{"event":"latest","pid":%d}'  # the first line of a window
# On Linux, `pwrite` to a file that is open for appending ignores its position, and leaves the descriptor's offset
# alone. That saves setting the offset again after each line.
_DOES_PWRITE_APPEND = sys.platform == "linux"


class EventLogWriter:
    """Writes this process's part of an event log. The log may be a pipe or a device, which takes no disk space."""

    def __init__(self, path: str, process: ProcessInfo, account: DiskAccount) -> None:
        self.account = account
        self._path = path
        self._process = process
        # Even while there is no window, `_window.file` is used to read and to overwrite any part of the log.
        self._window = LogWindow(self._make_room)
        self._lock = self._window.lock
        self._line = bytearray()  # Every line is encoded into this one buffer, which saves growing a new one.
        self._descriptor = -1  # for appending
        # The descriptor is left at this unusual file offset after each write, so that it can be recognised as ours.
        self._expected_offset = new_mark()
        self._schedule = CheckSchedule()  # says when to check again that the file was not deleted
        self._device = -1
        self._inode = -1
        self._is_regular_file = False
        self.scope = RecordedScope()  # the steps, modules and ranks that the user chose to record
        self._begin_new_file()

    def _begin_new_file(self) -> None:
        self._start_event = StartEvent(os.getpid(), self._process.run, self._process.rank, time_ns())
        self._start_event.scope = self.scope or None
        self._start_event_range = range(0)  # the bytes of the file that hold the start event, once it is written
        self._missing = MissingCounts()
        self._is_start_stale = False  # whether the start event in the file still has to be rewritten
        self._known_size = 0  # The file is at least this long, unless it was cut short.
        self._prepaid_bytes = 0  # paid for, and not yet written
        self._is_last_line_partial = False
        self._window.place(ReopeningFile(self._path), start=0, end=0)  # There is no window yet.

    def write(self, event: CallEvent) -> None:
        """Write an event as a line of JSON.

        This runs twice for every recorded call, so it takes the lock without `with`, which costs twice as much.
        """
        try:
            self._lock.acquire()
            # The program may have closed the descriptor and reused its number. Its offset shows that more quickly
            # than `fstat` would.
            try:
                is_own_descriptor = lseek(self._descriptor, 0, SEEK_CUR) == self._expected_offset
            except OSError:
                is_own_descriptor = False
            if not is_own_descriptor or self._schedule.is_due_at_use(event.time):  # whether it is time for a check
                self._check_file(event.time)
            line = self._line
            encode_json_into(event, line)
            line += b"\n"
            size = len(line)
            if self._window.end:  # It is 0 until the process has a window.
                self._window.append(event)
            elif size > self._prepaid_bytes and not self._pay_for(size, WritePriority.HISTORY):
                self._add_window(size)
                self._window.append(event)
            elif _DOES_PWRITE_APPEND and self._is_regular_file and not self._is_last_line_partial:
                written = pwrite(self._descriptor, line, 0)
                self._prepaid_bytes -= size
                if written < size:
                    self._finish_short_write(bytes(line), written, self._window.file.size())
            else:
                self._append(bytes(line))
                if self._is_regular_file:
                    lseek(self._descriptor, self._expected_offset, SEEK_SET)
        finally:
            self._lock.release()

    def _check_file(self, now: int) -> None:
        """Make sure that the file is open, and that it has this process's start event with the current counts."""
        self.start()
        if self._is_start_stale:
            self._rewrite_start_event()
        if self._is_regular_file and not self._is_start_stale:
            lseek(self._descriptor, self._expected_offset, SEEK_SET)
            self._schedule.note_check(now)

    def start(self) -> None:
        """Open the file, and write this process's start event unless the file has it."""
        with self._lock:
            if not self._is_open():
                self._open()
            if not self._start_event_range:
                self._write_start_event()

    def note_missing(self, reason: str, op: str) -> None:
        """Count a call that was not logged. If the count cannot be written now, it is written at the next chance."""
        with self._lock:
            with suppress(OSError):
                self.start()
            self._missing.add_call(reason, op)
            self._rewrite_start_event()

    def write_scope(self) -> None:
        """Write `self.scope` into the start event. Call this after changing `self.scope`."""
        with self._lock:
            self._start_event.scope = self.scope
            if self._start_event_range:
                self._rewrite_start_event()

    def close(self) -> None:
        """Close the file until the next line. A descriptor that now belongs to the user's program is left open."""
        with self._lock:
            if self._is_start_stale:
                self._rewrite_start_event()
            self._close_descriptor()
            self._window.file.close()

    def _close_descriptor(self) -> None:
        with suppress(OSError):
            status = os.fstat(self._descriptor)
            if (status.st_dev, status.st_ino) == (self._device, self._inode):
                os.close(self._descriptor)
        self._descriptor = -1

    def _is_open(self) -> bool:
        """Return whether the descriptor is still the log's, and the log was neither deleted nor cut short."""
        try:
            status = os.fstat(self._descriptor)
        except OSError:
            return False
        is_same_file = status.st_ino == self._inode and status.st_dev == self._device
        return (
            is_same_file and status.st_size >= self._known_size and (status.st_nlink > 0 or not self._is_regular_file)
        )

    def _open(self) -> None:
        self._close_descriptor()
        self.account.make_directory(os.path.dirname(self._path))
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        status = os.fstat(self._descriptor)
        is_same_file = (status.st_dev, status.st_ino) == (self._device, self._inode)
        if self._start_event_range and (not is_same_file or status.st_size < self._known_size):
            self._begin_new_file()
        self._device = status.st_dev
        self._inode = status.st_ino
        self._is_regular_file = stat.S_ISREG(status.st_mode)
        if self._is_regular_file and status.st_size and not self._start_event_range:
            # An earlier process may have died in the middle of a line.
            self._is_last_line_partial = self._window.file.read_at(status.st_size - 1, 1) != b"\n"

    def _write_start_event(self) -> None:
        text = encode_json(self._start_event)
        if self._is_regular_file:
            text += b" " * (ROOM_FOR_COUNTS + ROOM_FOR_SCOPE)
        if not self._pay_for(len(text) + 1, WritePriority.CRASH_RECORD):
            raise DiskLimitReached
        self._append(text + b"\n")
        end = self._position_of_newline() if self._is_regular_file else len(text)
        self._start_event_range = range(end - len(text), end)

    def _rewrite_start_event(self) -> None:
        """Write the start event again, with the current scope and the current counts of missing calls."""
        self._is_start_stale = True
        self._schedule.next_check = 0
        self._start_event.missing = self._missing.entries
        with suppress(OSError):
            self.start()
            if self._is_regular_file:
                text = encode_json(self._start_event).ljust(len(self._start_event_range))
                self._window.file.write_at(text, self._start_event_range.start)
            self._is_start_stale = False

    def _pay_for(self, size: int, priority: WritePriority) -> bool:
        """Make sure that `size` bytes are paid for, and return whether they are within the limit."""
        added_bytes = whole_blocks(size - self._prepaid_bytes)
        if self._is_regular_file and not self.account.spend(added_bytes, priority):
            return False
        self._prepaid_bytes += added_bytes
        return True

    def _append(self, text: bytes) -> None:
        """Add whole lines to the end of the file. If a full disk cut the last line short, end that line first."""
        if self._is_last_line_partial:
            os.write(self._descriptor, b"\n")
            self._is_last_line_partial = False
        written = os.write(self._descriptor, text)
        self._prepaid_bytes -= len(text)
        if written < len(text) and self._is_regular_file:
            self._finish_short_write(text, written, lseek(self._descriptor, 0, SEEK_CUR))
            return
        while written < len(text):
            written += os.write(self._descriptor, text[written:])

    def _finish_short_write(self, text: bytes, written: int, end: int) -> None:
        """Write all of `text` again, after a write to a regular file has stopped early.

        That write got only `written` bytes into the file, and they end at the position `end`. They are replaced by
        spaces, so that the file has no broken line.
        """
        self._is_last_line_partial = True
        if self._window.file.read_at(end - written, written) == text[:written]:  # Another process may have appended.
            self._window.file.write_at(b" " * written, end - written)
            self._is_last_line_partial = False
        self._append(text)  # This raises the disk's error, unless there is room again.

    def _position_of_newline(self) -> int:
        """Return the position of the newline that this process has just appended, and update `_known_size`."""
        self._known_size = lseek(self._descriptor, 0, SEEK_CUR)
        return self._known_size - 1

    def _add_window(self, line_size: int) -> None:
        """Append a blank window. It takes a small share of the remaining space, since other processes may need some."""
        share = min(self.account.budget.room(WritePriority.CRASH_RECORD) // 8, _LARGEST_WINDOW)
        size = whole_blocks(max(share, 2 * line_size, BLOCK_BYTES))
        if not self._pay_for(size, WritePriority.CRASH_RECORD):
            raise DiskLimitReached
        title = _WINDOW_TITLE % os.getpid()
        self._append(title.ljust(size - 1) + b"\n")
        end = self._position_of_newline()
        self._window.place(self._window.file, end - (size - 1) + len(title), end)

    def _make_room(self, size: int) -> None:
        """Make `size` bytes free in the window, by dropping older calls or else by appending a new window."""
        self._window.drop_older_calls(PAST_DISK_LIMIT, self._count_dropped)
        if size > self._window.free_bytes:
            self._add_window(size)

    def _count_dropped(self, dropped: MissingCalls) -> None:
        self._missing.add(dropped)
        self._rewrite_start_event()
