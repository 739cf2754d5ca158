"""Telling the user which calls `optrace diff` or `optrace log --nan` did not look at, because of the user's options.

A *run* is one execution of a recorded program. A *selection* is those of its logged calls that the user's path and
options choose. A *scope* is a choice of steps (turns of the program's main loop), modules (layers of its model) and
ranks (its processes). The user may give one scope when recording (`recorded_scope`), and another later, to filter the
recorded calls (`scope_filter`).
"""

from collections.abc import Callable, Hashable, Iterator

from optrace.cli.output import format_count
from optrace.diagnose.compact_calls import CallSelection, RecordedCall
from optrace.model.errors import did_you_mean
from optrace.model.mask import OpMask
from optrace.model.scope.matching import ScopeFilter
from optrace.model.scope.modules import forward_path
from optrace.model.scope.numbers import SIGNAL_ENTRY
from optrace.store.log.recorded_scope import RecordedScope


def describe_left_out(selection: CallSelection) -> str:
    """Return a phrase such as "6 calls and 1 rank" for what was not selected. It is empty if everything was."""
    counts = {"call": selection.left_out, "rank": len(selection.ranks_without_log())}
    parts = [format_count(count, noun) for noun, count in counts.items() if count]
    if options := selection.recorded_scope.describe():
        parts.append(f"the unrecorded calls outside {options}")
    return " and ".join(parts)


def describe_unmatched_ops(ops: str | None, *selections: CallSelection) -> Iterator[str]:
    """Yield a sentence for each entry of `--ops` that asks for an op which none of the runs called.

    An entry is one name or pattern in the option's list. Then do the same for `--steps`, `--modules` and `--ranks`.
    """
    called_ops = {op for selection in selections for op in selection.called_ops}
    for entry in OpMask(ops).entries:
        if entry.sign != "-" and not any(map(entry.matches, called_ops)):  # An entry with "-" excludes ops.
            yield f"No call matches {entry.name!r}{did_you_mean(entry.name, called_ops)}"
    yield from _describe_unmatched_scope(selections)


def _describe_unmatched_scope(selections: tuple[CallSelection, ...]) -> Iterator[str]:
    """Return a sentence for each entry of `--steps`, `--modules` and `--ranks` that matches no call of any run."""
    scope_filter = ScopeFilter(selections[0].scope_filter.scope)
    for selection in selections:
        scope_filter.add_seen(selection.scope_filter)  # This adds the steps, modules and ranks that the run has.
    return scope_filter.describe_unmatched()


def explain_no_calls(ops: str | None, *selections: CallSelection) -> str:
    """Return the error message for the case that the user's options select no call in any run."""
    if scope := selections[0].scope_filter.scope:
        return "; ".join(_describe_unmatched_scope(selections)) or f"no selected call lies within {scope}"
    return f"no call matches {ops!r}" if ops else "neither run has any calls here"


def keep_what_both_recorded(
    a: CallSelection, b: CallSelection, calls_a: list[RecordedCall], calls_b: list[RecordedCall]
) -> list[str]:
    """Remove from `calls_a` and `calls_b` the calls in steps, modules or ranks that the other run did not record.

    Otherwise they would look like calls that only one run made. Return a list with one sentence that reports the
    removal, or an empty list if nothing was removed.
    """
    count_before = len(calls_a) + len(calls_b)
    for place_of in _place_getters(a.recorded_scope, b.recorded_scope):
        common_places = set(map(place_of, calls_a)) & set(map(place_of, calls_b))
        calls_a[:] = [call for call in calls_a if place_of(call) in common_places]
        calls_b[:] = [call for call in calls_b if place_of(call) in common_places]
    removed = count_before - len(calls_a) - len(calls_b)
    if not removed:
        return []
    options_a = a.recorded_scope.describe() or "no such choice"
    options_b = b.recorded_scope.describe() or "no such choice"
    return [
        f"Not compared: {format_count(removed, 'call')} in steps, modules or ranks that only one run has. "
        f"A was recorded with {options_a}, and B with {options_b}. Give diff a choice that both have."
    ]


def _place_getters(a: RecordedScope, b: RecordedScope) -> Iterator[Callable[[RecordedCall], Hashable]]:
    """Yield functions that each return one *place* of a call: its step, its module or its rank.

    A function is yielded only if the two runs may have been recorded with different choices for that kind of place.
    """
    if a.steps != b.steps or SIGNAL_ENTRY in a.steps:  # With `--steps signal`, the time of a signal chooses the steps.
        yield lambda call: call.step
    if a.modules != b.modules:
        # `forward_path` removes the suffix that a module's path has in the backward pass.
        yield lambda call: forward_path(call.context.module)
    if a.ranks != b.ranks:
        yield lambda call: call.context.rank
