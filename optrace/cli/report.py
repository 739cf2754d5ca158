"""`optrace report`: write cases as one HTML page."""

from pathlib import Path
from typing import Annotated

from typer import Option

from optrace.cli.options import CasePath, OnlyRun, Ops
from optrace.cli.output import complain
from optrace.cli.selection import Selection
from optrace.report.overwriting import check_page_path
from optrace.report.page import write_report


def command(
    path: CasePath = None,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The page to write.")] = Path("report.html"),
    ops: Ops = None,
    run: OnlyRun = None,
) -> None:
    """Write the cases as one HTML page that works offline."""
    check_page_path(output)  # This refuses to replace a file that is not an earlier report.
    selection = Selection(path, ops, run)  # the cases that the path, --ops and --run select
    write_report(output, selection, selection.usage)  # `usage` says how often, and from where, each case was called.
    complain(f"wrote {output}")
    selection.finish()  # This exits, with status 2 if a file could not be read.
