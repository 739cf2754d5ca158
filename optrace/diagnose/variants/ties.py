"""Finding ties: sets of sizes that have to change together, such as the inner dimensions of a matrix product.

A *size* is the length of one axis of a tensor, or the value of one integer argument. A tie's *length* is the common
value of its equal sizes. A *variant* is a copy of a case with other sizes. `KeptRanges` are the ranges of positions
along an axis that are kept when it is resized.

Nothing here knows an op's rules for shapes. To test a guess at a tie, the op's trusted reference is run with just those
sizes changed. A size of 1 is never tried. A reference would broadcast it where the kernel need not, and the kernel
would then fail only because of our change.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import chain, combinations, islice
from typing import NamedTuple, TypeAlias

from optrace.diagnose.variants.sizes import LARGEST_AXIS_OR_MODE, SizeLocation, TensorAxis
from optrace.diagnose.variants.variant import KeptRanges, Variant, count_positions

# Up to this many equal sizes, the limit on guesses leaves room to try every subset.
_MOST_SIZES_TRIED_IN_FULL = 7
_MOST_GUESSES = 130
_MOST_PROPORTIONAL_GUESSES = 20

EqualSizes: TypeAlias = tuple[SizeLocation, ...]
IsValid: TypeAlias = Callable[[Variant], bool]  # returns whether the reference accepts the variant


class TiedSizes(NamedTuple):
    """A tie: equal sizes that change together.

    `dependent_sizes` are unequal sizes that have to change too. Each has a rate: the number of elements that it gains
    for each element that the equal sizes gain.
    """

    equal_sizes: EqualSizes
    dependent_sizes: tuple[SizeLocation, ...] = ()
    rates: tuple[Fraction, ...] = ()

    def length_in(self, variant: Variant) -> int:
        return variant.sizes[self.equal_sizes[0]]

    def resize(self, variant: Variant, positions: KeptRanges, smallest_dependent: int = 1) -> Variant | None:
        """Return the variant in which the equal sizes keep just these positions, and the dependent sizes follow.

        Return None if a dependent size would not be a whole number, or would be below `smallest_dependent`.
        """
        sizes = self.sizes_at(count_positions(positions), variant.sizes, smallest_dependent)
        if sizes is None:
            return None
        changes = dict.fromkeys(self.equal_sizes, positions)
        for dependent, rate in zip(self.dependent_sizes, self.rates, strict=True):
            start = int(positions[0].start * rate)
            changes[dependent] = _positions_from(start, sizes[dependent], variant.sizes[dependent])
        return variant.resize(changes)

    def sizes_at(
        self, length: int, sizes: Mapping[SizeLocation, int], smallest_dependent: int = 1
    ) -> dict[SizeLocation, int] | None:
        """Return `sizes` with the tie at this length, or None if a dependent size would be too small or not whole."""
        if len({sizes[size] for size in self.equal_sizes}) > 1:
            return None  # Since this tie was found, one of its sizes has changed as part of another tie.
        new_sizes = {**sizes, **dict.fromkeys(self.equal_sizes, length)}
        elements_gained = length - sizes[self.equal_sizes[0]]
        for dependent, rate in zip(self.dependent_sizes, self.rates, strict=True):
            new_size = sizes[dependent] + elements_gained * rate
            if new_size.denominator != 1 or new_size < smallest_dependent:
                return None
            new_sizes[dependent] = int(new_size)
        return new_sizes


def _positions_from(start: int, new_size: int, old_size: int) -> KeptRanges:
    """Return `new_size` positions that begin as near to `start` as they can."""
    if new_size > old_size:
        return _first_positions(new_size, old_size)
    start = min(start, old_size - new_size)
    return (range(start, start + new_size),)


def _first_positions(new_size: int, old_size: int) -> KeptRanges:
    """Return the first `new_size` positions. If the axis has too few, it is repeated."""
    repeats, remainder = divmod(new_size, old_size)
    return (range(old_size),) * repeats + (range(remainder),)


def group_equal_sizes(variant: Variant, among: Iterable[SizeLocation] | None = None) -> list[EqualSizes]:
    """Return the groups of equal sizes above 1, largest first. With `among`, only those sizes are grouped.

    A group is left out unless it has an axis that the reference is sure to use.
    """
    if among is None:
        sizes = variant.sizes.items()
        # An integer up to `LARGEST_AXIS_OR_MODE` is more likely a setting, such as an axis, than a size.
        among = (size for size, value in sizes if isinstance(size, TensorAxis) or value > LARGEST_AXIS_OR_MODE)
    by_value: dict[int, list[SizeLocation]] = defaultdict(list)
    for size in among:
        by_value[variant.sizes[size]].append(size)
    groups = (tuple(by_value[value]) for value in sorted(by_value, reverse=True) if value > 1)
    return [group for group in groups if _has_axis_that_reference_uses(group, variant)]


def _has_axis_that_reference_uses(sizes: Iterable[SizeLocation], variant: Variant) -> bool:
    """Return whether any of the sizes is an axis of a tensor that is not a scratch buffer.

    A reference may well ignore an integer argument or a scratch buffer, although the kernel depends on it.
    """
    return any(isinstance(size, TensorAxis) and variant.layouts[size.tensor].role != "scratch" for size in sizes)


def can_change_alone(tie: TiedSizes, variant: Variant, is_valid: IsValid, thorough: bool = True) -> bool:
    """Return whether the reference accepts a change of this tie's sizes, with all other sizes as they are."""
    size = tie.length_in(variant)
    for new_size in _sizes_to_try(size, thorough):
        positions = _first_positions(new_size, size)
        resized = tie.resize(variant, positions, smallest_dependent=2)
        if resized is None:
            continue
        # `with_indices_renumbered` renumbers any index tensors, so that they still point into the shorter axis.
        if is_valid(resized.with_indices_renumbered(size, positions) if new_size < size else resized):
            return True
    return False


