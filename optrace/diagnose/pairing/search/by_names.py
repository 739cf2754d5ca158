"""Pairing tensors by the user's `--pair`, by equal names, or by the calls that both runs made.

Such a pair is compared however different its values are. The values only choose its *layout*, which says what part of
one tensor, in which order, stands for the other. A layout's *cuts* narrow axes to ranges. A *match* is two tensors with
a layout and a distance, which is 0 for equal values.

A *rank* is one process of a distributed run. A *shard* is the part of a tensor that one rank has. A *group* is the
tensors that the ranks have for one occurrence of a name, followed by their sum if the run has one. A *tap* is a value
that the program recorded with `optrace.tap`. A *fingerprint* is the few numbers that `--stats` logs in place of a
tensor's values.
"""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import combinations

from optrace.diagnose.pairing.layouts import ALL_CUT_COUNTS, NO_CUT, ONE_CUT, Layout, list_layouts, reshape_layout
from optrace.diagnose.pairing.likeness import UNRELATED_DISTANCE, TensorMatch, TensorMatcher
from optrace.diagnose.pairing.pairs import PairedBy, PairSet, TensorPair
from optrace.diagnose.pairing.tensor_runs import TensorRun
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.model.errors import UsageError, did_you_mean

_CLEARLY_ALIKE = 0.1  # Once a layout gives a distance below this, no other layout is tried.

_Occurrences = list[list[RunTensor]]  # a group for each time that a name occurs


def pair_by_option(pairs: PairSet, matcher: TensorMatcher, text: str) -> None:
    """Add the pairs that one `--pair A=B` names. Each `*` in B stands for what the same `*` matched in A."""
    pattern_a, separator, pattern_b = (part.strip() for part in text.partition("="))
    if not (pattern_a and separator and pattern_b) or pattern_a.count("*") != pattern_b.count("*"):
        raise UsageError(f"--pair {text}: write a name of A, '=' and a name of B, with equally many '*' in each")
    named_a = _find_named(pairs.run_a, pattern_a, "A")
    named_b = _find_named(pairs.run_b, pattern_b, "B")
    common = [wildcards for wildcards in named_a if wildcards in named_b]
    if not common:
        raise UsageError(f"--pair {text}: '*' matches nothing that is the same in both runs")
    for wildcards in common:
        for group_a, group_b in zip(named_a[wildcards], named_b[wildcards], strict=False):
            _pair_group(pairs, matcher, group_a, group_b, "option")


def pair_by_equal_names(pairs: PairSet, matcher: TensorMatcher) -> None:
    """Add a pair for each unpaired tensor whose name both runs have."""
    named_a = _group_by_name(pairs.run_a.tensors)
    groups: list[tuple[list[RunTensor], list[RunTensor]]] = []
    for name, occurrences_b in _group_by_name(pairs.run_b.tensors).items():
        occurrences_a = named_a.get(name, [])
        for group_a, group_b in zip(occurrences_a, occurrences_b, strict=False):
            # If a name occurs more often in one run, that run may split its work in another way, such as by token.
            is_doubtful = group_a[0].is_from_framework_op or group_a[0].element_count != group_b[0].element_count
            if is_doubtful and len(occurrences_a) != len(occurrences_b):
                break
            groups.append((group_a, group_b))
    for group_a, group_b in sorted(groups, key=lambda group: group[1][0].position_in_run):
        is_named_by_user = any(pair.paired_by == "option" for pair in pairs.involving(group_b[0]))
        if _is_comparable(group_a[0], group_b[0]) and not is_named_by_user:
            _pair_group(pairs, matcher, group_a, group_b, "name")


def pair_by_calls(pairs: PairSet) -> None:
    """Pair the tensors of each call of B that has a `partner`, which is the same call in run A."""
    tensors_a = {(a.call, a.is_output, a.path_in_call): a for a in pairs.run_a.tensors if not a.is_sum_over_ranks}
    for b in pairs.run_b.tensors:
        a = None if b.call.partner is None else tensors_a.get((b.call.partner, b.is_output, b.path_in_call))
        if a is not None and not b.is_sum_over_ranks and (b.is_output or not _is_compared(pairs, a, b)):
            layout = reshape_layout(a.shape, b.shape) if a.shape == b.shape else None
            pairs.add(TensorPair(a, b, layout, distance=0.0, paired_by="call"))


