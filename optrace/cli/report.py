"""`optrace report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from optrace.cli.options import CasePath, Ops, Selection
from optrace.cli.output import complain
from optrace.report.page import write_report
from optrace.store.calls import usage_of


def command(
    path: CasePath = None,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The page to write.")] = Path("report.html"),
    ops: Ops = None,
) -> None:
    """Write the cases as one HTML page that works offline."""
    selection = Selection(path, ops)
    write_report(output, selection, usage_of(selection.path))
    complain(f"wrote {output}")
    selection.finish()
