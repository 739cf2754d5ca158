"""The lines of an event log, for both its writer and its reader.

An event log is the file of JSON lines that the variable `GEN_CASE_LOG` names. It is written with `GEN_CASE=3`, which
logs calls and saves no test cases. Several runs may append to one file. A *run* is one execution of a program, with all
its processes. All times are nanoseconds since the epoch.

Fields of type `Raw` hold JSON that is already encoded, so that the writer encodes only once what many calls share.
"""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from optrace.store.log.entries import NO_STATS, MissingCalls
from optrace.store.log.recorded_scope import RecordedScope
from optrace.store.log.tensor_summary import TensorSummary


class StartEvent(Struct, tag_field="event", tag="start", omit_defaults=True):
    """The line that says which run a process belongs to. It comes before the calls of that process."""

    pid: int
    run: str  # the run's name
    rank: int  # the number of the process in a distributed job
    time: int
    missing: list[MissingCalls] = []  # counts of the calls that the process made and could not log
    scope: RecordedScope | None = None  # the steps, modules and ranks that the user chose to record


class EventTensor(TensorSummary, frozen=True, kw_only=True):
    """An item of an event's `tensors`: a tensor's summary, and the address of its first element."""

    address: Annotated[str, Meta(pattern="^0x[0-9a-f]+$")]


class CallEvent(Struct, tag_field="event", gc=False):
    """The fields that all lines about a call have. A struct is quicker than a dict to fill, pass on and encode."""

    pid: int
    op: str
    call: int  # the call's number in its process
    thread: int
    time: int


class CalledEvent(CallEvent, tag="call"):
    """The line that is written before a call runs."""

    parent: int | None  # the number of the call inside which this one was made
    file: str
    line: int
    module: str  # the path of the `nn.Module` that made the call
    arguments: Raw  # an object with the arguments that hold no tensor
    tensors: Raw  # the inputs, as a list of `EventTensor`
    step: int = 0  # the step of the program, such as one of training, in which the call was made


class ReturnedEvent(CallEvent, tag="return", omit_defaults=True):
    """The line that is written when a call has returned."""

    tensors: Raw  # the outputs, as a list of `EventTensor`
    stats: Raw = NO_STATS  # statistics of the outputs' values, if the user asked for them with `--stats`


class RaisedEvent(CallEvent, tag="raise"):
    """The line that is written when a call has raised."""

    error: str  # the exception, as text
