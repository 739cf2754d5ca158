"""`optrace.watch`, which judges the operator calls of a `with` block as they happen."""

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

UserModule: TypeAlias = ModuleType | str | os.PathLike[str]  # a module, its name, or its file


@contextmanager
def watch(
    impl: UserModule | Iterable[UserModule] | None = None,
    ref: UserModule | Iterable[UserModule] | None = None,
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
    """Judge the calls of this thread or task inside a `with` block, and write those that fail as test cases.

    `impl` has the kernels to judge. `ref` has the reference functions to compare them with, or is the word "float64",
    which means the same op in double precision. If either is not given, the op that the program called takes its place.
    `criteria` sets thresholds for errors, as in "diff1=3e-3".

    With `swap`, the program goes on with the kernels' results. With `nan`, the first call that makes a NaN is reported.
    With `sample=N`, the first N calls of each op with the same shapes, dtypes and other arguments are judged, and later
    ones less and less often.

    `hooks` names the frameworks whose built-in ops are watched too, such as "torch". `dir` is the folder for the cases.
    `ops`, `steps`, `modules` and `ranks` limit the watch to some op names or patterns, turns of the program's main
    loop, layers of the model, and processes of a distributed job.

    The `with` statement gives a `WatchResults`, which is true only if something was judged and nothing failed.
    """
    options = WatchOptions(
        _as_module_tuple("impl", impl),
        _as_module_tuple("ref", ref),
        swap=swap,
        nan=nan,
        sample=sample,
        criteria=criteria,
    )
    # The scope holds the program's `sys.path` and packages, so that importing the kernels does not change them.
    watcher = Watcher(options, ProgramScope.current())
    watcher.load_modules()
    try:
        # This passes each call in the block to the watcher.
        with observe(watcher, dir=dir, ops=ops, hooks=hooks, steps=steps, modules=modules, ranks=ranks):
            yield watcher.results
    finally:
        watcher.finish()


def _as_module_tuple(argument: str, given: UserModule | Iterable[UserModule] | None) -> tuple[str | ModuleType, ...]:
    """Return one module or several as a tuple, with paths as text. Raises `UsageError` for anything else."""
    if given is None:
        return ()
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for item in items:
        if not isinstance(item, ModuleType | str | os.PathLike):
            raise UsageError(f"{argument} takes a module, its name or its file, or a list of these, not {item!r}")
    return tuple(item if isinstance(item, ModuleType) else os.fspath(item) for item in items)
