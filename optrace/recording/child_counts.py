"""The files through which child processes report what they have recorded, such as their numbers of calls.

The process in which capture started is the *summary process*: at exit it reads these files, and prints one summary for
the whole program. A `multiprocessing` pool may kill its workers without warning, so each child keeps its file up to
date at all times. The file starts with a page of counters that is mapped into memory, so that counting a call takes no
system call. Lines of JSON follow. Each line either names a counter, or is a *note*: a fact that needs no count.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

FOLDER_VARIABLE = "GEN_CASE_TALLY"  # the environment variable that tells a child the folder for its file

_PAGE_BYTES = 4096

_folder: str | None = None  # the folder of the children's files; the first child creates it
# These are kept so that they are never closed. The program may have closed a page's file descriptor and reused its
# number, and closing the page would then close a file of the program.
_mapped_pages: list[object] = []
_process_token = os.urandom(4).hex()  # tells apart two children that get the same process id, one after the other


class ChildCount(NamedTuple):
    """One entry of a child's file, such as `("dropped", "No space left on device", 3)`. A note has the number 1."""

    kind: str
    name: str
    number: int


def new_counts_folder() -> str:
    """Return a new path for the folder of the children's files. Its suffix makes this process the summary process."""
    parent = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    return os.path.join(parent, f"optrace-{os.urandom(8).hex()}{_suffix_for(os.getpid())}")


def _suffix_for(pid: int) -> str:
    return f"-{os.uname().nodename}-{pid}"


def counts_folder() -> str:
    """Return the path of the folder of the children's files, and choose it if this is the first call.

    A child inherits the path from its parent. A process that inherits none becomes the summary process.
    """
    global _folder
    _folder = _folder or os.environ.get(FOLDER_VARIABLE) or new_counts_folder()
    return _folder


def is_summary_process() -> bool:
    return counts_folder().endswith(_suffix_for(os.getpid()))


def is_summary_process_running() -> bool:
    """Return whether the summary process is on this machine, and has not ended."""
    folder = counts_folder()
    pid = folder.rpartition("-")[2]
    return pid.isdecimal() and folder.endswith(_suffix_for(int(pid))) and is_process_running(int(pid))


def is_process_running(pid: int) -> bool:
    """Return whether this machine has a process with this id that has not ended."""
    try:
        os.kill(pid, 0)  # the signal 0 is not sent: the call only checks that the process exists
    except PermissionError:  # The process belongs to another user.
        return True
    except (OSError, OverflowError):
        return False
    return pid > 0 and not _is_zombie(pid)


def _is_zombie(pid: int) -> bool:
    """Return whether Linux says that a process has ended, though its parent has not yet waited for it."""
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        return b"\nState:\tZ" in status.read()
    return False


class ChildCountsFile:
    """The file of this child process. The constructor creates it, and raises `OSError` if it cannot."""

    def __init__(self) -> None:
        import mmap  # not needed while capture is off

        folder = counts_folder()
        os.makedirs(folder, mode=0o700, exist_ok=True)
        self._path = os.path.join(folder, f"{os.getpid()}-{_process_token}")
        with open(self._path, "w+b") as file:
            file.write(bytes(_PAGE_BYTES))  # on a full disk, a page that was never written would cause SIGBUS later
            file.flush()
            page = mmap.mmap(file.fileno(), _PAGE_BYTES)
        _mapped_pages.append(page)
        self._cells = memoryview(page).cast("q")
        self._unused_indices = iter(range(len(self._cells)))
        self._counters: dict[tuple[str, str], memoryview] = {}

    def counter(self, kind: str, name: str) -> Any:
        """Return the counter of this kind and name, as a sequence of one integer that the caller may set.

        If the page is full, the result is a plain list, which the summary process will not see.
        """
        counter = self._counters.get((kind, name))
        if counter is None:
            index = next(self._unused_indices, None)
            if index is None:
                return [0]
            counter = self._counters[kind, name] = self._cells[index : index + 1]
            self._append_line(kind, name, index)
        return counter

    def note(self, kind: str, name: str) -> None:
        self._append_line(kind, name, None)

    def will_be_read(self) -> bool:
        """Return whether the summary process will still read this file. If that process has ended, delete the file."""
        if is_summary_process_running():
            return os.path.exists(self._path)
        with suppress(OSError):
            os.unlink(self._path)
            os.rmdir(os.path.dirname(self._path))
        return False

    def _append_line(self, kind: str, name: str, counter_index: int | None) -> None:
        with suppress(OSError, ImportError), open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "w") as file:
            import json  # not needed while capture is off

            file.write(json.dumps([kind, name, counter_index]) + "\n")


def collect_from_children() -> list[list[ChildCount]]:
    """Return the entries of each child's file, and delete the folder. Only the summary process calls this."""
    folder = counts_folder()
    children = []
    with suppress(OSError):  # there is no folder unless a child has counted something
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            with open(path, "rb") as file:
                children.append(list(_parse_entries(file.read())))
            os.unlink(path)
        os.rmdir(folder)
    return children


def _renew_process_token() -> None:
    global _process_token
    _process_token = os.urandom(4).hex()


os.register_at_fork(after_in_child=_renew_process_token)


def _parse_entries(content: bytes) -> Iterator[ChildCount]:
    import json  # not needed while capture is off

    for line in content[_PAGE_BYTES:].splitlines():
        with suppress(ValueError):  # the child was killed in the middle of this line
            kind, name, index = json.loads(line)
            yield ChildCount(kind, name, 1 if index is None else memoryview(content[:_PAGE_BYTES]).cast("q")[index])
