"""Putting the program's random streams back after a kernel or a reference has drawn from them, or has seeded them.

The streams are the default generators of Python, of NumPy and of each framework. All threads share them, and rewinding
a stream from which another thread has drawn would make that thread repeat its numbers. So if another thread has run
meanwhile, a change is undone only after a function that is known to draw.

`Concealing` is the part of an adapter that hides optrace's extra calls from the program. Here it saves and sets the
states of a framework's generators.
"""

import ctypes
import random
import sys
import threading
import time
from typing import Any, NamedTuple, cast

import msgspec

from optrace.model.protocols import Concealing
from optrace.runtime import adapters

_OBJECT_HEADER_BYTES = object.__basicsize__

_known_to_draw: set[tuple[str, str]] = set()  # each function's label, with a stream that it changed while running alone


class _HostGenerators:
    """Python's and NumPy's default generators.

    Their states lie inside a few objects of C. Reading those objects' bytes is far quicker than asking for the states,
    so the states are asked for only when the bytes have changed.
    """

    def __init__(self) -> None:
        self._python: Any = vars(random)["_inst"]
        self._numpy: Any = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        # NumPy's generator has another inside it, for raw bits. A program may replace that one.
        self._numpy_bits = None if self._numpy is None else self._numpy._bit_generator
        holders = [holder for holder in (self._python, self._numpy, self._numpy_bits) if holder is not None]
        self._memories = list(map(_memory_of, holders))
        self._latest = _HostState(None, None, None)

    @property
    def is_outdated(self) -> bool:
        """Whether the program has replaced the generator inside NumPy's."""
        return self._numpy is not None and self._numpy._bit_generator is not self._numpy_bits

    def peek(self) -> object:
        """Return a value that changes whenever a state does."""
        return b"".join(self._memories), self._python.gauss_next  # Python keeps every second normal value there.

    def save(self) -> "_HostState":
        peeked = self.peek()
        if peeked != self._latest.peeked:
            numpy_state = None if self._numpy is None else self._numpy.get_state(legacy=False)
            self._latest = _HostState(peeked, random.getstate(), numpy_state)
        return self._latest

    def restore(self, state: "_HostState") -> None:
        random.setstate(state.python)
        if self._numpy is not None:
            self._numpy.set_state(state.numpy)


class _HostState(NamedTuple):
    """The states of Python's and NumPy's default generators."""

    peeked: object  # what `_HostGenerators.peek` returned for these states
    python: Any
    numpy: Any


def _memory_of(holder: object) -> memoryview:
    """Return a view of an object's own bytes, without the header, in which its count of references changes."""
    size = type(holder).__basicsize__ - _OBJECT_HEADER_BYTES
    return memoryview((ctypes.c_char * size).from_address(id(holder) + _OBJECT_HEADER_BYTES))


class SavedStreams(msgspec.Struct, gc=False):
    """The state of the random streams at one time."""

    host: _HostGenerators
    host_state: _HostState
    framework_states: list[tuple[str, Concealing, Any]]  # each with its framework's name and adapter
    thread_times: object  # None if there was no other thread

    def restore(self, label: str, is_random: bool) -> None:
        """Undo the draws of the function with this label. `is_random` says that it is meant to draw."""
        is_alone = self.thread_times is None
        if self.host.peek() != self.host_state.peeked and (is_alone or self._has_drawn(label, "host", is_random)):
            self.host.restore(self.host_state)
        for name, framework, state in self.framework_states:
            # Setting a framework's state is quicker than finding out whether it has changed.
            if is_alone or (not framework.has_random_state(state) and self._has_drawn(label, name, is_random)):
                framework.set_random_state(state)

    def _has_drawn(self, label: str, stream: str, is_random: bool) -> bool:
        """Return whether the function, and not another thread, is taken to have changed this stream."""
        if _times_of_other_threads() == self.thread_times:
            _known_to_draw.add((label, stream))
        return (label, stream) in _known_to_draw or (is_random and stream != "host")


class RandomStreams:
    """The default generators of this process."""

    def __init__(self) -> None:
        self._find_generators()

    def _find_generators(self) -> None:
        self._module_count = len(sys.modules)  # Another import may bring more generators.
        self._host = _HostGenerators()
        self._frameworks = _concealing_frameworks()

    def frameworks(self) -> dict[str, Concealing]:
        """Return the adapters of the imported frameworks that have generators, by name."""
        if len(sys.modules) != self._module_count or self._host.is_outdated:
            self._find_generators()
        return self._frameworks

    def save(self, devices: dict[str, list[str]]) -> SavedStreams:
        """Note the state of all streams. `devices` has the devices that a call uses, by framework."""
        states = []
        for name, framework in self.frameworks().items():
            states.append((name, framework, framework.random_state(devices.get(name, ()))))
        thread_times = _times_of_other_threads()
        return SavedStreams(self._host, self._host.save(), states, thread_times)


def _times_of_other_threads() -> object:
    """Return a value that changes whenever another of Python's threads runs, or None if there is no other."""
    if threading.active_count() == 1:
        return None
    this_thread = threading.get_native_id()
    native_ids = [thread.native_id for thread in threading.enumerate()]
    others = [native_id for native_id in native_ids if native_id is not None and native_id != this_thread]
    try:
        # This is how Linux names a thread's clock. `time.pthread_getcpuclockid` may crash if the thread has just ended.
        return [time.clock_gettime_ns(~native_id << 3 | 6) for native_id in others]
    except OSError:
        return object()  # It equals nothing else, so another thread is taken to have run.


def _concealing_frameworks() -> dict[str, Concealing]:
    """Return the adapters of those imported frameworks in which the program could notice extra calls, by name."""
    loaded = {name: adapters.load(name) for name in adapters.imported_frameworks()}
    return {name: cast("Concealing", adapter) for name, adapter in loaded.items() if hasattr(adapter, "random_state")}
