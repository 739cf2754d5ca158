"""`optrace report`: write cases as one HTML page."""

from pathlib import Path
from typing import Annotated

from typer import Option

from optrace.cli.options import CasePath, Modules, OnlyRun, Ops, Ranks, Steps
from optrace.cli.output import complain
from optrace.cli.page import write_page_of_selection
from optrace.cli.selection import SelectedCases
from optrace.model.scope import ChosenCalls
from optrace.report.commands import command_for_case
from optrace.report.overwriting import check_can_overwrite_with_page
from optrace.report.rows import PageRow
from optrace.runtime.layers import is_tap
from optrace.store.case import Case


def command(
    path: CasePath = None,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The page to write.")] = Path("report.html"),
    ops: Ops = None,
    steps: Steps = None,
    modules: Modules = None,
    ranks: Ranks = None,
    run: OnlyRun = None,
) -> None:
    """Write the cases as one HTML page that works offline."""
    check_can_overwrite_with_page(output)
    selection = SelectedCases(
        path, ops, run, scope=ChosenCalls.parse(steps, modules, ranks)
    )  # the cases that these select
    rows = (PageRow(case, command=_replay_command(case)) for case in selection)
    write_page_of_selection(output, "report", rows, selection)
    complain(f"wrote {output}")
    selection.finish()  # This exits, with status 2 if a file could not be read.


def _replay_command(case: Case) -> str:
    """Return the command that replays the case. A tap has none, since it only records a value."""
    return "" if is_tap(case.record) else command_for_case("replay", case, options=[])
