"""The rows of the HTML page, in the form in which the page's script, scripts/rows.js, reads them.

Many rows have the same texts, such as their op and their shapes. So each distinct text is written once, in a list,
and a row has the indices of its texts in that list. A case's *places* are the modules (layers of the model) and the
steps (rounds of the main loop) in which the recorded program called it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from optrace.model.record import Tensor
from optrace.replay.checking.verdict import CrashTrace, Verdict
from optrace.report.call_places import CallPlace, CallPlaces
from optrace.report.heat_maps import HeatMap, choose_heat_maps
from optrace.store.case import Case

_LONGEST_DESCRIPTION = 2000  # of a call or of its tensors, in characters
_COULD_HARDLY_FAIL_NOTE = "it could hardly have failed: the expected values are empty, zeros, NaN or unchanged"
_NO_TRACE = CrashTrace(stack="", output="")


class RowTiming(msgspec.Struct, rename="camel"):
    """What `optrace bench` measured for one case. Times are in seconds for one call."""

    median: float
    spread: float  # the distance between the quartiles
    samples: int
    gigabytes_per_second: float
    reference_median: float | None
    speed_up: float | None  # the reference's time divided by the kernel's; None if unknown, as after a failure


@dataclass(slots=True)
class PageRow:
    """One row of the page. It has a case, a verdict, or both."""

    case: Case | None = None
    verdict: Verdict | None = None
    command: str = ""  # the shell command that runs it again
    family: str = ""  # for `optrace stress`, the way in which the calls were derived, such as "sizes"
    tries: int = 0  # for `optrace stress`, how many calls were derived
    timing: RowTiming | None = None


class _RowTexts(NamedTuple):
    """All the texts that the page shows of one row."""

    id: str
    op: str
    status: str
    path: str  # with a null character in place of the id, so that the cases of an op share one text
    command: str  # also with a null character in place of the id
    family: str  # as in `PageRow`
    site: str  # the file and line of the first call
    reason: str = ""
    notes: str = ""  # one note on each line
    stack: str = ""  # the Python stack of a crash
    output: str = ""  # what the process printed last before a crash
    dtypes: str = ""
    shapes: str = ""
    call: str = ""
    inputs: str = ""
    outputs: str = ""


class _PackedRow(msgspec.Struct, array_like=True, gc=False):
    """One row as a JSON array, which the script unpacks in this order."""

    text_indices: list[int]  # one for each field of `_RowTexts`
    calls: int
    places: list[CallPlace]  # the modules and the ranges of steps in which the case was called
    metrics: dict[str, str] | None
    heat_map: HeatMap | None  # a picture of where the wrong elements lie
    timing: RowTiming | None
    tries: int


def pack_rows(rows: Iterable[PageRow], places: CallPlaces) -> dict[str, Any]:
    """Return the rows for the page's script, with the lists of texts and of modules that they point into."""
    index_by_text: dict[str, int] = {}
    packed_rows: list[_PackedRow] = []
    failure_by_row = {}  # the verdicts that say where the wrong elements lie
    for row in rows:
        texts = _describe_row(row, places)
        if row.verdict is not None and row.verdict.error_map is not None:
            failure_by_row[len(packed_rows)] = row.verdict
        indices = [index_by_text.setdefault(text, len(index_by_text)) for text in texts]
        packed_rows.append(_pack_row(row, texts.id, indices, places))
    heat_maps = choose_heat_maps(failure_by_row)
    for position, heat_map in heat_maps.items():
        packed_rows[position].heat_map = heat_map
    return {
        "omittedHeatMaps": len(failure_by_row) - len(heat_maps),
        "textNames": _RowTexts._fields,
        "texts": list(map(replace_invalid_characters, index_by_text)),
        "modules": list(map(replace_invalid_characters, places.modules)),
        "rows": packed_rows,
    }


def replace_invalid_characters(text: str) -> str:
    """Return the text with "?" in place of each character that is not valid Unicode. A file's name may have those."""
    return text.encode(errors="replace").decode()


def _pack_row(row: PageRow, case_id: str, text_indices: list[int], places: CallPlaces) -> _PackedRow:
    calls = places.count_calls(case_id)
    if row.timing and not calls:  # A case that was timed, and has no logged call, counts as called once.
        calls = 1
    metrics = None if row.verdict is None else {name: f"{value:.4g}" for name, value in row.verdict.metrics.items()}
    return _PackedRow(text_indices, calls, places.places_of(case_id), metrics, None, row.timing, row.tries)


def _describe_row(row: PageRow, places: CallPlaces) -> _RowTexts:
    case_or_verdict = row.verdict if row.case is None else row.case
    assert case_or_verdict is not None
    texts = {} if row.case is None else _describe_case(row.case, places)
    if row.verdict is not None:
        texts |= _describe_verdict(row.verdict)
    return _RowTexts(
        id=case_or_verdict.id,
        op=case_or_verdict.op,
        path=_without_id(str(case_or_verdict.path), case_or_verdict.id),
        command=_without_id(row.command, case_or_verdict.id),
        family=row.family,
        site=places.first_site(case_or_verdict.id),
        **texts,
    )


def _without_id(text: str, case_id: str) -> str:
    """Return the text with a null character in place of the id. The page's script puts the id back."""
    return text.replace(case_id, "\0") if case_id else text


def _describe_case(case: Case, places: CallPlaces) -> dict[str, str]:
    """Return the texts about a case. Its status and its reason say how the recorded call ended."""
    record = case.record  # the content of the case; its `tensors` describe the inputs
    main_tensors = record.tensors.values() if record.tensors else record.outputs.values()
    raised = None if record.outcome is None else record.outcome.raised
    return {
        "status": "unfinished" if case.id in places.unfinished else case.status,
        "reason": raised or "",
        "dtypes": " ".join(sorted({tensor.dtype for tensor in main_tensors})),
        "shapes": " ".join([str(list(tensor.shape)) for tensor in main_tensors]),
        "call": _shorten(case.format_call()),
        "inputs": _format_tensors(record.tensors),
        "outputs": _format_tensors(record.outputs),
    }


def _describe_verdict(verdict: Verdict) -> dict[str, str]:
    trace = verdict.crash_trace or _NO_TRACE
    notes = [*verdict.notes, _COULD_HARDLY_FAIL_NOTE] if verdict.could_hardly_fail else verdict.notes
    return {
        "status": "unreadable" if verdict.cause == "unreadable" else verdict.status,
        "reason": verdict.reason,
        "notes": "\n".join(notes),
        "stack": trace.stack,
        "output": trace.output,
    }


def _format_tensors(tensors: dict[str, Tensor]) -> str:
    lines = [f"{name}: {tensor}{'' if tensor.has_values else ' (no values)'}" for name, tensor in tensors.items()]
    return _shorten("\n".join(lines))


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_DESCRIPTION else text[:_LONGEST_DESCRIPTION] + "…"
