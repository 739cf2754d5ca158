"""Correcting the pairs of calls that have changed places with a neighbour.

Each call of one run gets a *partner*, which is the same call in the other run. Partners are first chosen by the order
in which the calls ran. But two runs may make independent calls in different orders. For example, PyTorch's backward
pass changes its order under mixed precision. A call may then get as its partner another call of the same op, and would
seem to have been given other inputs.

A *key* is a value by which a call is recognised in the other run. `MatchKeys` has a method for each kind of key.
"""

from collections.abc import Callable, Hashable

import numpy as np

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.match_keys import MatchKeys

_FARTHEST_MOVE = 8  # how many calls before and after a call count as its neighbours


def correct_moved_calls(a: list[RecordedCall], b: list[RecordedCall], keys: MatchKeys) -> None:
    """Exchange the partners of two nearby calls, wherever one call's partner fits the other call better."""
    movable_in_a, movable_in_b = _find_movable_calls(a, keys), _find_movable_calls(b, keys)
    # `value_trends` says how a few of a call's values rise and fall, which rounding seldom changes.
    for key in (keys.value_trends, keys.op_and_shapes):
        _find_better_partners(a, movable_in_a, keys, key)
        _find_better_partners(b, movable_in_b, keys, key)


def _find_movable_calls(calls: list[RecordedCall], keys: MatchKeys) -> list[int]:
    """Return the indices of the calls that lie near two different calls of one op in one module.

    Only those can have changed places. Finding them reads no case, whereas most keys do.
    """
    is_movable = np.zeros(len(calls), bool)
    latest_index: dict[tuple[str, str], int] = {}
    for index, call in enumerate(calls):
        op_and_module = call.context.op, call.context.module
        earlier = latest_index.get(op_and_module)
        latest_index[op_and_module] = index
        if earlier is not None and index - earlier <= _FARTHEST_MOVE and not _are_equal(call, calls[earlier], keys):
            is_movable[max(index - _FARTHEST_MOVE, 0) : earlier + _FARTHEST_MOVE + 1] = True
    indices: list[int] = np.flatnonzero(is_movable).tolist()
    return indices


def _are_equal(first: RecordedCall, second: RecordedCall, keys: MatchKeys) -> bool:
    """Return whether two calls are known to have the same inputs and outputs."""
    digest = keys.content_digest(first)
    return digest is not None and digest == keys.content_digest(second)


def _find_better_partners(
    calls: list[RecordedCall], movable: list[int], keys: MatchKeys, key: Callable[[RecordedCall], Hashable]
) -> None:
    """For each call whose `key` differs from its partner's, hand that partner to a neighbour that has the same key.

    `calls` are those of one run, and `movable` has the indices of those to check. A neighbour that already fits its own
    partner is left alone.
    """

    def fits_partner(call: RecordedCall) -> bool:
        partner = call.partner
        return partner is not None and (_are_equal(call, partner, keys) or key(call) == key(partner))

    for index in movable:
        call = calls[index]
        partner = call.partner
        if partner is None or fits_partner(call) or key(partner) is None:
            continue
        for neighbour in _neighbours_with_same_op(calls, index):
            if key(neighbour) == key(partner) and not fits_partner(neighbour):
                _exchange_partners(call, neighbour)
                break


def _neighbours_with_same_op(calls: list[RecordedCall], index: int) -> list[RecordedCall]:
    """Return the other calls near `calls[index]` that have the same op and the same module, the nearest first."""
    context = calls[index].context
    positions = range(max(index - _FARTHEST_MOVE, 0), min(index + _FARTHEST_MOVE + 1, len(calls)))
    nearest_first = sorted(positions, key=lambda position: abs(position - index))
    others = [calls[position] for position in nearest_first if position != index]
    return [call for call in others if call.context.op == context.op and call.context.module == context.module]


def _exchange_partners(first: RecordedCall, second: RecordedCall) -> None:
    first.partner, second.partner = second.partner, first.partner
    for call in (first, second):
        if call.partner is not None:
            call.partner.partner = call
