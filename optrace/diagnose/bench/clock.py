"""A clock that the timed process cannot change, because that process never reads it.

The timed process writes one byte, a *mark*, to a socket. The operating system stamps each mark with the time at which
it was sent, which takes a microsecond or two. The parent process reads the stamps afterwards, so it need not be
running at that moment, and takes no core from the kernel.
"""

import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Python names neither Linux's SO_TIMESTAMPNS nor the SO_TIMESTAMP of macOS and BSD, which counts microseconds.
if sys.platform == "linux":
    _STAMP_OPTION, _NANOSECONDS_PER_TICK = 35, 1
else:
    _STAMP_OPTION, _NANOSECONDS_PER_TICK = 0x400, 1000
_STAMP = struct.Struct("ll")  # seconds and ticks
_QUEUE_BYTES = 1 << 20

# A look reads a few elements of a call's results. The first look is slower than the second even if no work is pending,
# since the caches are cold. These say by how much it may be slower.
_COLD_LOOK_FACTOR = 2
_COLD_LOOK_NANOSECONDS = 100_000


class CallMarks(NamedTuple):
    """The times, in nanoseconds, of the marks that surround one call. They are sent in this order.

    A *look* reads a few elements of the results. The first look is slow if the call has left work unfinished.
    """

    started: int
    returned: int
    looked_once: int
    looked_twice: int
    freeing: int  # The results have been saved, and are about to be freed.
    freed: int
    repeating: int  # The call has been repeated to warm the caches, and its last repeat is about to begin.
    repeated: int

    @property
    def seconds(self) -> float:
        """The time of the call itself, plus any wait for its results to be ready, plus the time to free them."""
        first_look = self.looked_once - self.returned
        second_look = self.looked_twice - self.looked_once
        waiting = max(0, first_look - _COLD_LOOK_FACTOR * second_look - _COLD_LOOK_NANOSECONDS)
        return (self.returned - self.started + waiting + self.freed - self.freeing) / 1e9

    @property
    def repeat_seconds(self) -> float:
        """The time of the last repeat of the call, with the freeing of its results."""
        return (self.repeated - self.repeating) / 1e9


class MarkReader:
    """The parent's end of the socket. `sender` is the other end, for the timed process."""

    def __init__(self) -> None:
        self._receiver, self.sender = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._receiver.setsockopt(socket.SOL_SOCKET, _STAMP_OPTION, 1)
        self._receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _QUEUE_BYTES)
        self._receiver.setblocking(False)

    def read_calls(self, call_count: int) -> list[CallMarks] | None:
        """Take all marks that are waiting, and return them by call. Return None if there are too many or too few."""
        stamps = []
        with suppress(BlockingIOError):
            while True:
                _, [(_, _, stamp), *_], _, _ = self._receiver.recvmsg(1, socket.CMSG_SPACE(_STAMP.size))
                seconds, ticks = _STAMP.unpack(stamp)
                stamps.append(seconds * 10**9 + ticks * _NANOSECONDS_PER_TICK)
        per_call = len(CallMarks._fields)
        if len(stamps) != call_count * per_call:
            return None
        return [CallMarks(*stamps[start : start + per_call]) for start in range(0, len(stamps), per_call)]

    def close(self) -> None:
        self._receiver.close()
        self.sender.close()


def seconds_waited_for_a_core(process_id: int) -> float:
    """Return how long the process's threads have waited for a free core. This is 0 on systems other than Linux."""
    nanoseconds = 0
    for path in Path(f"/proc/{process_id}/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            _running, waiting, _time_slices = path.read_text().split()
            nanoseconds += int(waiting)
    return nanoseconds / 1e9
