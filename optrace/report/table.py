"""What the page says of each case, compactly: a text that repeats is written once, and referred to by number."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from optrace.metrics.error_map import ErrorMap
from optrace.model.record import Tensor
from optrace.replay.checking.verdict import Verdict
from optrace.store.case import Case
from optrace.store.log.calls import Usage, short_site

MAX_MAPS = 5000  # at 3 kB each, more would make the page slow to open
LONGEST_TEXT = 2000


class Row(msgspec.Struct, array_like=True, gc=False):
    """page.js names the fields in the same order."""

    calls: int
    metrics: dict[str, str] | None
    map: dict[str, Any] | None
    texts: list[int]


def tabulate(cases: Iterable[Case], usage: Usage, verdicts: list[Verdict] | None) -> dict[str, Any]:
    judged = {(verdict.path, verdict.id): verdict for verdict in verdicts or ()}
    maps, texts, rows = _maps(verdicts or []), dict[str, int](), []
    for case in cases:
        key = (str(case.path), case.id)
        verdict = judged.get(key)
        if verdict is None and verdicts is not None:
            continue
        numbers = [texts.setdefault(text, len(texts)) for text in _texts(case, usage, verdict)]
        metrics = None if verdict is None else {name: f"{value:.4g}" for name, value in verdict.metrics.items()}
        rows.append(Row(usage.calls[case.id], metrics, maps.get(key), numbers))
    undrawn = sum(verdict.error_map is not None for verdict in verdicts or ()) - len(maps)
    return {"undrawn": undrawn, "texts": [_printable(text) for text in texts], "rows": rows}


def _texts(case: Case, usage: Usage, verdict: Verdict | None) -> tuple[str, ...]:
    record, first = case.record, usage.first.get(case.id)
    status, reason = (usage.status(case), (record.outcome and record.outcome.raised) or "")
    if verdict is not None:
        status, reason = verdict.status, verdict.reason or _worth(verdict)
    return (
        case.id,
        case.op,
        status,
        reason,
        " ".join(sorted({tensor.dtype for tensor in (record.tensors or record.outputs).values()})),
        " ".join(str(list(tensor.shape)) for tensor in record.tensors.values()),
        case.format_call(),
        _tensors(record.tensors),
        _tensors(record.outputs),
        short_site(first.site) if first else "",
        first.module if first else "",
        str(case.path).replace(case.id, "\0"),  # so that the cases of an op share one text
    )


def _worth(verdict: Verdict) -> str:
    return "compared with its own recording: it reproduces" if verdict.only_reproduces else ""


def _tensors(tensors: dict[str, Tensor]) -> str:
    return "\n".join(
        f"{name}: {tensor}{'' if tensor.has_values else ' (no values)'}" for name, tensor in tensors.items()
    )


def _printable(text: str) -> str:
    """A file's name need not be Unicode."""
    return (text[:LONGEST_TEXT] + "…" * (len(text) > LONGEST_TEXT)).encode(errors="replace").decode()


def _maps(verdicts: list[Verdict]) -> dict[tuple[str, str], dict[str, Any]]:
    """If there are too many, ops take turns, so that one that always fails does not crowd out the others."""
    seen, turns = Counter[str](), []
    for verdict in verdicts:
        if verdict.error_map is not None:
            seen[verdict.op] += 1
            turns.append((seen[verdict.op], verdict))
    turns.sort(key=lambda turn: turn[0])
    return {
        (verdict.path, verdict.id): _drawn(verdict.error_map) | {"cause": verdict.cause}
        for _, verdict in turns[:MAX_MAPS]
    }


def _drawn(errors: ErrorMap) -> dict[str, Any]:
    """Each cell is one digit: its bin in the histogram."""
    grid = ["".join([str(bisect_left(errors.edges, ratio)) for ratio in row]) for row in errors.grid]
    return {"grid": grid, "shape": errors.shape, "edges": errors.edges, "counts": errors.counts}
