"""Keeping a running program's imports apart from those of the user's kernels, as `optrace watch` must.

A scope is one module's own `sys.path`, and its own version of each package that another scope has too. Entering a
scope changes `sys.path` and `sys.modules` for the whole process, so the program's scope must be entered again after it.

`_process` has the state of the whole process: its `current_scope`, and the `original_path` with which the `sys.path` of
each new scope ends.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from optrace.replay.binding.import_scope import ImportScope, _process


class ProgramScope(ImportScope):
    """The scope of the running program. What the program imports from here on is kept apart from the kernels' files."""

    def __init__(self) -> None:
        super().__init__([])
        self._path = list(sys.path)
        self.enter()

    @classmethod
    def current(cls) -> "ProgramScope":
        """Return the program's scope. All the watches of a process share it, since they share `sys.path`."""
        return _process.current_scope if isinstance(_process.current_scope, cls) else cls()

    @contextmanager
    def left_for_a_while(self) -> Iterator[None]:
        """Let other scopes be made and entered within the `with` block, and enter this one again at its end."""
        if _process.current_scope is self:
            # A new scope then finds all that the program does, so another thread's imports work meanwhile.
            _process.original_path = list(sys.path)
        try:
            yield
        finally:
            self.enter()
