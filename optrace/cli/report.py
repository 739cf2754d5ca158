"""`optrace report`: writing cases as one HTML page."""

from pathlib import Path
from typing import Annotated

from typer import Option

from optrace.cli.option_groups import CaseChoice, expand_option_groups
from optrace.cli.output import complain
from optrace.cli.page import write_page_of_selection
from optrace.cli.selection import select_cases
from optrace.report.commands import command_for_case
from optrace.report.overwriting import check_can_overwrite_with_page
from optrace.report.rows import PageRow
from optrace.runtime.layers import is_tap
from optrace.store.case import Case


@expand_option_groups
def command(
    choice: CaseChoice,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write the cases as one HTML page that works offline."""
    check_can_overwrite_with_page(output)  # This raises if the file exists, and is not an earlier page.
    selection = select_cases(choice)
    rows = (PageRow(case, command=_replay_command(case)) for case in selection)
    write_page_of_selection(output, "report", rows, selection)
    complain(f"wrote {output}")
    selection.exit()  # The exit status is 2 if some file could not be read, and otherwise 0.


def _replay_command(case: Case) -> str:
    """Return the command that replays the case.

    The command is empty for a *tap*: a case that only records a value of the program, and has no op to run.
    """
    return "" if is_tap(case.record) else command_for_case("replay", case, options=[])
