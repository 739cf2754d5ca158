"""Finding out whether the GPU kernels that a call launches compute float32 in a lower precision, such as TF32.

Results that were recorded in a lower precision are less exact. So a case file lists those precisions among its
free-form *notes*. Replay can then keep a more precise kernel from failing just because it differs from the recorded
results.

The precisions are reported by optrace's plugin for each *language* in which kernels are written, such as Triton.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from optrace.model.errors import Unsupported
from optrace.model.protocols import LaunchPrecision
from optrace.runtime import adapters

_NOTE_KEY = "launch_dtypes"


@contextmanager
def noting_launch_dtypes(dtypes: set[str]) -> Iterator[None]:
    """Add to `dtypes` each lower precision in which a kernel that is launched within the block computes float32."""
    languages = _imported_languages()
    with ExitStack() as stack:
        for language in languages:
            stack.enter_context(language.noting_compute_dtypes(dtypes))
        yield
    for language in _imported_languages():
        if language not in languages:  # It was imported within the block, so all its launches were made there.
            dtypes.update(language.compute_dtypes_so_far())


def _imported_languages() -> list[LaunchPrecision]:
    """Return the object that reports precisions for each language that the program has imported."""
    try:
        return adapters.launch_precisions()
    except (Unsupported, ImportError):  # A language that optrace cannot work with must not stop the recording.
        return []


def launch_dtypes_in(notes: dict[str, Any]) -> list[Any]:
    """Return the precisions that a case's notes list. The items are not checked, and may be any JSON values."""
    dtypes = notes.get(_NOTE_KEY)
    return dtypes if isinstance(dtypes, list) else []


class LaunchWatch:
    """Collects the precisions of all kernel launches until `stop`. `notes` are those of the running call's case."""

    def __init__(self, notes: dict[str, Any]) -> None:
        self._notes = notes
        self._dtypes: set[str] = set()
        self._stack = ExitStack()
        self._stack.enter_context(noting_launch_dtypes(self._dtypes))

    def stop(self) -> dict[str, Any] | None:
        """Stop collecting. Return a copy of the notes that lists the precisions found, or None if nothing changes."""
        self._stack.close()
        dtypes = sorted(self._dtypes)
        if dtypes == launch_dtypes_in(self._notes):
            return None
        notes = {key: value for key, value in self._notes.items() if key != _NOTE_KEY}
        if dtypes:
            notes[_NOTE_KEY] = dtypes
        return notes
