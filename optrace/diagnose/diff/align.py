"""Aligning two runs: giving each call its partner, which is the same call in the other run.

Calls are paired in passes. Each pass gives every call a *key*, such as a hash of its inputs, and pairs calls that have
equal keys. The first pass uses the strongest evidence. The calls that lie between two of its pairs are left to the next
pass, which uses weaker evidence, and so on. `MatchKeys` has a method for each kind of key:

- `content_digest` is a hash of the call's inputs and outputs.
- `input_values` is a hash of its exact inputs.
- `value_trends` says how a few of its values rise and fall, which rounding seldom changes.
- The others are made of its op, its input shapes, its module (a layer of the model) or its site (a `file:line`).

In this file, `a` and `b` are calls of run A and of run B. A *rank* is one process of a distributed run.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.match_keys import MatchKeys
from optrace.diagnose.diff.moved_calls import correct_moved_calls
from optrace.diagnose.diff.sequences import (
    Keys,
    Matches,
    match_equally_frequent,
    match_longest_chain,
    match_nearest,
    match_nearest_triples,
    match_occurrences,
)

_Calls: TypeAlias = list[RecordedCall]
_KeyFunction: TypeAlias = Callable[[RecordedCall], Hashable]


class _PairingPass(NamedTuple):
    """One way to pair calls. `match_keys` takes two sequences of keys, and gives pairs of positions with equal keys."""

    key: _KeyFunction
    match_keys: Callable[[Keys, Keys], Matches]

    def match(self, a: _Calls, b: _Calls) -> Matches:
        """Return the positions, in `a` and in `b`, of the calls that this pass would pair."""
        return self.match_keys(list(map(self.key, a)), list(map(self.key, b)))


def align_runs(a: _Calls, b: _Calls) -> None:
    """Set the `partner` of each call that both runs made. Partners always have the same rank."""
    keys = MatchKeys()
    # This shortcut for the usual runs only saves the time of grouping the calls.
    if _is_one_thread(a) and _is_one_thread(b) and a and b and _rank_of(a[0]) == _rank_of(b[0]):
        _align_in_order(a, b, keys)
        return
    b_by_rank = _group_by(b, _rank_of)
    for rank, a_of_rank in _group_by(a, _rank_of).items():
        b_of_rank = b_by_rank.get(rank, [])
        if _is_one_thread(a_of_rank) and _is_one_thread(b_of_rank):
            _align_in_order(a_of_rank, b_of_rank, keys)
        else:
            _align_threads(a_of_rank, b_of_rank, keys)


def _align_threads(a: _Calls, b: _Calls, keys: MatchKeys) -> None:
    """Pair the calls of several threads or workers, which interleave and share out work differently in each run."""
    # `match_equally_frequent` skips a key that one run has more often, since any of those calls may be the extra one.
    for key in (keys.content_digest, keys.input_values, keys.value_trends):
        _pair_in_any_order(a, b, _PairingPass(key, match_equally_frequent))
    _align_similar_threads(a, b, keys)
    rest_of_a = _unpaired_thread_by_thread(a)
    rest_of_b = _unpaired_thread_by_thread(b)
    _align_in_order(rest_of_a, rest_of_b, keys)
    # Of the calls that are left, A's first with some key is paired with B's first, and so on.
    _pair_in_any_order(rest_of_a, rest_of_b, _PairingPass(keys.module_and_shapes, match_occurrences))


def _pair_in_any_order(a: _Calls, b: _Calls, pairing_pass: _PairingPass) -> None:
    """Apply one pass to all the calls that have no partner yet."""
    a = _unpaired(a)
    b = _unpaired(b)
    for i, j in pairing_pass.match(a, b):
        _pair(a[i], b[j])


def _align_similar_threads(a: _Calls, b: _Calls, keys: MatchKeys) -> None:
    """Align the unpaired calls of each thread of A with those of the thread of B that shares most pairs with it."""
    a_by_thread = _group_by(_unpaired(a), _thread_of)
    b_by_thread = _group_by(_unpaired(b), _thread_of)
    pair_counts = Counter((_thread_of(call), _thread_of(call.partner)) for call in a if call.partner is not None)
    for (thread_a, thread_b), _ in pair_counts.most_common():
        if thread_a in a_by_thread and thread_b in b_by_thread:
            _align_in_order(a_by_thread.pop(thread_a), b_by_thread.pop(thread_b), keys)


def _align_in_order(a: _Calls, b: _Calls, keys: MatchKeys) -> None:
    """Pair calls that both runs made in the same order."""
    # `match_longest_chain` keeps the most pairs that are in the same order in both runs. `match_nearest` goes along
    # both runs, and skips as few calls as it can. `match_nearest_triples` also wants three equal keys in a row.
    passes = [
        _PairingPass(keys.content_digest, match_longest_chain),
        _PairingPass(keys.input_values, match_longest_chain),
        _PairingPass(keys.value_trends, match_longest_chain),
    ]
    if _have_same_source_lines(a, b, keys):
        passes.append(_PairingPass(keys.call_site, match_nearest))
    passes += [
        _PairingPass(keys.module_and_shapes, match_nearest_triples),
        _PairingPass(keys.module_and_shapes, match_nearest),
        _PairingPass(keys.op_and_shapes, match_nearest),
        _PairingPass(keys.op, match_nearest),
    ]
    if _are_same_sequence(a, b):
        _pair_all(a, b)
    else:
        start = _pair_equal_start(a, b, keys)
        _apply_passes(a[start:], b[start:], passes)
        # The runs may have made two neighbouring calls of one op in opposite orders.
        correct_moved_calls(a[start:], b[start:], keys)


def _pair_equal_start(a: _Calls, b: _Calls, keys: MatchKeys) -> int:
    """Pair the runs' first calls for as long as they are equal in every way, and return how many pairs that is.

    The passes then need no keys for these calls, which saves memory.
    """
    paired = 0
    for call_a, call_b in zip(a, b, strict=False):
        digest = keys.content_digest(call_a)
        is_same_place = call_a.context.module == call_b.context.module and call_a.context.site == call_b.context.site
        if digest is None or digest != keys.content_digest(call_b) or not is_same_place:
            break
        _pair(call_a, call_b)
        paired += 1
    return paired


def _have_same_source_lines(a: _Calls, b: _Calls, keys: MatchKeys) -> bool:
    """Return whether one run has all the other's call sites. If not, the program was edited and its lines moved."""

    def sites_of(calls: _Calls) -> set[Hashable]:
        one_call_per_context = {call.context: call for call in calls}
        return {keys.call_site(call) for call in one_call_per_context.values()}

    sites_a = sites_of(a)
    sites_b = sites_of(b)
    return sites_a <= sites_b or sites_b <= sites_a


