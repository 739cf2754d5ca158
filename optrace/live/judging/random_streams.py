"""Restoring the program's random streams after a kernel or a reference has drawn from them, or has seeded them.

A *stream* is a default generator: that of Python, of NumPy or of a framework. The first two together are called the
*host* stream. All threads share the streams, and rewinding one from which another thread has drawn would make that
thread repeat its numbers. So if another thread has run meanwhile, a change is undone only after a function that is
known to draw random numbers.

An *adapter* is optrace's module for one framework. A `Concealing` one can save and set the framework's generators.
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

# Each pair has a function's label, and the name of a stream that the function changed while no other thread ran.
_known_to_draw: set[tuple[str, str]] = set()


class _HostState(NamedTuple):
    """The states of Python's and NumPy's default generators."""

    raw_state: object  # the bytes of the generator objects, which change whenever a state does
    python: Any
    numpy: Any


class _HostGenerators:
    """Python's and NumPy's default generators.

    Their states lie inside a few objects that are written in C. Reading those objects' bytes is far quicker than asking
    for the states, so the states are asked for only when the bytes have changed.
    """

    def __init__(self) -> None:
        # the hidden instance behind the functions of the module `random`
        self._python: Any = vars(random)["_inst"]
        # NumPy's counterpart. It is None until the program imports `numpy.random`.
        self.numpy: Any = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        # NumPy's generator has another inside it, for raw bits. A program may replace that one.
        self.numpy_bit_generator = None if self.numpy is None else self.numpy._bit_generator
        generators = [
            generator for generator in (self._python, self.numpy, self.numpy_bit_generator) if generator is not None
        ]
        self._memories = list(map(_memory_of, generators))
        self._latest_state = _HostState(None, None, None)

    def current_state(self) -> _HostState:
        """Return the states. As long as they do not change, the result is the very same object."""
        # Python makes normal values in pairs, and keeps the second of each pair in `gauss_next`.
        raw_state = b"".join(self._memories), self._python.gauss_next
        if raw_state != self._latest_state.raw_state:
            numpy_state = None if self.numpy is None else self.numpy.get_state(legacy=False)
            self._latest_state = _HostState(raw_state, random.getstate(), numpy_state)
        return self._latest_state

    def restore(self, state: _HostState) -> None:
        random.setstate(state.python)
        if self.numpy is not None:
            self.numpy.set_state(state.numpy)


def _memory_of(generator: object) -> memoryview:
    """Return a view of an object's bytes. The header is left out, because the reference count in it changes."""
    size = type(generator).__basicsize__ - _OBJECT_HEADER_BYTES
    return memoryview((ctypes.c_char * size).from_address(id(generator) + _OBJECT_HEADER_BYTES))


class SavedStreams(msgspec.Struct, gc=False):
    """The state of the random streams at one time."""

    host: _HostGenerators
    host_state: _HostState
    framework_states: list[tuple[str, Concealing, Any]]  # each with its framework's name and adapter
    thread_times: object  # the CPU times of the other threads, or None if there was no other thread

    def restore(self, label: str, is_random: bool) -> None:
        """Undo the draws of a function that has just run.

        `label` names the function, and `is_random` says that it is expected to draw random numbers.
        """
        is_alone = self.thread_times is None
        has_host_changed = self.host.current_state() is not self.host_state
        if has_host_changed and (is_alone or self._has_drawn(label, "host", is_random)):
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
        self._adapters = _load_adapters_with_generators()

    def adapters_with_generators(self) -> dict[str, Concealing]:
        """Return the adapters of the imported frameworks that have generators, by name."""
        host = self._host
        has_new_bit_generator = host.numpy is not None and host.numpy._bit_generator is not host.numpy_bit_generator
        if has_new_bit_generator or len(sys.modules) != self._module_count:
            self._find_generators()
        return self._adapters

    def save(self, devices_by_framework: dict[str, list[str]]) -> SavedStreams:
        """Return the state of the streams on the CPU, and of the streams of these devices."""
        states = []
        for name, adapter in self.adapters_with_generators().items():
            states.append((name, adapter, adapter.random_state(devices_by_framework.get(name, ()))))
        thread_times = None if threading.active_count() == 1 else _times_of_other_threads()
        return SavedStreams(self._host, self._host.current_state(), states, thread_times)


def _times_of_other_threads() -> object:
    """Return a value that changes whenever another of Python's threads runs."""
    this_thread = threading.get_native_id()
    native_ids = [thread.native_id for thread in threading.enumerate()]
    others = [native_id for native_id in native_ids if native_id is not None and native_id != this_thread]
    try:
        # This is how Linux names a thread's clock. `time.pthread_getcpuclockid` may crash if the thread has just ended.
        return [time.clock_gettime_ns(~native_id << 3 | 6) for native_id in others]
    except OSError:
        return object()  # It equals nothing else, so another thread is taken to have run.


def _load_adapters_with_generators() -> dict[str, Concealing]:
    """Return the adapters of those imported frameworks that have default random generators, by name."""
    loaded = {name: adapters.load(name) for name in adapters.imported_frameworks()}
    return {name: cast("Concealing", adapter) for name, adapter in loaded.items() if hasattr(adapter, "random_state")}
