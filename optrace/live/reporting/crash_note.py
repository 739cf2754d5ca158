"""Keeping the running call on disk, so that it can be named if the process dies during `optrace watch`.

A *crash note* is two small memory-mapped files in the folder of test cases. One is a log of calls with a single line.
The other is the *unfinished* case that this line names, which has a call's inputs but no outcome. It has only the
call's *signature*: the op, the shapes, the dtypes and the other arguments, but no values of tensors. Both files are
blank between calls, and are deleted when the watch ends.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.live.reporting.failures import call_numbers
from optrace.live.reporting.mapped_file import MappedFile
from optrace.model.record import OLDEST_FORMAT_VERSION, StoredValues
from optrace.recording import identity, notices
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.signatures import Signature
from optrace.store.budget import BLOCK_BYTES, whole_blocks
from optrace.store.case_file import UNFINISHED_SUFFIX, UNFINISHED_TAIL, encode_json
from optrace.store.files import unique_name
from optrace.store.log.call_log import open_call_logs
from optrace.store.log.entries import CALL_LOG_PATTERN, LogHeader
from optrace.store.log.logged_call import RUNNING_CASE_PREFIX, LoggedCall
from optrace.store.versions import declare_version

_VALUES_NOT_KEPT = StoredValues(omitted="watch keeps the values only of calls that fail")
_BLANK_CASE = b'{\n "format": '  # Readers ignore an unfinished case whose text ends this early.
_LOG_NAME_MARK = "running-"  # A log with this in its file name belongs to a crash note.


def _unfinished_case_of(signature: Signature) -> bytes:
    """Return the text of a case that has the signature's inputs without their values, and no outcome."""
    # The template is the text of the case up to its outcome, with a gap for each tensor's values.
    head = signature.template.fill([_VALUES_NOT_KEPT] * len(signature.tensors))
    # The text starts with the version of its format, which depends on the features that the case uses.
    return declare_version(head, signature.template.version) + UNFINISHED_TAIL


