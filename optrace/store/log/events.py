"""The JSON lines that mode 3 writes about each call."""

from msgspec import Raw, Struct


class CallEvent(Struct, tag_field="event", gc=False):
    """An event in a call's life. A struct is quicker than a dict to fill, pass on and encode."""

    pid: int
    op: str
    call: int
    thread: int
    time: int


class CalledEvent(CallEvent, tag="call"):
    parent: int | None
    file: str
    line: int
    module: str
    arguments: Raw
    tensors: Raw


class ReturnedEvent(CallEvent, tag="return"):
    tensors: Raw


class RaisedEvent(CallEvent, tag="raise"):
    error: str
