"""`optrace watch`: running a Python program, judging each call as it happens, and saving only the calls that fail.

The program runs as a child process. So this command survives a crash, and can add up the results of all the program's
processes. `--impl` names the kernels to judge, and `--ref` names trusted functions to compare them with.

A *hook* lets optrace see all ops of a framework. A *patch* lets it see a module's functions whose names match a
pattern. A *signature* is one op with one set of shapes, dtypes and other arguments. A *fingerprint* is a few numbers
that summarise a tensor's values.
"""

import os
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from optrace.cli.options import CriteriaText, Impl, Modules, Ranks, Ref
from optrace.cli.run import TYPER_SETTINGS as TYPER_SETTINGS  # With these, the program's own options pass through.
from optrace.cli.run import CaseDir, Hooks, Patches, Program, RecordedOps, RecordedSteps, program_environment
from optrace.cli.watch_child import exit_by_signal, run_program
from optrace.cli.watch_summary import WatchedRun
from optrace.live.options import WATCH_VARIABLE, WatchOptions
from optrace.model.criteria import parse_criteria
from optrace.model.errors import UsageError
from optrace.recording.settings import checked_scope
from optrace.replay.binding.modules import is_file_name


def command(
    program: Program,
    impl: Impl = None,
    ref: Ref = None,
    swap: Annotated[bool, Option("--swap", help="The program goes on with the results of --impl.")] = False,
    nan: Annotated[bool, Option("--nan", help="Name the first call that makes a NaN, or an Inf that matters.")] = False,
    sample: Annotated[
        int | None, Option(min=1, metavar="N", help="Judge the first N calls of each signature, then ever fewer.")
    ] = None,
    criteria: CriteriaText = None,
    hook: Hooks = None,
    patch: Patches = None,
    dir: CaseDir = None,
    ops: RecordedOps = None,
    steps: RecordedSteps = None,
    modules: Modules = None,
    ranks: Ranks = None,
    mode: Annotated[int | None, Option(min=0, max=3, help="Also record every call, as run does in this mode.")] = None,
    stats: Annotated[bool, Option("--stats", help="Also log a fingerprint of each result, in mode 1.")] = False,
) -> None:
    """Judge the calls of a running program, and write only those that fail as cases."""
    if swap and not impl:
        raise UsageError("--swap needs --impl: the module whose kernels the program is to go on with")
    parse_criteria(criteria)  # This raises before the program starts if the limits on the error are not valid.
    if mode is None:
        mode = 1 if stats else 0  # Mode 0 records nothing, and mode 1 records calls without their values.
    # These are the steps, modules and ranks to watch. A bad choice raises here.
    scope = checked_scope(steps, modules, ranks)
    environ = program_environment(hook or [], patch or [], mode=mode, dir=dir, ops=ops, stats=stats or None, **scope)
    with tempfile.TemporaryDirectory(prefix="optrace-watch-", ignore_cleanup_errors=True) as counts_folder:
        impl_modules, ref_modules = _with_absolute_paths(impl), _with_absolute_paths(ref)
        # Each of the program's processes reads these options, and leaves its counts of results in `counts_folder`.
        options = WatchOptions(impl_modules, ref_modules, swap, nan, sample, criteria, counts_folder)
        environ[WATCH_VARIABLE] = options.to_text()
        watched = WatchedRun(options, environ)
        program_status = run_program(program, environ)
        kernel_status = watched.summarise()  # This prints the results, and returns the exit status for them.
    if program_status < 0:
        exit_by_signal(-program_status)  # A signal killed the program, so this process ends by the same one.
    raise Exit(program_status or kernel_status)


def _with_absolute_paths(names: list[str] | None) -> tuple[str, ...]:
    """Return the names of modules and files, with each file's path made absolute.

    The program may change its working directory before it imports them.
    """
    for name in filter(is_file_name, names or ()):
        if not os.path.isfile(name):
            raise UsageError(f"{name}: no such file")
    return tuple(str(Path(name).absolute()) if is_file_name(name) else name for name in names or ())
