"""Comparing two whole runs, and telling the calls at which a difference begins from those that inherit it.

Run A is trusted, and run B is examined. A call's *partner* is the same call in the other run, and a `Finding` is the
result of comparing the two. A finding's `kind` is "cause" if the inputs agree and the outputs do not, "inputs" if the
inputs differ for no known reason, and "inherited" if another call is to blame.

*Criteria* are the user's limits on the error. A *rank* is one process of a distributed run.
"""

import re
from collections import deque
from collections.abc import Iterator

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.align import align_runs
from optrace.diagnose.diff.compare_calls import CallComparer
from optrace.diagnose.diff.estimates.compare_calls import FingerprintComparer
from optrace.diagnose.diff.findings import AGREEING_KINDS, NEW_DIFFERENCE_KINDS, ComparedCall, Finding
from optrace.diagnose.diff.strides import find_stride_change
from optrace.model.criteria import Criteria
from optrace.runtime import adapters

# The usual names of ops whose results also depend on the inputs of other ranks.
_COLLECTIVE_NAME = re.compile(r"all_?(reduce|gather|to_?all)|reduce_?scatter|broadcast_?(\.|$)|recv", re.IGNORECASE)

_CALLS_SEARCHED_FOR_STRIDES = 256  # how far back to look for the call that gave a tensor other strides

_ONLY_IN_A = Finding("only_a")
_ONLY_IN_B = Finding("only_b")


def compare_runs(a: list[RecordedCall], b: list[RecordedCall], criteria: Criteria) -> Iterator[ComparedCall]:
    """Yield every call of both runs with its finding, in B's order. Each list is in the order that its calls ended."""
    if not any(call.partner for call in b):
        align_runs(a, b)  # This sets each call's partner.
    # With `--stats`, a call has fingerprints of its results: a few numbers that stand for their values.
    has_fingerprints = any(call.logged_fingerprints for call in a) or any(call.logged_fingerprints for call in b)
    comparer = FingerprintComparer(criteria) if has_fingerprints else CallComparer(criteria)
    tracker = _DifferenceTracker(comparer)
    only_in_a = _place_calls_only_in_a(a)
    yield from map(tracker.only_in_a, only_in_a.get(None, ()))
    agreeing: deque[ComparedCall] = deque(maxlen=_CALLS_SEARCHED_FOR_STRIDES)
    for call_b in b:
        compared = tracker.compare(call_b)
        if compared.finding.kind == "cause" and not has_fingerprints:
            yield from _blame_any_stride_change(compared, agreeing)
        else:
            yield compared
        if compared.finding.kind in AGREEING_KINDS:
            agreeing.append(compared)
        if call_b in only_in_a:
            yield from map(tracker.only_in_a, only_in_a[call_b])


def _blame_any_stride_change(cause: ComparedCall, agreeing: deque[ComparedCall]) -> Iterator[ComparedCall]:
    """Yield `cause`, a call whose inputs agree and whose outputs differ, after checking whether strides are why.

    The call may only have misread an input that has other strides in run B. If so, first yield the call that made that
    input, as the real cause. `agreeing` has the latest calls that showed no difference.
    """
    # The `producer` of a change is the earlier call that gave the input its other strides.
    change = find_stride_change(cause.call, (earlier.call for earlier in reversed(agreeing)))
    if change is None:
        yield cause
    elif change.are_strides_only_suspect:
        # Both runs called the same function on the same device, so nothing but the strides differs.
        reason = f"{change.description}; the values agree, but {cause.call} then gives other results"
        producer = next(earlier for earlier in agreeing if earlier.call is change.producer)
        agreeing.remove(producer)
        # The producer was yielded before, as agreeing. `replaced_kind` takes back that earlier finding.
        yield producer._replace(finding=Finding("cause", reason, replaced_kind=producer.finding.kind))
        yield cause._replace(finding=cause.finding._replace(kind="inherited"))
    else:
        reason = f"{cause.finding.reason}; an input has other strides, from {change.producer}"
        yield cause._replace(finding=cause.finding._replace(reason=reason))


def _place_calls_only_in_a(a: list[RecordedCall]) -> dict[RecordedCall | None, list[RecordedCall]]:
    """Return A's unpaired calls, grouped by the call of B that they follow. The key None is the start of the run."""
    groups: dict[RecordedCall | None, list[RecordedCall]] = {}
    latest_of_b = None
    for call in a:
        if call.partner is None:
            groups.setdefault(latest_of_b, []).append(call)
        else:
            latest_of_b = call.partner
    return groups


class _DifferenceTracker:
    """Compares paired calls in order, and remembers where differences have begun."""

    def __init__(self, comparer: CallComparer | FingerprintComparer) -> None:
        self._comparer = comparer
        self._differing_ranks: set[int] = set()  # the ranks in which a difference has begun
        # The calls of run B inside which a difference has begun, each as its process id and its number.
        self._calls_with_difference_inside: set[tuple[int, int]] = set()

    def only_in_a(self, a: RecordedCall) -> ComparedCall:
        """Note a call that only run A made, and return it with its finding."""
        self._comparer.note_unpaired(a, "A", has_earlier_difference=bool(self._differing_ranks))
        return ComparedCall(a, None, _ONLY_IN_A)

    def compare(self, b: RecordedCall) -> ComparedCall:
        """Return a call of run B with its partner, if it has one, and the finding about them."""
        a = b.partner
        has_earlier_difference = bool(self._differing_ranks)
        if a is None:
            self._comparer.note_unpaired(b, "B", has_earlier_difference)
            return ComparedCall(None, b, _ONLY_IN_B)
        finding = self._comparer.compare(a, b, has_earlier_difference)
        if finding.kind in NEW_DIFFERENCE_KINDS:
            finding = self._confirm_new_difference(finding, b)
        # `parent_number` is the number of the call inside which this one was made.
        if b.parent_number is not None and (finding.kind in NEW_DIFFERENCE_KINDS or self._has_difference_inside(b)):
            self._calls_with_difference_inside.add((b.context.pid, b.parent_number))
        return ComparedCall(a, b, finding)

    def _confirm_new_difference(self, finding: Finding, call: RecordedCall) -> Finding:
        """Return the finding as "inherited" if a call inside this one, or another rank, explains the difference.

        Otherwise return it unchanged, and note that a difference has begun in the call's rank.
        """
        if self._has_difference_inside(call):
            return finding._replace(kind="inherited", reason=f"from a call inside it; {finding.reason}")
        other_differing_ranks = self._differing_ranks - {call.context.rank}
        if other_differing_ranks and _is_collective(call.context.op):
            return finding._replace(kind="inherited", reason=f"from another rank; {finding.reason}")
        # If the inputs differ but the outputs are equal, there is nothing for later calls to inherit.
        if finding.kind != "inputs" or finding.output_error:
            self._differing_ranks.add(call.context.rank)
        return finding

    def _has_difference_inside(self, call: RecordedCall) -> bool:
        return (call.context.pid, call.number) in self._calls_with_difference_inside


def _is_collective(op: str) -> bool:
    """Return whether the op's result depends on other ranks, as its name shows or as its framework says."""
    return _COLLECTIVE_NAME.search(op) is not None or adapters.is_collective(op)
