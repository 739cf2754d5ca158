"""`optrace golden`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from optrace.cli.options import Json, Ops, Ref
from optrace.cli.output import complain, count, print_json, say, stdout_reserved
from optrace.cli.selection import Selection
from optrace.formats.golden import golden_folder, write_golden
from optrace.model.errors import CaseError, Unsupported, UsageError
from optrace.replay.binding.lookup import Library
from optrace.replay.golden import golden_values
from optrace.store.case import Case


def command(
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write to.")],
    suite: Annotated[Path | None, Argument(metavar="[SUITE]", help="A JSON suite, or a folder of them.")] = None,
    ref: Ref = None,
    ops: Ops = None,
    json: Json = False,
) -> None:
    """Write a suite's inputs, and the outputs that a reference gives for them."""
    if not ref:
        raise UsageError("goldens come from a reference: pass --ref")
    selection, written, failed = Selection(suite, ops), dict[Path, Case](), 0
    with stdout_reserved(json):
        references = Library(ref)
        for case in selection:
            try:
                folder = _folder(output, case, written)
                write_golden(folder, case, golden_values(case, references.find(case.record)))
                written[folder] = case
            except CaseError as error:
                selection.report(error)
            except Unsupported as error:
                complain(f"{case.path}: {case.id}: {error}")
                failed += 1
    if json:
        print_json({"op": case.op, "id": case.id, "path": str(folder)} for folder, case in written.items())
    else:
        say(f"wrote {count(len(written), 'golden')} to {output}")
    selection.finish(1 if failed else 0)


def _folder(root: Path, case: Case, written: dict[Path, Case]) -> Path:
    if not case.in_suite:
        raise CaseError(f"{case.path}: only JSON suites have goldens, and this is not one")
    if (folder := golden_folder(root, case)) in written:
        raise CaseError(f"{case.path}: {case.id} would overwrite the golden of {written[folder].path}; rename one")
    return folder
