"""`optrace run`: start a Python program and record its calls, with hooks and patches in place of decorators.

A *hook* records all ops of a framework. A *patch* records the functions of a module whose names match a pattern.
"""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from optrace.cli.options import Modules, Ranks
from optrace.model.errors import UsageError
from optrace.recording import identity, shared_tally, startup
from optrace.recording.patching import parse_patch
from optrace.recording.settings import Settings, checked_scope
from optrace.runtime import adapters

# The first word that is not one of this command's options starts the program's own command line.
CONTEXT = {"allow_interspersed_args": False, "ignore_unknown_options": True}

RecordedSteps = Annotated[
    str | None,
    Option("--steps", metavar="LIST", help="Only these steps, as in 150-152,900. 'signal': one after each SIGUSR2."),
]


def command(
    program: Annotated[list[str], Argument(metavar="SCRIPT [ARGS]...", help="Or -m MODULE: all that python takes.")],
    mode: Annotated[int | None, Option(min=0, max=3, help="By default GEN_CASE, or else 1.")] = None,
    dir: Annotated[Path | None, Option(help="Cases go to DIR/gen_case.")] = None,
    ops: Annotated[str | None, Option(metavar="MASK", help="Which ops to record, as in '+aten.mm;-aten.add'.")] = None,
    steps: RecordedSteps = None,
    modules: Modules = None,
    ranks: Ranks = None,
    hook: Annotated[list[str] | None, Option(metavar="torch|triton", help="Record all of a framework's ops.")] = None,
    patch: Annotated[list[str] | None, Option(metavar="MODULE:GLOB", help="Record a library's functions.")] = None,
) -> None:
    """Capture a program that has no decorators. It runs exactly as under python."""
    hooks = hook or []
    patches = patch or []
    _check_options(hooks, patches)
    variables: dict[str, object] = {"GEN_CASE": mode, "GEN_CASE_DIR": dir, "GEN_CASE_OP_NAME": ops}
    environ = _program_environment(hooks, patches, variables | scope_variables(steps, modules, ranks))
    Settings.read(environ)  # raises for a bad variable, before the program starts
    # Python ignores these signals, and `exec` would pass that on to the program's own children.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *program], environ)


def scope_variables(steps: str | None, modules: str | None, ranks: str | None) -> dict[str, object]:
    """Return the variables that stand for those of these options that were given. Raises `UsageError`."""
    return {f"GEN_CASE_{name.upper()}": text for name, text in checked_scope(steps, modules, ranks).items()}


def _check_options(hooks: list[str], patches: list[str]) -> None:
    """Raise `UsageError` for a hook that does not exist, or for a patch that is not MODULE:GLOB."""
    for name in hooks:
        # These are the frameworks whose adapter has a hook.
        if name not in adapters.frameworks("hook"):
            raise UsageError(f"there is no hook for {name!r}; there are: {', '.join(adapters.frameworks('hook'))}")
    for target in patches:
        parse_patch(target)


def _program_environment(hooks: list[str], patches: list[str], overrides: dict[str, object]) -> dict[str, str]:
    """Return the environment that turns capture on in the program. An override of None leaves its variable as it is."""
    environ = os.environ | {name: str(value) for name, value in overrides.items() if value is not None}
    environ["GEN_CASE"] = environ.get("GEN_CASE", "").strip() or "1"
    # All of the program's processes log their calls under this one name.
    environ[identity.RUN_VARIABLE] = identity.run_name()
    # Child processes pass their counts of calls through this folder. After `exec`, this process prints their summary.
    environ[shared_tally.FOLDER_VARIABLE] = shared_tally.folder_led_by_this_process()
    environ[identity.HOOKS_VARIABLE] = ";".join(dict.fromkeys(hooks))
    environ[identity.PATCHES_VARIABLE] = ";".join(patches)
    python_path = list(startup.__path__)  # its `sitecustomize` installs the hooks and patches
    if environ.get("PYTHONPATH"):
        python_path.append(environ["PYTHONPATH"])
    environ["PYTHONPATH"] = os.pathsep.join(python_path)
    return environ
