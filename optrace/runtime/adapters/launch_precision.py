"""Finding out whether the GPU kernels that a call launches compute float32 in a lower precision, such as TF32.

Results that were recorded in a lower precision are less exact. So a case file lists those precisions among its
free-form *notes*. Replay can then keep a more precise kernel from failing just because it differs from the recorded
results.

The precisions are reported by optrace's plugin for each *language* in which kernels are written, such as Triton.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from optrace.model.errors import Unsupported
from optrace.model.protocols import LaunchPrecision
from optrace.runtime import adapters
from optrace.runtime.adapters.loading import supported_frameworks

_NOTE_KEY = "launch_dtypes"


@contextmanager
def noting_launch_dtypes(dtypes: set[str]) -> Iterator[None]:
    """Add to `dtypes` each lower precision in which a kernel that is launched within the block computes float32."""
    watch = LaunchWatch(dtypes)
    try:
        yield
    finally:
        watch.stop()


class LaunchWatch:
    """Adds to `dtypes` the lower precisions of all the kernels that are launched until `stop`.

    One is made for each call that is recorded with values, so it does little unless the program uses a language.
    """

    __slots__ = ("_languages", "_stack", "dtypes")

    def __init__(self, dtypes: set[str]) -> None:
        self.dtypes = dtypes
        self._languages = _imported_languages()
        if self._languages:
            self._stack = ExitStack()
            for language in self._languages:
                self._stack.enter_context(language.noting_compute_dtypes(dtypes))

    def stop(self) -> None:
        if self._languages:
            self._stack.close()
        for language in _imported_languages():
            if language not in self._languages:  # It was imported since the start, so all its launches count.
                self.dtypes.update(language.compute_dtypes_so_far())


def _imported_languages() -> list[LaunchPrecision]:
    """Return the object that reports precisions for each language that the program has imported."""
    if sys.modules.keys().isdisjoint(supported_frameworks("kernels")):  # This is the usual case, and a quick test.
        return []
    try:
        return adapters.launch_precisions()
    except (Unsupported, ImportError):  # A language that optrace cannot work with must not stop the recording.
        return []


def launch_dtypes_in(notes: dict[str, Any]) -> list[Any]:
    """Return the precisions that a case's notes list. The items are not checked, and may be any JSON values."""
    dtypes = notes.get(_NOTE_KEY)
    return dtypes if isinstance(dtypes, list) else []


def notes_with_launch_dtypes(notes: dict[str, Any], dtypes: set[str]) -> dict[str, Any] | None:
    """Return a copy of a case's notes that lists these precisions, or None if the notes already list just those."""
    if sorted(dtypes) == launch_dtypes_in(notes):
        return None
    new_notes = {key: value for key, value in notes.items() if key != _NOTE_KEY}
    if dtypes:
        new_notes[_NOTE_KEY] = sorted(dtypes)
    return new_notes