def guess_layout(pairs: PairSet, a: RunTensor, b: RunTensor) -> Layout | None:
    """Return the layout that two tensors should have, when their values do not show it. None if no layout fits."""
    if a.element_count == b.element_count:
        return reshape_layout(a.shape, b.shape)
    if not (a.has_values and b.has_values):
        return None
    shard, run = (b, pairs.run_b) if b.element_count < a.element_count else (a, pairs.run_a)
    layouts = list_layouts(a.shape, b.shape, ONE_CUT)
    if len(run.ranks) == 1:
        return None
    for layout in reversed(layouts):  # The last axis is the likeliest to be split.
        whole = layout.a if shard is b else layout.b
        (cut,) = whole.cuts
        start = min(cut.length * run.ranks.index(shard.rank), whole.shape[cut.axis] - cut.length)
        if cut.start == start and layout.a.order is None and layout.b.order is None:
            return layout
    return None


def _find_named(run: TensorRun, pattern: str, run_name: str) -> dict[Hashable, _Occurrences]:
    """Return the tensors that a pattern names, keyed by the texts that its wildcards matched.

    The pattern may leave out the leading dotted parts of a name.
    """
    expression = re.escape(pattern).replace(r"\*", r"([^.:]+)")
    for prefix in ("", r".*[./]"):
        by_wildcards: dict[Hashable, list[RunTensor]] = defaultdict(list)
        for tensor in run.tensors:
            if match := re.fullmatch(prefix + expression, tensor.name):
                by_wildcards[match.groups()].append(tensor)
        for tensors in by_wildcards.values():
            if len(names := sorted({tensor.name for tensor in tensors})) > 1:
                raise UsageError(f"--pair: {pattern!r} could mean {names[0]} or {names[1]} in {run_name}")
        if by_wildcards:
            return {key: next(iter(_group_by_name(tensors).values())) for key, tensors in by_wildcards.items()}
    known_names = {tensor.name for tensor in run.tensors}
    raise UsageError(f"--pair: {run_name} has no tensor {pattern!r}{did_you_mean(pattern, known_names)}")


def _group_by_name(tensors: Iterable[RunTensor]) -> dict[Hashable, _Occurrences]:
    groups: dict[Hashable, dict[int, list[RunTensor]]] = defaultdict(lambda: defaultdict(list))
    for tensor in tensors:
        # A built-in op means the same in both runs only if the same line of code calls it.
        # `site` is that `file:line`. The kind "hooks" marks a module's result after its forward hooks have run.
        site = os.path.basename(tensor.call.context.site) if tensor.is_from_framework_op else ""
        key = (tensor.name, site, tensor.is_output, tensor.call_kind == "hooks")
        groups[key][tensor.occurrence_of_name].append(tensor)
    return {name: list(occurrences.values()) for name, occurrences in groups.items()}


def _is_comparable(a: RunTensor, b: RunTensor) -> bool:
    """Return whether two tensors of one name should have equal values. Masks need not, as they have several forms."""
    if a.is_tap or b.is_tap:
        return True
    is_same_function = a.is_output or a.call.context.op == b.call.context.op
    return is_same_function and a.is_float == b.is_float and "mask" not in a.path_in_call


def _is_compared(pairs: PairSet, a: RunTensor, b: RunTensor) -> bool:
    """Return whether the same values have been paired before, under other names."""
    return any(
        pair.a.shape == a.shape and pair.b.shape == b.shape and pair in pairs.involving(a)
        for pair in pairs.involving(b)
    )


