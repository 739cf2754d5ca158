"""`optrace log --nan`: naming the call at which a NaN or an Inf began.

A *run* is one execution of a recorded program. An *origin* is a call at which a NaN or an Inf first shows. Its kind is
"made" if the call made that value. Its kind is "arrived" if the value was in an input, and no checked call had made it.
A *doubt* is a sentence that says why a part of the run was not checked.
"""

from collections.abc import Iterator
from pathlib import Path

from optrace.cli.coverage_notes import describe_left_out, describe_unmatched_ops
from optrace.cli.gap_notes import describe_gaps
from optrace.cli.output import complain, format_count, print_json, say
from optrace.diagnose.compact_calls import CallSelection, select_run
from optrace.diagnose.nan.search import NanSearch
from optrace.model.scope import EVERY_CALL, ChosenCalls

_HEADLINES = {
    "made": "The first NaN or Inf is made by",
    "arrived": "A NaN or Inf that no checked call made first shows at",
}


def print_nan_origins(path: Path, ops: str | None, run: str | None, json: bool, scope: ChosenCalls = EVERY_CALL) -> int:
    """Search a run and print what was found. Return the exit status: 2 if it found no origin and has doubts, or else 0.

    `ops` is the text of `--ops`, and `run` is the run's name. `scope` is the user's choice of steps, modules and ranks.
    """
    # The selection has those of the run's calls that `path` and the options choose.
    selection = select_run(path, run, ops, scope)
    search = NanSearch(selection)
    origins = search.find_origins()
    # This raises `UsageError` if the run made no call at all.
    selection.require_calls()
    if json:
        print_json({**origin.call.json_row(), "kind": origin.kind, "reason": origin.reason} for origin in origins)
    else:
        for origin in origins:
            say(f"{_HEADLINES[origin.kind]} {origin.call}", f"  {origin.reason}")
            if origin.call.case_path is not None:  # A recording may have only logs, and no cases.
                say(f"  {origin.call.case_path}")
    # Gaps are calls that are missing from the logs.
    doubts = [*_describe_unchecked(search), *describe_gaps(selection.find_gaps())]
    # The search stops at an origin. Only a search that has read all calls can say that a name in `--ops` matches none.
    if not origins:
        doubts += describe_unmatched_ops(ops, selection)
    print_note = complain if json else say
    if not origins:
        print_note(_conclude_without_origin(search, selection, has_doubts=bool(doubts)))
    elif any(origin.kind == "arrived" for origin in origins) and (left_out := describe_left_out(selection)):
        print_note(f"It may have been made in what the selection leaves out: {left_out}.")
    for note in (*_describe_expected_infinities(search, has_origins=bool(origins)), *doubts):
        print_note(note)
    return 2 if doubts and not origins else 0


def _conclude_without_origin(search: NanSearch, selection: CallSelection, has_doubts: bool) -> str:
    checked = format_count(search.checked_calls, "call")
    if has_doubts:
        return f"The run is not known to be free of NaN and Inf: only {checked} could be checked."
    conclusion = f"No NaN or Inf was made in the {checked} that could be checked."
    if left_out := describe_left_out(selection):
        conclusion += f" The selection leaves out {left_out}."
    return conclusion


def _describe_expected_infinities(search: NanSearch, has_origins: bool) -> Iterator[str]:
    """Yield sentences about the infinities that the search took to be there on purpose.

    Some serve as a mask, as in attention. Others come from an overflow in mixed-precision training, after which the
    loss scaler skipped the training step.
    """
    # `mask_calls` counts the calls that made masks. It is not shown beside an origin, since it may count that call too.
    if search.mask_calls and not has_origins:
        yield f"Passed over: {format_count(search.mask_calls, 'call')} whose infinities serve as a mask."
    if overflows := list(search.scaler_overflows.first_overflow_by_step.values()):
        steps = format_count(len(overflows), "step")
        yield f"Passed over: {steps} that the loss scaler skipped after an overflow, first at {overflows[0]}."


def _describe_unchecked(search: NanSearch) -> Iterator[str]:
    """Yield a sentence if some calls could not be checked, or if none was selected."""
    if search.unchecked_calls:
        unchecked = format_count(search.unchecked_calls, "call")
        remedy = "GEN_CASE=2 keeps values, and GEN_CASE_STATS=1 their fingerprints"
        yield f"{unchecked} could not be checked ({search.why_unchecked}); {remedy}."
    elif not search.checked_calls:
        yield "The run has no call that is selected."
