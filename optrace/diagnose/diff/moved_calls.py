"""Correcting the pairs of calls that have changed places with a neighbour.

Calls are paired in the order in which they ran. But two runs may make independent calls in another order: autograd
does, once autocast has added its casts. A call may then get as its *partner* another call of the same op, and would
seem to have been given other inputs.

`MatchKeys` gives the values by which a call is recognised in the other run. A call's `context` has its op and module.

A `RecordedCall` is one call as its run's log lists it.
"""

from collections.abc import Callable, Hashable

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.match_keys import MatchKeys

_FARTHEST_MOVE = 8  # calls


def correct_moved_calls(a: list[RecordedCall], b: list[RecordedCall], keys: MatchKeys) -> None:
    """Give each call of runs `a` and `b` that is unlike its partner a neighbour of that partner, if one is like it."""
    # The first key says how a few elements of each input rise and fall. The second is the op and the inputs' shapes.
    for key in (keys.input_trends, keys.op_and_shapes):
        _find_better_partners(a, keys, key)
        _find_better_partners(b, keys, key)


def _find_better_partners(calls: list[RecordedCall], keys: MatchKeys, key: Callable[[RecordedCall], Hashable]) -> None:
    """Move the partner of each of one run's calls to a neighbour, if only that neighbour has the partner's `key`."""

    def fits_partner(call: RecordedCall) -> bool:
        if call.partner is None:
            return False
        name = keys.case_name(call)  # a hash of the inputs and outputs, which is quicker to get than `key`
        return (name is not None and name == keys.case_name(call.partner)) or key(call) == key(call.partner)

    for index, call in enumerate(calls):
        partner = call.partner
        if partner is None or fits_partner(call) or key(partner) is None:
            continue
        for neighbour in _neighbours_with_same_op(calls, index):
            if key(neighbour) == key(partner) and not fits_partner(neighbour):
                _exchange_partners(call, neighbour)
                break


def _neighbours_with_same_op(calls: list[RecordedCall], index: int) -> list[RecordedCall]:
    """Return the calls near this position that have its op and its module, the nearest first."""
    context = calls[index].context
    positions = range(max(index - _FARTHEST_MOVE, 0), min(index + _FARTHEST_MOVE + 1, len(calls)))
    _, *others = [calls[position] for position in sorted(positions, key=lambda position: abs(position - index))]
    return [call for call in others if call.context.op == context.op and call.context.module == context.module]


def _exchange_partners(first: RecordedCall, second: RecordedCall) -> None:
    first.partner, second.partner = second.partner, first.partner
    for call in (first, second):
        if call.partner is not None:
            call.partner.partner = call