def _sizes_to_try(size: int, thorough: bool) -> list[int]:
    """Return the new sizes with which to test whether a size can change.

    A divisor comes first, since it is the likeliest to remain a multiple of whatever the op requires. Without
    `thorough`, only that one size is returned.
    """
    factor = next((prime for prime in (2, 3, 5, 7) if size % prime == 0 and size > prime), 2)
    sizes = [2 * size if size <= 3 else size // factor]
    if thorough and size > 2:
        sizes.append(size - 1)
        if size <= 8:
            sizes.append(2 * size)
    return list(dict.fromkeys(sizes))


def split_into_ties(equal_sizes: EqualSizes, variant: Variant, is_valid: IsValid) -> list[TiedSizes]:
    """Split equal sizes into ties. Some may be equal only by chance, as in a product of square matrices."""
    maybe_ignored = [size for size in equal_sizes if not _has_axis_that_reference_uses([size], variant)]
    is_one_ignored = any(can_change_alone(TiedSizes((size,)), variant, is_valid) for size in maybe_ignored)
    if is_one_ignored and can_change_alone(TiedSizes(equal_sizes), variant, is_valid):
        return [TiedSizes(equal_sizes)]  # The reference cannot tell which axis the ignored size belongs to.
    ties = []
    remaining = set(equal_sizes)
    for subset in islice(_proper_subsets(equal_sizes, variant), _MOST_GUESSES):
        if set(subset) < remaining and can_change_alone(TiedSizes(subset), variant, is_valid):
            ties.append(TiedSizes(subset))
            remaining -= set(subset)
    return [*ties, TiedSizes(tuple(size for size in equal_sizes if size in remaining))]


def _proper_subsets(equal_sizes: EqualSizes, variant: Variant) -> Iterator[EqualSizes]:
    """Yield the subsets that may be ties, smallest first.

    If there are too many to try, the sets of axes that broadcasting lines up come before all others.
    """
    by_axis_from_end: dict[int, list[SizeLocation]] = defaultdict(list)
    if len(equal_sizes) > _MOST_SIZES_TRIED_IN_FULL:
        for size in equal_sizes:
            if isinstance(size, TensorAxis):
                by_axis_from_end[size.dim - len(variant.shapes[size.tensor])].append(size)
    lined_up = map(tuple, by_axis_from_end.values())
    all_subsets = chain.from_iterable(combinations(equal_sizes, count) for count in range(1, len(equal_sizes)))
    return (subset for subset in chain(lined_up, all_subsets) if _has_axis_that_reference_uses(subset, variant))


def find_ties_with_dependent_sizes(
    equal_sizes: EqualSizes, other_groups: Sequence[EqualSizes], variant: Variant, is_valid: IsValid
) -> list[TiedSizes]:
    """Return ties for sizes that can change only if an unequal size changes too.

    Examples are the input of a convolution and its `out=`, or a width and its number of heads.
    """
    ties = []
    remaining = set(equal_sizes)
    for tie in islice(_guess_dependents(equal_sizes, other_groups, variant), _MOST_GUESSES):
        if set(tie.equal_sizes) <= remaining and can_change_alone(tie, variant, is_valid, thorough=False):
            ties.append(tie)
            remaining -= set(tie.equal_sizes)
    return ties


def _guess_dependents(
    equal_sizes: EqualSizes, other_groups: Sequence[EqualSizes], variant: Variant
) -> Iterator[TiedSizes]:
    """Yield possible ties that have some of `equal_sizes`, and that have other sizes as their dependent sizes."""
    if len(equal_sizes) <= 3:
        subset_guesses = [*_proper_subsets(equal_sizes, variant), equal_sizes]
    else:
        subset_guesses = [equal_sizes, *((size,) for size in equal_sizes)]
    dependent_guesses = [group for group in other_groups if group != equal_sizes]
    dependent_guesses += [(size,) for size, value in variant.sizes.items() if value > 1 and size not in equal_sizes]
    for dependent_sizes in dict.fromkeys(dependent_guesses):
        for subset in subset_guesses:
            for rate in _guess_rates(variant.sizes[subset[0]], variant.sizes[dependent_sizes[0]]):
                yield TiedSizes(subset, dependent_sizes, (rate,) * len(dependent_sizes))


def guess_proportional_ties(groups: Sequence[EqualSizes], variant: Variant) -> Iterator[TiedSizes]:
    """Yield possible ties in which three or more groups of equal sizes keep their ratios.

    An example is the width of an input, of weights that are packed in pairs, and of their scales.
    """
    subsets = chain.from_iterable(combinations(groups, count) for count in range(3, len(groups) + 1))
    for first_group, *others in islice(subsets, _MOST_PROPORTIONAL_GUESSES):
        dependent_sizes = tuple(chain.from_iterable(others))
        rates = (Fraction(variant.sizes[dependent], variant.sizes[first_group[0]]) for dependent in dependent_sizes)
        yield TiedSizes(first_group, dependent_sizes, tuple(rates))


def _guess_rates(length: int, dependent_size: int) -> list[Fraction]:
    """Return guesses at how many elements a dependent size gains for each element that the tie's length gains.

    One of the two may be a multiple of the other, may differ from it by a constant, or may be nearly a multiple.
    """
    rates = []
    if dependent_size % length == 0 or length % dependent_size == 0:
        rates.append(Fraction(dependent_size, length))
    rates += [Fraction(1), Fraction(max(1, round(dependent_size / length)))]
    return list(dict.fromkeys(rates))
