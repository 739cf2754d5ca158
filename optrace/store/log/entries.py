"""The lines of the call log. Each process appends them to a file of its own, unbuffered."""

import os
import time
from typing import NamedTuple

import msgspec

from optrace.model.record import FORMAT
from optrace.store.files import safe_name


class LogHeader(msgspec.Struct, tag="header", tag_field="is"):
    format: int
    run: str
    rank: int
    host: str
    pid: int
    time: int  # nanoseconds since the epoch, as are all times here
    command: list[str]


class CallBegin(msgspec.Struct, tag="begin", tag_field="is", omit_defaults=True, gc=False):
    call: int
    time: int
    thread: int
    op: str
    case: str  # one with the same inputs, which stands for this call if it never ends
    at: list[int]  # the address of each of the case's input tensors
    file: str = ""
    line: int = 0
    module: str = ""
    parent: int | None = None

    @property
    def site(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


class CallEnd(msgspec.Struct, tag="end", tag_field="is", omit_defaults=True, gc=False):
    call: int
    time: int
    case: str | None  # None if the call ended but could not be recorded
    at: list[int] = []  # of the output tensors
    raised: bool = False


encode_lines = msgspec.json.Encoder().encode_lines


class ProcessInfo(NamedTuple):
    run: str
    rank: int
    command: list[str]


def start_log(folder: str, process: ProcessInfo) -> str:
    """Create this process's log in the folder, and return its path."""
    now, host, pid = time.time_ns(), os.uname().nodename, os.getpid()
    path = f"{folder}/calls-{time.strftime('%Y%m%dT%H%M%S')}-{safe_name(host)}-{pid}.jsonl"
    os.makedirs(folder, exist_ok=True)
    with open(path, "ab") as file:
        file.write(encode_lines([LogHeader(FORMAT, process.run, process.rank, host, pid, now, process.command)]))
    return path
