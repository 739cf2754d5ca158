"""Putting the program's random streams back after a kernel or a reference has drawn from them, or has seeded them.

The streams are the default generators of Python, of NumPy and of each framework. All threads share them, and rewinding
a stream from which another thread has drawn would make that thread repeat its numbers. So if another thread has run
meanwhile, a change is undone only after a function that is known to draw.
"""

import ctypes
import random
import sys
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, cast

from optrace.model.protocols import Concealing
from optrace.runtime import adapters

# Tells whether a stream has changed since it was saved. Given True, it also puts the stream back.
_Comparer: TypeAlias = Callable[[bool], bool]

_OBJECT_HEADER_BYTES = object.__basicsize__

_known_to_draw: set[Hashable] = set()  # labels of the functions that have drawn while no other thread ran


class _PeekedStream:
    """A generator whose state lies inside a few objects of C. Reading their bytes is far quicker than asking."""

    def __init__(self, holders: list[object], get_state: Callable[[], Any], set_state: Callable[[Any], object]) -> None:
        self.holders = holders  # They must stay alive while their memory is viewed.
        self._memories = [_memory_of(holder) for holder in holders]
        self._get_state = get_state
        self._set_state = set_state
        self._latest: tuple[object, Any] = (None, None)  # the bytes, and the state that they stand for

    def _peek(self) -> object:
        return b"".join(self._memories)

    def save(self) -> _Comparer:
        peeked = self._peek()
        latest_peeked, state = self._latest
        if peeked != latest_peeked:
            state = self._get_state()
            self._latest = (peeked, state)

        def compare(restores: bool) -> bool:
            has_changed = self._peek() != peeked
            if has_changed and restores:
                self._set_state(state)
            return has_changed

        return compare


class _PythonStream(_PeekedStream):
    """The generator behind the functions of `random`, which also keeps the second of each two normal values."""

    def __init__(self) -> None:
        self._generator: Any = vars(random)["_inst"]
        super().__init__([self._generator], random.getstate, random.setstate)

    def _peek(self) -> object:
        return super()._peek(), self._generator.gauss_next


def _memory_of(holder: object) -> memoryview:
    """Return a view of an object's own bytes, without the header, in which its count of references changes."""
    size = type(holder).__basicsize__ - _OBJECT_HEADER_BYTES
    return memoryview((ctypes.c_char * size).from_address(id(holder) + _OBJECT_HEADER_BYTES))


class RandomStreams:
    """The default generators of this process."""

    def __init__(self) -> None:
        self._streams: list[_PeekedStream] = []
        self._frameworks: dict[str, Concealing] = {}
        self._numpy_generator: Any = None
        self._numpy_bits: object = None  # the generator of raw bits inside it, which a program may replace
        self._module_count = 0  # the length of `sys.modules` when the generators were last looked for

    def _find_generators(self) -> None:
        self._module_count = len(sys.modules)
        streams: list[_PeekedStream] = [_PythonStream()]
        generator = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        if generator is not None:
            self._numpy_generator, self._numpy_bits = generator, generator._bit_generator
            holders = [generator, generator._bit_generator]
            streams.append(_PeekedStream(holders, lambda: generator.get_state(legacy=False), generator.set_state))
        self._streams = streams
        self._frameworks = _concealing_frameworks()

    def frameworks(self) -> dict[str, Concealing]:
        """Return the adapters of the imported frameworks that have generators, by name."""
        if len(sys.modules) != self._module_count:
            self._find_generators()
        return self._frameworks

    def save(self, devices: dict[str, list[str]]) -> "SavedStreams":
        """Note the state of all streams. `devices` has the devices that a call uses, by framework."""
        numpy_generator = self._numpy_generator
        has_new_bits = numpy_generator is not None and numpy_generator._bit_generator is not self._numpy_bits
        if has_new_bits or len(sys.modules) != self._module_count:
            self._find_generators()
        comparers = [stream.save() for stream in self._streams]
        for name, framework in self._frameworks.items():
            comparers.append(framework.save_random_state(devices.get(name, [])))
        return SavedStreams(comparers)


class SavedStreams:
    """The state of the random streams at one time."""

    __slots__ = ("_comparers", "_thread_times")

    def __init__(self, comparers: list[_Comparer]) -> None:
        self._comparers = comparers
        self._thread_times = _times_of_other_threads()

    def restore(self, label: Hashable, is_random: bool) -> None:
        """Undo the draws of the function with this label. `is_random` says that it is meant to draw."""
        for compare in self._comparers:
            if compare(False):
                break
        else:
            return
        if _times_of_other_threads() == self._thread_times:
            _known_to_draw.add(label)
        if is_random or label in _known_to_draw:
            for compare in self._comparers:
                compare(True)


def _times_of_other_threads() -> object:
    """Return a value that changes whenever another of Python's threads runs."""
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
    return {
        name: cast("Concealing", adapter) for name, adapter in loaded.items() if hasattr(adapter, "save_random_state")
    }