class CrashNote:
    """The two files for one running call at a time. Creating them raises `OSError` if the disk has no room."""

    def __init__(self, folder: str, case_bytes: int) -> None:
        """The files will have room for a case of at least `case_bytes`."""
        self._folder = folder
        # the bytes that each file has for its text. A call's line in the log is shorter than its case.
        self.capacity = whole_blocks(2 * case_bytes)
        label = f"{unique_name()}-{os.getpid()}"
        self.case_id = f"{RUNNING_CASE_PREFIX}{label}{UNFINISHED_SUFFIX}".removesuffix(".json")
        self._case = MappedFile(f"{folder}/{self.case_id}.json", _BLANK_CASE.ljust(self.capacity))
        header = _log_header() + b"\n"
        log_name = CALL_LOG_PATTERN.replace("*", _LOG_NAME_MARK + label)
        self._log = MappedFile(f"{folder}/{log_name}", header + b" " * (self.capacity + BLOCK_BYTES // 2) + b"\n")
        self.case_memory = self._case.memory
        self.line_memory = self._log.memory[len(header) :]
        self.case_length = self.line_length = 0  # of the texts that were last written to the two files

    def delete(self) -> None:
        """Delete the files, and their folder if that is then empty.

        Their memory stays mapped, so a thread that is still in its call can safely write to it.
        """
        for file in (self._log, self._case):
            with suppress(OSError):
                os.unlink(file.path)
        with suppress(OSError):
            os.rmdir(self._folder)

    def close(self) -> None:
        """Delete the files, and free their memory. The note must not be used again."""
        self.delete()
        self.line_memory.release()
        self._log.unmap()
        self._case.unmap()


class CrashNotes:
    """The crash notes of one watch. Calls take turns to use them, and calls that overlap get one each."""

    def __init__(self) -> None:
        self._blank_notes: list[CrashNote] = []
        self._all_notes: list[CrashNote] = []
        self._case_texts: SignatureCache[Signature, bytes] = SignatureCache(4096)
        self._can_create_notes = True

    def write_note(self, call: LiveCall, inputs: DescribedInputs) -> CrashNote | None:
        """Put a call that is about to run on disk. Return its note, or None if none could be written."""
        signature = inputs.signature
        case = self._case_texts.get(signature) or self._case_texts.put(signature, _unfinished_case_of(signature))
        try:
            note: CrashNote | None = self._blank_notes.pop()
        except IndexError:  # Another thread could take the last one between a test and `pop`.
            note = None
        if note is None or note.capacity < len(case):
            note = self._replace_note(note, call.settings.folder, len(case))
            if note is None:
                return None
        begin_entry = call.place().log_line(next(call_numbers), call.op.name, note.case_id, inputs.addresses)
        line = encode_json(begin_entry)
        note.case_length, note.line_length = len(case), len(line)
        note.case_memory[: note.case_length] = case
        note.line_memory[: note.line_length] = line
        return note

    def erase_note(self, note: CrashNote) -> None:
        """Make a note blank again, once its call has ended, and keep it for a later call."""
        note.line_memory[: note.line_length] = b" " * note.line_length
        note.case_memory[: note.case_length] = _BLANK_CASE.ljust(note.case_length)
        self._blank_notes.append(note)

    def _replace_note(self, too_small: CrashNote | None, folder: str, case_bytes: int) -> CrashNote | None:
        """Delete the note that is too small, if any, and return a new one. Return None if none can be created."""
        if too_small is not None:
            self._all_notes.remove(too_small)
            too_small.close()
        if not self._can_create_notes:
            return None
        try:
            note = CrashNote(folder, case_bytes)
        except OSError as error:
            self._can_create_notes = False
            notices.warn_once(f"if the process crashes, watch cannot name the call: {error}")
            return None
        self._all_notes.append(note)
        return note

    def close(self) -> None:
        """Delete all the notes, and create no more."""
        self._can_create_notes = False
        blank_notes, self._blank_notes = self._blank_notes, []
        for note in self._all_notes:
            if note in blank_notes:
                note.close()
            else:  # Another thread is still in its call.
                note.delete()
        self._all_notes = []


def _log_header() -> bytes:
    """Return the first line of a log of calls, which describes this process."""
    header = LogHeader(
        format=OLDEST_FORMAT_VERSION,  # Logs use the first version of the file format.
        run=identity.run_name(),
        rank=identity.rank(),
        host=os.uname().nodename,
        pid=os.getpid(),
        time=time.time_ns(),
        command=["YOUR_COMMAND"],  # a placeholder, because the real arguments may hold secrets
    )
    return encode_json(header)


def collect_fatal_calls(folder: Path, run: str) -> list[LoggedCall]:
    """Return the innermost call of each thread that died during a call, among one run's processes on this machine.

    `run` is the name that all the processes from one start of the program share. A process that was killed between
    calls has left blank notes, and those are deleted.
    """
    calls = []
    for log in open_call_logs(folder, report=lambda error: None):
        label = log.path.stem.partition(_LOG_NAME_MARK)[2]
        header = log.header
        if label and (header.run, header.host) == (run, os.uname().nodename) and not _is_running(header.pid):
            noted = list(log.calls_in_begin_order())
            calls += noted
            if not noted:
                _delete_blank_note(log.path, label)
    # `begin.call` is the call's number. An inner call has a higher one, and so replaces the outer call of its thread.
    calls.sort(key=lambda call: call.begin.call)
    innermost_by_thread = {(call.process.pid, call.begin.thread): call for call in calls}
    return list(innermost_by_thread.values())


def _delete_blank_note(log_path: Path, label: str) -> None:
    with suppress(OSError):
        log_path.unlink()
        log_path.with_name(f"{RUNNING_CASE_PREFIX}{label}{UNFINISHED_SUFFIX}").unlink()
        log_path.parent.rmdir()  # This fails unless the folder is empty.


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # The signal 0 is not sent: the call only checks that the process exists.
    except OSError:
        return False
    return True
