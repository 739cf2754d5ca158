"""`optrace golden`: saving random inputs for a suite's cases, and the outputs that a reference gives for them.

A *suite* is a JSON file of many test cases that have no values. A *reference* is a trusted implementation of their ops.
A *golden* is the folder of inputs and outputs that is written for one case.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from optrace.cli.options import Json, Ops, Ref, Timeout
from optrace.cli.output import complain, format_count, print_json, say, stdout_to_stderr_if
from optrace.cli.selection import SelectedCases
from optrace.formats.golden import golden_folder
from optrace.model.errors import CaseError, Unsupported, UsageError
from optrace.replay.golden import make_golden
from optrace.replay.options import DEFAULT_TIMEOUT, ReplayOptions
from optrace.replay.workers.pool import WorkerPool
from optrace.store.case import Case


def command(
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write to.")],
    suite: Annotated[Path | None, Argument(metavar="[SUITE]", help="A JSON suite, or a folder of them.")] = None,
    ref: Ref = None,
    ops: Ops = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    json: Json = False,
) -> None:
    """Write a suite's inputs, and the outputs that a reference gives for them."""
    if not ref:
        raise UsageError("goldens come from a reference: pass --ref")
    selection = SelectedCases(suite, ops)
    case_by_folder: dict[Path, Case] = {}
    has_failures = False
    with stdout_to_stderr_if(json), WorkerPool(ReplayOptions(reference_names=tuple(ref), timeout=timeout)) as pool:
        for case in selection:
            try:
                folder = _unused_folder(output, case, case_by_folder)
                make_golden(pool, case, folder)  # This runs the reference in a worker process, and writes the folder.
                case_by_folder[folder] = case
            except CaseError as error:
                selection.report_error(error)
            except Unsupported as error:  # The reference gave no usable outputs.
                complain(f"{case.path}: {case.id}: {error}")
                has_failures = True
    if json:
        print_json({"op": case.op, "id": case.id, "path": str(folder)} for folder, case in case_by_folder.items())
    else:
        say(f"wrote {format_count(len(case_by_folder), 'golden')} to {output}")
    selection.exit(1 if has_failures else 0)  # A status of 0 becomes 2 if `report_error` was called.


def _unused_folder(root: Path, case: Case, case_by_folder: dict[Path, Case]) -> Path:
    """Return the folder for the case's golden. Raises `CaseError` if this command has already used that folder."""
    if not case.in_suite:
        raise CaseError(f"{case.path}: only JSON suites have goldens, and this is not one")
    folder = golden_folder(root, case)
    if folder in case_by_folder:
        raise CaseError(
            f"{case.path}: {case.id} would overwrite the golden of {case_by_folder[folder].path}; rename one"
        )
    return folder
