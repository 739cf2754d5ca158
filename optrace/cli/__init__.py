"""The `optrace` command. Each subcommand is a thin module, imported only when it is needed."""

import sys
from importlib import import_module

from optrace import __version__
from optrace.model.errors import OptraceError
from optrace.recording.session import stop_for_good

COMMANDS = ("run", "ls", "show", "log", "replay", "bench", "diff", "reduce", "repro", "export", "golden", "report")


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        sys.exit(print(f"optrace {__version__}"))
    import typer

    chosen = [name for name in sys.argv[1:2] if name in COMMANDS]
    stop_for_good(keep_variables=chosen == ["run"])
    app = typer.Typer(
        help="Record a real run's operator calls as exact test cases, and replay them on any kernel or device.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in chosen or COMMANDS:
        module = import_module(f"{__name__}.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    try:
        app(prog_name="optrace")
    except (OptraceError, OSError) as error:
        from optrace.cli.output import complain

        complain(error)
        sys.exit(2)


def _options() -> None:
    """With a callback, typer keeps its subcommands even when only one is loaded."""