def _pair_group(
    pairs: PairSet, matcher: TensorMatcher, group_a: list[RunTensor], group_b: list[RunTensor], paired_by: PairedBy
) -> None:
    """Pair a group of run A with a group of run B: rank by rank, as shards of one tensor, or by their sum."""
    parts_a = [a for a in group_a if not a.is_sum_over_ranks]
    parts_b = [b for b in group_b if not b.is_sum_over_ranks]
    if pairs.run_a.ranks == pairs.run_b.ranks:
        couples = [(a, b) for a in parts_a for b in parts_b if a.rank == b.rank]
    elif len(parts_a) > 1 and len(parts_b) > 1:
        return  # Each run splits the tensor in its own way, so only the values can show which shards belong together.
    elif _differ_without_values(parts_a) or _differ_without_values(parts_b):
        return  # These are shards or terms of a sum, and fingerprints cannot be joined.
    else:
        couples = [(a, b) for a in parts_a for b in parts_b]
    couples = [(a, b) for a, b in couples if not _is_compared(pairs, a, b)]
    matches = [_find_best_match(pairs, matcher, a, b) for a, b in couples]
    if pairs.run_a.ranks != pairs.run_b.ranks and all(matches) and len(matches) > 1:
        found = [match for match in matches if match]
        matches = list(_choose_shards_or_sum(pairs, matcher, found, group_a[-1], group_b[-1]))
    for (a, b), match in zip(couples, matches, strict=False):
        if match is not None:
            pairs.add_match(match, paired_by)
        elif _is_shape_mismatch_a_fault(pairs, a, b):
            pairs.add(TensorPair(a, b, layout=None, distance=UNRELATED_DISTANCE, paired_by=paired_by))


def _differ_without_values(parts: list[RunTensor]) -> bool:
    """Return whether several ranks have different tensors, of which only the fingerprints are known."""
    return len({part.operand.fingerprint.hash for part in parts if part.operand.fingerprint}) > 1


def _is_shape_mismatch_a_fault(pairs: PairSet, a: RunTensor, b: RunTensor) -> bool:
    """Return whether it is a fault that two tensors of one name fit in no layout."""
    may_be_unseen_shard = not (a.has_values and b.has_values) and pairs.run_a.ranks != pairs.run_b.ranks
    return a.is_output and not a.is_from_framework_op and not may_be_unseen_shard


def _choose_shards_or_sum(
    pairs: PairSet, matcher: TensorMatcher, matches: list[TensorMatch], a: RunTensor, b: RunTensor
) -> list[TensorMatch]:
    """Return the given matches, which have one rank each, or only the match of the ranks' sum if that is closer.

    `a` and `b` are the last tensors of their groups, so one of them is that sum if there is one.
    """
    if (a.is_sum_over_ranks or b.is_sum_over_ranks) and a.element_count == b.element_count:
        total = _find_best_match(pairs, matcher, a, b)
        if total is not None and total.distance < min(match.distance for match in matches):
            return [total]
    regions = [match.layout.a if match.layout.a.cuts else match.layout.b for match in matches]
    do_shards_add_up_to_whole = sum(region.size for region in regions) == max(a.element_count, b.element_count)
    if do_shards_add_up_to_whole and any(first.overlaps(second) for first, second in combinations(regions, 2)):
        # Two ranks have the same shard, so one of them is wrong. Compare each with the shard that it should have.
        return [
            matcher.measure(match.a, match.b, guess_layout(pairs, match.a, match.b) or match.layout)
            for match in matches
        ]
    return matches


def _find_best_match(pairs: PairSet, matcher: TensorMatcher, a: RunTensor, b: RunTensor) -> TensorMatch | None:
    """Return the two tensors in the layout that their values show, or else in the usual one. None if none fits."""
    usual_layout = guess_layout(pairs, a, b)
    matches = [] if usual_layout is None else [matcher.measure(a, b, usual_layout)]
    for cut_count in [NO_CUT] if a.element_count == b.element_count else ALL_CUT_COUNTS:
        if any(match.distance < _CLEARLY_ALIKE for match in matches):
            break
        matches += matcher.find_matches([a], b, cut_count)
    return min(matches, key=lambda match: match.distance, default=None)