def _apply_passes(a: _Calls, b: _Calls, passes: list[_PairingPass]) -> None:
    """Pair calls with the first pass. Then apply the other passes to each stretch of calls between those pairs."""
    if _are_same_sequence(a, b):
        _pair_all(a, b)
        return
    if not (a and b and passes):
        return
    first_pass, *later_passes = passes
    start_a = start_b = 0
    for i, j in first_pass.match(a, b):
        _pair(a[i], b[j])
        if i > start_a and j > start_b:
            _apply_passes(a[start_a:i], b[start_b:j], later_passes)
        start_a = i + 1
        start_b = j + 1
    _apply_passes(a[start_a:], b[start_b:], later_passes)


def _are_same_sequence(a: _Calls, b: _Calls) -> bool:
    """Return whether both lists call the same ops from the same modules, in the same order."""
    return len(a) == len(b) and all(
        call_a.context.op == call_b.context.op and call_a.context.module == call_b.context.module
        for call_a, call_b in zip(a, b, strict=True)
    )


def _pair_all(a: _Calls, b: _Calls) -> None:
    for call_a, call_b in zip(a, b, strict=True):
        _pair(call_a, call_b)


def _pair(call_a: RecordedCall, call_b: RecordedCall) -> None:
    call_a.partner = call_b
    call_b.partner = call_a


def _unpaired(calls: _Calls) -> _Calls:
    return [call for call in calls if call.partner is None]


def _unpaired_thread_by_thread(calls: _Calls) -> _Calls:
    """Return the calls that have no partner: all those of one thread, then all those of the next, and so on."""
    by_thread = _group_by(_unpaired(calls), _thread_of)
    return [call for calls_of_thread in by_thread.values() for call in calls_of_thread]


def _is_one_thread(calls: _Calls) -> bool:
    return len(set(map(attrgetter("context.rank", "context.pid", "context.thread"), calls))) <= 1


def _rank_of(call: RecordedCall) -> Hashable:
    return call.context.rank


def _thread_of(call: RecordedCall) -> Hashable:
    return call.context.pid, call.context.thread


def _group_by(calls: _Calls, key: _KeyFunction) -> dict[Hashable, _Calls]:
    groups: dict[Hashable, _Calls] = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return groups
