"""`optrace log --nan`: name the call at which a NaN or an Inf began."""

from collections.abc import Iterator
from pathlib import Path

from optrace.cli.output import complain, format_count, print_json, say
from optrace.diagnose.compact_calls import read_compact_calls
from optrace.diagnose.nan.search import NanSearch
from optrace.model.errors import UsageError
from optrace.store.log.event_log import is_event_log
from optrace.store.log.runs import case_path_prefix, find_logs, logs_of_run

_HEADLINES = {
    "made": "The first NaN or Inf is made by",
    "arrived": "A NaN or Inf that no checked call made first shows at",
}


def print_nan_origins(path: Path, ops: str | None, run: str | None, json: bool) -> int:
    """Search a run and print what was found. Return the exit status: 2 if the search proves nothing, and else 0."""
    if is_event_log(path):
        raise UsageError(f"{path} has no values; --nan needs a run that was captured with GEN_CASE=2")
    logs = logs_of_run(find_logs(path), run)
    search = NanSearch()
    origins = search.find_origins(read_compact_calls(logs, ops, case_path_prefix(path)))
    if json:
        print_json({**origin.call.json_row(), "kind": origin.kind, "reason": origin.reason} for origin in origins)
    else:
        for origin in origins:
            say(f"{_HEADLINES[origin.kind]} {origin.call}", f"  {origin.reason}", f"  {origin.call.case_path}")
    print_note = complain if json else say
    for note in _notes(search, has_origins=bool(origins)):
        print_note(note)
    has_checked_all = search.checked_calls > 0 and search.unchecked_calls == 0
    return 0 if origins or has_checked_all else 2


def _notes(search: NanSearch, has_origins: bool) -> Iterator[str]:
    """Yield sentences that say how much the search checked, and what it passed over."""
    could_check_none = search.checked_calls == 0 and search.unchecked_calls > 0
    if not has_origins and not could_check_none:
        yield f"No NaN or Inf was made in the {format_count(search.checked_calls, 'call')} that could be checked."
    if search.mask_calls:
        yield f"Passed over: {format_count(search.mask_calls, 'call')} whose infinities serve as a mask."
    if search.unchecked_calls:
        unchecked = format_count(search.unchecked_calls, "call")
        yield f"{unchecked} could not be checked ({search.why_unchecked}); GEN_CASE=2 keeps values."
