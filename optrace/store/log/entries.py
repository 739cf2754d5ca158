"""The lines of a call log, for both its writer and its reader.

Each process appends to a log of its own, in the folder in which its calls are saved as test cases. The log has one
header, then a line as each call begins and a line as it ends. All times are nanoseconds since the epoch.
"""

from typing import NamedTuple

import msgspec

from optrace.store.log.recorded_scope import RecordedScope

CALL_LOG_PATTERN = "calls-*.jsonl"

# The default of `CallEnd.stats`. It is empty, so it counts as false and is not written.
NO_STATS = msgspec.Raw()


class MissingCalls(msgspec.Struct, omit_defaults=True):
    """A count of the calls that a process made and that its log lacks, all for the same reason."""

    reason: str
    calls: int  # how many calls are missing
    time: int  # when the first missing call was made
    ops: list[str]  # the names of the first few ops that were called
    first_call: int | None = None  # the number of the first missing call in its process, if it got a number


class LogHeader(msgspec.Struct, tag="header", tag_field="is", omit_defaults=True):
    """The first line of a call log, which describes the process that wrote the log."""

    format: int  # the version of the log's format
    run: str  # the name of this execution of the program, which all its processes share
    rank: int  # the number of the process in a distributed job
    host: str
    pid: int
    time: int
    # Version 1 of the format requires a command line. Only a placeholder is written, since arguments may hold secrets.
    command: list[str]
    missing: list[MissingCalls] = []
    # How many bytes followed this header when the process last closed the log. A shorter log has lost its end.
    size: int = 0
    launcher_id: str = ""  # names the launcher, such as torchrun, that started this machine's ranks
    world_size: int = 0  # how many ranks the launcher's job has on all machines
    scope: RecordedScope | None = None  # the steps, modules and ranks that the user chose to record


class CallBegin(msgspec.Struct, tag="begin", tag_field="is", omit_defaults=True, gc=False):
    """The line that is written before a call runs."""

    call: int  # the call's number in its process
    time: int
    thread: int
    op: str
    case: str  # the id of a case that has this call's inputs. Readers use it if the call never ends.
    at: list[int]  # the memory address of each input tensor, in the order in which the case lists them
    file: str = ""
    line: int = 0
    module: str = ""  # the path of the `nn.Module` that made the call
    parent: int | None = None  # the number of the call inside which this one was made
    step: int = 0  # the step of the program, such as one of training, in which the call was made

    @property
    def site(self) -> str:
        """The place in the program that made the call, as `file:line`. It is empty if that is not known."""
        return f"{self.file}:{self.line}" if self.file else ""

    def correct_step(self, scope: RecordedScope) -> None:
        """Set `step` to 0 if the call was made in a period whose logged step numbers turned out to be wrong.

        optrace counts steps by itself until the program first calls `optrace.step()`. All calls before that belong to
        step 0. `scope` lists such periods.
        """
        if scope.recount_at(self.time) is not None:
            self.step = 0


class CallEnd(msgspec.Struct, tag="end", tag_field="is", omit_defaults=True, gc=False):
    """The line that is written when a call has returned or raised."""

    call: int  # the same number as in the call's `CallBegin`
    time: int
    case: str | None  # the id of the call's case, or None if the call could not be recorded
    at: list[int] = []  # the memory address of each output tensor
    raised: bool = False
    omitted: str = ""  # why the call's case was not kept, if the disk limit had no room for it
    # Statistics of each output's values, if the user asked for them. They stay JSON text until a command needs them.
    stats: msgspec.Raw = NO_STATS


class ProcessInfo(NamedTuple):
    """What a recording process must supply for its log's header."""

    run: str
    rank: int
