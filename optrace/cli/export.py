"""`optrace export`: copying chosen test cases to another folder, in optrace's format or as prototxt.

A *prototxt* is the format of the mlu-ops library's test cases. A *note* names something that a copy loses. A
*signature* is one op with one set of shapes, dtypes and other arguments. Its cases differ only in their values.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from optrace.cli.gap_notes import complain_of_gaps
from optrace.cli.option_groups import CaseChoice, expand_option_groups
from optrace.cli.options import Json
from optrace.cli.output import complain, format_count, print_json, say
from optrace.cli.selection import SelectedCases, select_cases
from optrace.model.errors import CaseError
from optrace.store.case import Case
from optrace.store.values import Encoding

# The way of storing values that each choice of `--values` stands for. "auto" chooses by a tensor's size.
_ENCODINGS: dict[str | None, Encoding] = {None: "auto", "text": "numbers", "hex": "hex", "file": "file"}


@expand_option_groups
def command(
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write to.")],
    choice: CaseChoice,
    to: Annotated[Literal["json", "prototxt"], Option(help="The format to write.")] = "json",
    values: Annotated[Literal["text", "hex", "file"] | None, Option(help="How to write values.")] = None,
    per_signature: Annotated[int | None, Option(min=1, metavar="N", help="At most N cases of each signature.")] = None,
    json: Json = False,
) -> None:
    """Copy chosen cases, with just their data."""
    selection = select_cases(choice)
    cases = selection if per_signature is None else _limit_per_signature(selection, per_signature)
    rows: list[dict[str, Any]] = []
    count_without_values = 0
    for case in cases:
        try:
            new_path, notes = _write_copy(case, output, to, _ENCODINGS[values])
        except CaseError as error:
            selection.report_error(error)
        else:
            rows.append({"op": case.op, "id": new_path.stem, "path": str(new_path), "notes": notes})
            if _lacks_recorded_values(case):
                count_without_values += 1
    _print_notes(rows)
    if count_without_values:
        complain(f"{format_count(count_without_values, 'case')} had no values to export: only shapes and dtypes")
    for note in selection.describe_partial_recording():
        complain(note)
    complain_of_gaps(selection.usage.gaps)  # Gaps are calls that the recorded program made and did not record.
    if json:
        print_json(rows + _rows_of_errors(selection))
    else:
        say(f"exported {format_count(len(rows), 'case')} to {output}")
    selection.exit()  # The exit status is 2 if some case could not be read or exported, and otherwise 0.


def _rows_of_errors(selection: SelectedCases) -> list[dict[str, Any]]:
    """Return a row for each file that could not be read or exported. Its `path` is that of the original."""
    return [
        {"op": None, "id": error.id, "path": error.path, "notes": [], "status": "unreadable", "reason": error.reason}
        for error in selection.unreadable_verdicts()
    ]


def _lacks_recorded_values(case: Case) -> bool:
    """Return whether the case is a recorded call whose input values were not kept."""
    # `flat` marks a case that was read from another tool's format, in which it is normal to have no values.
    is_from_another_tool = case.record.flat
    return not is_from_another_tool and not case.record.has_exact_inputs


def _write_copy(case: Case, folder: Path, file_format: str, encoding: Encoding) -> tuple[Path, list[str]]:
    """Write the case below `folder`. Return the new file, and notes on what its format could not express."""
    if file_format == "json":
        return case.save(folder, encoding).path, []
    from optrace.formats.prototxt.write import write_prototxt  # protobuf is slow to import

    return write_prototxt(case, folder, encoding)


def _print_notes(rows: list[dict[str, Any]]) -> None:
    """Print each note once for each op, with the number of cases that it applies to."""
    case_counts = Counter((row["op"], note) for row in rows for note in row["notes"])
    for (op, note), case_count in case_counts.items():
        complain(f"{op}, {format_count(case_count, 'case')}: {note}")


def _limit_per_signature(cases: Iterable[Case], limit: int) -> Iterator[Case]:
    """Yield at most `limit` cases of each signature. Cases that have values are preferred."""
    count_by_signature: Counter[str] = Counter()
    for case in _with_values_first(cases):
        signature = case.signature
        count_by_signature[signature] += 1
        if count_by_signature[signature] <= limit:
            yield case


def _with_values_first(cases: Iterable[Case]) -> Iterator[Case]:
    """Yield the cases whose inputs can be rebuilt exactly, and then the others."""
    without_values = []
    for case in cases:
        if case.record.has_exact_inputs:
            yield case
        else:
            without_values.append(case)
    yield from without_values
