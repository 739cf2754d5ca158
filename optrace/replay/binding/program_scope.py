"""Keeping a running program's imports apart from those of the user's kernels, as `optrace watch` must.

A *scope* is one module's own `sys.path`, and its own version of each package that another scope has too. Entering a
scope changes `sys.path` and `sys.modules` for the whole process. So after a kernel's scope was entered, the program's
scope must be entered again.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from optrace.replay.binding.import_scope import ImportScope, process_imports


class ProgramScope(ImportScope):
    """The scope of the running program. What the program imports from here on is kept apart from the kernels' files."""

    def __init__(self) -> None:
        super().__init__([])
        self._path = list(sys.path)
        self.enter()

    @classmethod
    def current(cls) -> "ProgramScope":
        """Return the program's scope. All uses of `optrace.watch` in a process share it, as they share `sys.path`."""
        return process_imports.current_scope if isinstance(process_imports.current_scope, cls) else cls()

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        """Let other scopes be made and entered within the `with` block, and enter this one again at its end."""
        if process_imports.current_scope is self:
            # The `sys.path` of each new scope ends with `original_path`. So a new scope finds every package that the
            # program finds, and the imports of the program's other threads keep working.
            process_imports.original_path = list(sys.path)
        try:
            yield
        finally:
            self.enter()
