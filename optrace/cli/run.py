"""`optrace run`."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from optrace.model.errors import UsageError
from optrace.recording import identity, startup
from optrace.recording.patching import parse_patch
from optrace.recording.settings import Settings
from optrace.runtime import adapters

# The first word that is not an option of ours starts the program's own command line.
CONTEXT = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def command(
    program: Annotated[list[str], Argument(metavar="SCRIPT [ARGS]...", help="Or -m MODULE: all that python takes.")],
    mode: Annotated[int | None, Option(min=0, max=3, help="By default GEN_CASE, or else 1.")] = None,
    dir: Annotated[Path | None, Option(help="Cases go to DIR/gen_case.")] = None,
    ops: Annotated[str | None, Option(metavar="MASK", help="Which ops to record, as in '+aten.mm;-aten.add'.")] = None,
    hook: Annotated[list[str] | None, Option(metavar="torch|triton", help="Record all of a framework's ops.")] = None,
    patch: Annotated[list[str] | None, Option(metavar="MODULE:GLOB", help="Record a library's functions.")] = None,
) -> None:
    """Capture a program that has no decorators. It runs exactly as under python."""
    for name in hook or ():
        if name not in adapters.frameworks("hook"):
            raise UsageError(f"there is no hook for {name!r}; there are: {', '.join(adapters.frameworks('hook'))}")
    for target in patch or ():
        parse_patch(target)
    given = {"GEN_CASE": mode, "GEN_CASE_DIR": dir, "GEN_CASE_OP_NAME": ops}
    environ = os.environ | {name: str(value) for name, value in given.items() if value is not None}
    environ |= {
        "GEN_CASE": environ.get("GEN_CASE", "").strip() or "1",
        identity.RUN: identity.run(),
        identity.HOOKS: ";".join(dict.fromkeys(hook or ())),
        identity.PATCHES: ";".join(patch or ()),
        "PYTHONPATH": os.pathsep.join(filter(None, (*startup.__path__, environ.get("PYTHONPATH")))),
    }
    Settings.read(environ)
    # Python ignores these, and `exec` would pass that on to the program's own children.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *program], environ)
