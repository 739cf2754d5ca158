"""The `optrace` command.

Each subcommand is a module of this package with a function called `command`, and optionally typer's context settings
as `TYPER_SETTINGS`. Only the subcommand that the user chose is imported, so that it starts quickly.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from optrace import __version__
from optrace.live.options import WATCH_VARIABLE
from optrace.model.errors import OptraceError
from optrace.recording.control import stop_without_summary

if TYPE_CHECKING:
    from typer import Typer

COMMANDS = (
    "run",
    "watch",
    "ls",
    "show",
    "log",
    "replay",
    "stress",
    "bench",
    "diff",
    "reduce",
    "repro",
    "export",
    "golden",
    "report",
)


def main() -> None:
    """Run the subcommand that `sys.argv` names. An expected error is printed in one line, and exits with status 2."""
    if sys.argv[1:] == ["--version"]:
        print(f"optrace {__version__}")
        sys.exit(0)
    chosen = sys.argv[1] if len(sys.argv) > 1 else ""
    # The `GEN_CASE*` environment variables turn recording on, and may still be set in the user's shell. This stops any
    # recording in this process, and removes the variables. Only `run` and `watch` keep them, for their program.
    stop_without_summary(keep_variables=chosen in ("run", "watch"))
    # A program under `optrace watch` may have started this command. The command's own calls must not be watched.
    os.environ.pop(WATCH_VARIABLE, None)
    app = _build_app([chosen] if chosen in COMMANDS else COMMANDS)
    try:
        app(prog_name="optrace")
    except (OptraceError, OSError) as error:
        from optrace.cli.output import complain

        complain(error)
        sys.exit(2)


def _build_app(commands: Sequence[str]) -> "Typer":
    from typer import Typer  # It is slow to import, and `--version` does not need it.

    app = Typer(
        help="Record a real run's operator calls as exact test cases, and replay them on any kernel or device.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_empty_callback)
    for name in commands:
        module = import_module(f"{__name__}.{name}")
        app.command(name, context_settings=getattr(module, "TYPER_SETTINGS", None))(module.command)
    return app


def _empty_callback() -> None:
    """Do nothing. Without a callback, typer would treat a single loaded subcommand as the whole program."""
