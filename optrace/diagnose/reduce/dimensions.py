"""Shrinking all the sizes of a failing case, and saying which sizes the failure needs.

Sizes shrink in *ties*: sets of equal sizes that have to change together, such as the inner dimensions of a matrix
product. A tie is *free* if the op's trusted reference accepts a change of that tie alone, and *bound* if not. A bound
tie may still shrink together with *dependent sizes*, which are not equal to it.

`state.simplest_failing` is the smallest version of the case so far that still fails in the same way. A `TieShrinker`
tries shorter lengths for one tie, and updates `state.simplest_failing`.
"""

from optrace.diagnose.reduce.shrink import TieShrinker, likely_lengths_below
from optrace.diagnose.reduce.state import ReductionState
from optrace.diagnose.variants.sizes import TensorAxis
from optrace.diagnose.variants.ties import (
    TiedSizes,
    can_change_alone,
    find_ties_with_dependent_sizes,
    group_equal_sizes,
    split_into_ties,
)


def shrink_equal_sizes_together(state: ReductionState) -> list[TiedSizes]:
    """Shrink each group of equal sizes as one tie, and return those ties.

    This comes first, because finding out which sizes are really tied is much cheaper in a small case.
    """
    ties = [TiedSizes(group) for group in group_equal_sizes(state.simplest_failing)]
    for tie in ties:
        if can_change_alone(tie, state.simplest_failing, state.is_accepted_by_reference):
            TieShrinker(tie, state).shrink_quickly()
    return ties


def shrink_sizes(state: ReductionState, known_ties: list[TiedSizes]) -> list[TiedSizes]:
    """Split the known ties and shrink their parts, until nothing shrinks any more. Return the final ties."""
    while True:
        before = state.simplest_failing
        free, bound = _split_ties(state, known_ties)
        _shrink_each(state, free)
        shrunk = list(free)
        if state.simplest_failing is before and state.has_reference:
            shrunk += _shrink_with_dependent_sizes(state, bound, bound + free)
        if state.simplest_failing is before:
            shrunk_sizes = {size for tie in shrunk for size in tie.equal_sizes}
            return shrunk + [tie for tie in bound if tie.equal_sizes[0] not in shrunk_sizes]
        known_ties = free + bound


def _split_ties(state: ReductionState, ties: list[TiedSizes]) -> tuple[list[TiedSizes], list[TiedSizes]]:
    """Return the smallest ties within these: first those that can change alone, and then those that cannot."""
    variant, is_valid = state.simplest_failing, state.is_accepted_by_reference
    free, bound = [], []
    for tie in ties:
        for group in group_equal_sizes(variant, among=tie.equal_sizes):
            # Without a reference, nothing can say that equal sizes may differ.
            parts = split_into_ties(group, variant, is_valid) if state.has_reference else [TiedSizes(group)]
            for part in parts:
                # No group is found if the sizes are now 1, or if the reference may ignore all of them.
                if group_equal_sizes(variant, among=part.equal_sizes) and can_change_alone(part, variant, is_valid):
                    free.append(part)
                else:
                    bound.append(part)
    return free, bound


def _shrink_with_dependent_sizes(
    state: ReductionState, bound: list[TiedSizes], all_ties: list[TiedSizes]
) -> list[TiedSizes]:
    """Shrink each bound tie together with its dependent sizes, if any can be found. Return the resulting ties."""
    other_groups = [tie.equal_sizes for tie in all_ties]
    groups = [group for tie in bound for group in group_equal_sizes(state.simplest_failing, tie.equal_sizes)]
    found = []
    for group in groups:
        ties = find_ties_with_dependent_sizes(
            group, other_groups, state.simplest_failing, state.is_accepted_by_reference
        )
        _shrink_each(state, ties)
        found += ties
    return found


def _shrink_each(state: ReductionState, ties: list[TiedSizes]) -> None:
    for tie in ties:
        TieShrinker(tie, state).shrink_quickly()
    for tie in ties:
        TieShrinker(tie, state).shrink_thoroughly()


def describe_needed_size(state: ReductionState, tie: TiedSizes) -> str | None:
    """Return a text that says how large the failure needs this tie to be, or None if the op allows nothing smaller."""
    axes = [size for size in tie.equal_sizes if isinstance(size, TensorAxis)]
    if not (
        axes
        and can_change_alone(tie, state.simplest_failing, state.is_accepted_by_reference)
        and _is_any_shorter_valid(state, tie)
    ):
        return None
    first, *others = axes
    need = f"needs dim {first.dim} of at least {tie.length_in(state.simplest_failing):,} in {first.tensor}"
    if others:
        need += f" (tied to {', '.join(f'dim {axis.dim} of {axis.tensor}' for axis in others)})"
    return need


def _is_any_shorter_valid(state: ReductionState, tie: TiedSizes) -> bool:
    """Return whether the reference accepts the case with this tie at some shorter length."""
    size = tie.length_in(state.simplest_failing)
    for length in reversed(likely_lengths_below(size)):
        positions = (range(length),)
        shorter = tie.resize(state.simplest_failing, positions)
        # `with_indices_renumbered` renumbers any index tensors, so that they still point into the shorter axis.
        if shorter and state.is_accepted_by_reference(shorter.with_indices_renumbered(size, positions)):
            return True
    return False
