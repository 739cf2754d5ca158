"""`optrace export`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from optrace.cli.options import CasePath, Json, OnlyRun, Ops
from optrace.cli.output import complain, count, print_json, say
from optrace.cli.selection import Selection
from optrace.model.errors import CaseError
from optrace.store.case import Case
from optrace.store.values import Encoding

_ENCODINGS: dict[str | None, Encoding] = {None: "auto", "text": "numbers", "hex": "hex", "file": "file"}


def command(
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write to.")],
    path: CasePath = None,
    to: Annotated[Literal["json", "prototxt"], Option(help="The format to write.")] = "json",
    values: Annotated[Literal["text", "hex", "file"] | None, Option(help="How to write values.")] = None,
    per_signature: Annotated[int | None, Option(min=1, metavar="N", help="At most N cases of each signature.")] = None,
    ops: Ops = None,
    run: OnlyRun = None,
    json: Json = False,
) -> None:
    """Copy chosen cases, with just their data."""
    selection, rows = Selection(path, ops, run), list[dict[str, Any]]()
    for case in _thinned(selection, per_signature) if per_signature else selection:
        try:
            written, notes = _write(case, output, to, _ENCODINGS[values])
        except CaseError as error:
            selection.report(error)
        else:
            rows.append({"op": case.op, "id": written.stem, "path": str(written), "notes": notes})
    for (op, note), cases in Counter((row["op"], note) for row in rows for note in row["notes"]).items():
        complain(f"{op}, {count(cases, 'case')}: {note}")
    if json:
        print_json(rows)
    else:
        say(f"exported {count(len(rows), 'case')} to {output}")
    selection.finish()


def _write(case: Case, output: Path, to: str, encoding: Encoding) -> tuple[Path, list[str]]:
    """The new file, and notes on what it could not express."""
    if to == "json":
        return case.save(output, encoding).path, []
    from optrace.formats.prototxt.write import write_prototxt  # protobuf is slow to import

    return write_prototxt(case, output, encoding)


def _thinned(selection: Selection, limit: int) -> Iterator[Case]:
    """Cases with values go first, since they are the ones that can be judged."""
    taken, without_values = Counter[str](), list[Case]()

    def has_room(case: Case) -> bool:
        taken[signature := case.signature] += 1
        return taken[signature] <= limit

    for case in selection:
        if not case.record.has_exact_inputs:
            without_values.append(case)
        elif has_room(case):
            yield case
    yield from filter(has_room, without_values)
