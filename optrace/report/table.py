"""The data of the HTML page: a row for each case. page.js reads it.

Many cases have the same texts, such as their op and their shapes. So each distinct text is written once, in a list,
and a row has the indices of its texts in that list.

An error map says where in an output the errors lie, as a coarse grid and a histogram. The page draws it as a heat map.
`usage` says how often, and from where, the recorded program called each case.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import msgspec

from optrace.metrics.error_map import ErrorMap
from optrace.model.record import Tensor
from optrace.replay.checking.verdict import Verdict
from optrace.store.case import Case
from optrace.store.log.case_usage import CaseUsage
from optrace.store.log.logged_call import shorten_site

MAX_HEAT_MAPS = 5000  # At 3 kB each, more would make the page slow to open.
MAX_TEXT_LENGTH = 2000

_CaseKey: TypeAlias = tuple[str, str]  # a case's path and its id, since a suite's file has many cases
_HeatMap: TypeAlias = dict[str, Any]


class _CaseTexts(NamedTuple):
    """All the texts that the page shows of one case, and searches when the user types a filter."""

    id: str
    op: str
    status: str
    reason: str
    dtypes: str
    shapes: str
    call: str
    inputs: str
    outputs: str
    site: str  # the file and line of the first call
    module: str  # the path of the `nn.Module` that made that call
    path: str  # with a null character in place of the id, so that the cases of an op share one text


class _CaseRow(msgspec.Struct, array_like=True, gc=False):
    """One case on the page. It is written as a JSON array, which page.js unpacks in this order."""

    calls: int
    metrics: dict[str, str] | None
    heat_map: _HeatMap | None
    text_indices: list[int]  # one for each field of `_CaseTexts`


def build_page_data(cases: Iterable[Case], usage: CaseUsage, verdicts: list[Verdict] | None) -> dict[str, Any]:
    """Return the data for page.js. If `verdicts` is not None, cases that have no verdict are left out."""
    verdict_by_case = {(verdict.path, verdict.id): verdict for verdict in verdicts or []}
    with_error_map = [verdict for verdict in verdicts or [] if verdict.error_map is not None]
    heat_maps = _choose_heat_maps(with_error_map)
    index_by_text: dict[str, int] = {}
    rows = []
    for case in cases:
        key = (str(case.path), case.id)
        verdict = verdict_by_case.get(key)
        if verdict is None and verdicts is not None:
            continue
        indices = [index_by_text.setdefault(text, len(index_by_text)) for text in _describe_case(case, usage, verdict)]
        rows.append(_CaseRow(usage.calls[case.id], _format_metrics(verdict), heat_maps.get(key), indices))
    return {
        "omittedHeatMaps": len(with_error_map) - len(heat_maps),
        "textNames": _CaseTexts._fields,
        "texts": [_shorten_and_clean(text) for text in index_by_text],
        "rows": rows,
    }


def _describe_case(case: Case, usage: CaseUsage, verdict: Verdict | None) -> _CaseTexts:
    record = case.record  # the content of the case; its `tensors` describe the inputs
    first_call = usage.first_call.get(case.id)
    main_tensors = record.tensors or record.outputs
    return _CaseTexts(
        id=case.id,
        op=case.op,
        status=usage.status(case) if verdict is None else verdict.status,  # By default, how the recorded call ended.
        reason=_reason(case, verdict),
        dtypes=" ".join(sorted({tensor.dtype for tensor in main_tensors.values()})),
        shapes=" ".join([str(list(tensor.shape)) for tensor in record.tensors.values()]),
        call=case.format_call(),
        inputs=_format_tensors(record.tensors),
        outputs=_format_tensors(record.outputs),
        site="" if first_call is None else shorten_site(first_call.site),
        module="" if first_call is None else first_call.module,
        path=str(case.path).replace(case.id, "\0"),
    )


def _reason(case: Case, verdict: Verdict | None) -> str:
    """Return the verdict's reason or notes. If there is no verdict, return the exception of a call that raised."""
    if verdict is None:
        raised = None if case.record.outcome is None else case.record.outcome.raised
        return raised or ""
    return verdict.reason or "; ".join(verdict.notes)


def _format_tensors(tensors: dict[str, Tensor]) -> str:
    lines = [f"{name}: {tensor}{'' if tensor.has_values else ' (no values)'}" for name, tensor in tensors.items()]
    return "\n".join(lines)


def _format_metrics(verdict: Verdict | None) -> dict[str, str] | None:
    if verdict is None:
        return None
    return {name: f"{value:.4g}" for name, value in verdict.metrics.items()}


def _shorten_and_clean(text: str) -> str:
    """Return the text cut to `MAX_TEXT_LENGTH`, with "?" for what is not Unicode, as a file's name may have."""
    if len(text) > MAX_TEXT_LENGTH:
        text = text[:MAX_TEXT_LENGTH] + "…"
    return text.encode(errors="replace").decode()


def _choose_heat_maps(verdicts: list[Verdict]) -> dict[_CaseKey, _HeatMap]:
    """Return the heat maps of up to `MAX_HEAT_MAPS` of these verdicts, all of which must have an error map.

    Each op's first failure is taken, then each op's second, and so on, so that no op takes all the room.
    """
    failures_by_op: Counter[str] = Counter()
    numbered = []
    for verdict in verdicts:
        failures_by_op[verdict.op] += 1
        numbered.append((failures_by_op[verdict.op], verdict))
    numbered.sort(key=itemgetter(0))
    return {
        (verdict.path, verdict.id): _encode_heat_map(verdict.error_map, verdict.cause)
        for _, verdict in numbered[:MAX_HEAT_MAPS]
        if verdict.error_map is not None
    }


def _encode_heat_map(errors: ErrorMap, cause: str) -> _HeatMap:
    """Return an error map for JSON. Each row of its grid is a string with a digit for each cell: its histogram bin.

    `errors.grid` has each cell's largest error, divided by the error that is allowed. `errors.edges` are the upper
    edges of the bins. `cause` is the kind of failure, such as "values".
    """
    grid = ["".join([str(bisect_left(errors.edges, ratio)) for ratio in row]) for row in errors.grid]
    return {"grid": grid, "shape": errors.shape, "edges": errors.edges, "counts": errors.counts, "cause": cause}
