"""`optrace.watch`, which judges the calls of a `with` block as they happen.

A `Watcher` does the judging, and `observe` passes it the block's calls. A `ProgramScope` keeps the program's `sys.path`
and packages apart from those of the kernels' modules. A `MaskLike` is one or more patterns for the names of ops.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TypeAlias

from optrace.live.options import WatchOptions
from optrace.live.reporting.results import WatchResults
from optrace.live.watcher import Watcher
from optrace.model.errors import UsageError
from optrace.model.mask import MaskLike
from optrace.model.scope.modules import ModulesLike
from optrace.model.scope.numbers import NumbersLike
from optrace.recording.control import observe
from optrace.replay.binding.program_scope import ProgramScope

UserCode: TypeAlias = ModuleType | str | os.PathLike[str]  # a module, its name, or its file


@contextmanager
def watch(
    impl: UserCode | Iterable[UserCode] | None = None,
    ref: UserCode | Iterable[UserCode] | None = None,
    *,
    swap: bool = False,
    nan: bool = False,
    sample: int | None = None,
    criteria: str | None = None,
    hooks: Iterable[str] = (),
    dir: str | os.PathLike[str] | None = None,
    ops: MaskLike = None,
    steps: NumbersLike = None,
    modules: ModulesLike = None,
    ranks: NumbersLike = None,
) -> Iterator[WatchResults]:
    """Judge the calls of this thread or task inside a `with` block, and write those that fail as cases.

    `impl` has the kernels to judge, and `ref` the references or the word "float64". Whichever is missing is the
    program's own op. With `swap`, the program goes on with the kernels' results. `nan` names the first call that makes
    a NaN. `sample` judges that many calls of each signature, and then ever fewer. The other arguments are `capture`'s.

    The `with` statement gives the results. They are true only if something was judged and nothing failed.
    """
    options = WatchOptions(_listed("impl", impl), _listed("ref", ref), swap, nan, sample, criteria)
    watcher = Watcher(options, ProgramScope.current())
    watcher.load_modules()
    try:
        with observe(watcher, dir=dir, ops=ops, hooks=hooks, steps=steps, modules=modules, ranks=ranks):
            yield watcher.results
    finally:
        watcher.finish()


def _listed(argument: str, given: UserCode | Iterable[UserCode] | None) -> tuple[str | ModuleType, ...]:
    """Return one module or several as a tuple, with paths as text. Raises `UsageError` for anything else."""
    if given is None:
        return ()
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for item in items:
        if not isinstance(item, ModuleType | str | os.PathLike):
            raise UsageError(f"{argument} takes a module, its name or its file, or a list of these, not {item!r}")
    return tuple(item if isinstance(item, ModuleType) else os.fspath(item) for item in items)
