"""`optrace run`: starting a Python program, and recording its calls of ops as test cases.

The program needs no decorators. A *hook* records all ops of a framework. A *patch* records the functions of a module
whose names match a pattern. The *mode* says what is recorded: 0 nothing, 1 shapes and dtypes, 2 values too, and 3 only
a log of the calls. A *fingerprint* is a few numbers that summarise a tensor's values.
"""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from optrace.cli.options import Modules, Ranks
from optrace.model.errors import UsageError
from optrace.recording import child_counts, identity, startup
from optrace.recording.settings import Settings, checked_scope, variable_of
from optrace.runtime import adapters

# The first word that is not one of this command's options starts the program's own command line.
TYPER_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}

# The arguments of this command, which `optrace watch` takes too.
Program = Annotated[list[str], Argument(metavar="SCRIPT [ARGS]...", help="Or -m MODULE: all that python takes.")]
Mode = Annotated[int | None, Option("--mode", min=0, max=3, help="By default GEN_CASE, or else 1.")]
CaseDir = Annotated[Path | None, Option("--dir", help="Cases go to DIR/gen_case.")]
RecordedOps = Annotated[
    str | None, Option("--ops", metavar="MASK", help="Which ops to record, as in '+aten.mm;-aten.add'.")
]
RecordedSteps = Annotated[
    str | None,
    Option("--steps", metavar="LIST", help="Only these steps, as in 150-152,900. 'signal': one after each SIGUSR2."),
]
Hooks = Annotated[
    list[str] | None,
    Option("--hook", metavar="torch|triton|modules", help="Record all of a framework's ops, or each nn.Module."),
]
Patches = Annotated[list[str] | None, Option("--patch", metavar="MODULE:GLOB", help="Record a library's functions.")]


def command(
    program: Program,
    mode: Mode = None,
    dir: CaseDir = None,
    ops: RecordedOps = None,
    steps: RecordedSteps = None,
    modules: Modules = None,
    ranks: Ranks = None,
    hook: Hooks = None,
    patch: Patches = None,
    stats: Annotated[bool, Option("--stats", help="In modes 1 and 3, log a fingerprint of each result.")] = False,
    inside_jit: Annotated[
        bool, Option("--inside-jit", help="Record decorated ops under jax.jit and torch.compile too.")
    ] = False,
) -> None:
    """Capture a program that has no decorators. It runs exactly as under python."""
    # These are the settings for the chosen steps (turns of the program's main loop), modules and ranks.
    scope = checked_scope(steps, modules, ranks)
    # A switch that is off becomes None, so that the user's environment variable still applies.
    switches = {"stats": stats or None, "inside_jit": inside_jit or None}
    environ = program_environment(hook or [], patch or [], mode=mode, dir=dir, ops=ops, **switches, **scope)
    # Python has set these signals to be ignored. That setting would survive `exec`, and reach the program's children.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *program], environ)


def _check_options(hooks: list[str], patches: list[str]) -> None:
    """Raise `UsageError` for a hook that does not exist, or for a patch that is not MODULE:GLOB."""
    for name in hooks:
        if name not in adapters.hook_names():
            raise UsageError(f"there is no hook for {name!r}; there are: {', '.join(adapters.hook_names())}")
    for target in patches:
        from optrace.recording.patching import parse_patch  # It is slow to import, and most runs have no patch.

        parse_patch(target)


def program_environment(hooks: list[str], patches: list[str], **settings: object) -> dict[str, str]:
    """Return the environment that turns recording on in the program. Raises `UsageError` for a bad option or variable.

    Each keyword, such as `mode`, is a field of `Settings` and sets that field's environment variable. A keyword whose
    value is None leaves the variable as it is.
    """
    _check_options(hooks, patches)
    environ = os.environ | {variable_of(field): str(value) for field, value in settings.items() if value is not None}
    environ["GEN_CASE"] = environ.get("GEN_CASE", "").strip() or "1"
    Settings.read(environ)  # This raises for a bad variable, before the program starts.
    # All of the program's processes log their calls under this one name.
    environ[identity.RUN_VARIABLE] = identity.run_name()
    # Child processes write their counts of calls into this folder. `exec` turns this process into the program, which
    # adds up those counts and prints them when it exits.
    environ[child_counts.FOLDER_VARIABLE] = child_counts.new_counts_folder()
    environ[identity.HOOKS_VARIABLE] = ";".join(dict.fromkeys(hooks))
    environ[identity.PATCHES_VARIABLE] = ";".join(patches)
    # The folder `startup` has a `sitecustomize.py`, which Python runs first. It installs the hooks and patches.
    python_path = list(startup.__path__)
    if environ.get("PYTHONPATH"):
        python_path.append(environ["PYTHONPATH"])
    environ["PYTHONPATH"] = os.pathsep.join(python_path)
    return environ
