"""Pairing the taps of masks and constants. A *tap* is a value that the program recorded with `optrace.tap`.

A tensor with only one or two different values is called a *constant* here. Such tensors are often similar by chance, so
the search by values passes over them. A tapped constant is paired with a constant of the other run that is equal: as it
is, broadcast, without its padding, or as the same mask in another form. The forms are *flag masks*, of true and false,
and *additive masks*, of 0 and -Inf.

A pair's *layout* has the *region* of each tensor that is compared, and each *cut* of a region narrows one axis to a
range. A *step* is one turn of the program's main loop. A *fingerprint* is the few numbers that `--stats` logs in place
of a tensor's values.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

import numpy as np

from optrace.diagnose.pairing.layouts import (
    NO_CUT,
    Cut,
    Layout,
    Region,
    Shape,
    list_layouts,
    reshape_layout,
    sizes_above_one,
)
from optrace.diagnose.pairing.likeness import UNRELATED_DISTANCE, TensorValues, shows_at_most_two_values
from optrace.diagnose.pairing.masks import (
    FlagMeaning,
    has_at_most_two_values,
    has_one_value,
    is_additive_mask,
    is_flag_mask,
)
from optrace.diagnose.pairing.pairs import PairedBy, PairSet, TensorPair
from optrace.diagnose.pairing.tensor_runs import TensorRun
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.model.dtypes import DTYPES

_NEARBY_CONSTANTS = 64  # Only this many constants before and after a tap's step are tried, to keep the time linear.


def find_pairs_of_constants(pairs: PairSet, values: TensorValues) -> list[TensorPair]:
    """Return pairs for the tapped constants, and set `is_paired_as_constant` on their tensors.

    The returned pairs are not in `pairs`. If two constants are already there because of their names, and prove to be
    equal in some layout or form, their old pair is removed, and a corrected one is returned.
    """
    search = _ConstantSearch(pairs, values)
    search.correct_named_pairs()
    taps_a = search.list_unpaired_taps(pairs.run_a)
    taps_b = search.list_unpaired_taps(pairs.run_b)
    if len(taps_a) == len(taps_b):  # Both runs probably tap the same constants in the same order.
        for a, b in zip(taps_a, taps_b, strict=True):
            search.pair_first_equal([(a, b)])
    # A tap most likely stands for another tap. Only the taps that are then left are sought among the other tensors.
    for b in _unpaired(taps_b):
        search.pair_first_equal((a, b) for a in _unpaired(_near_step_of(b, taps_a)))
    search.pair_with_any_constant(_unpaired(taps_a), _unpaired(taps_b))
    search.pair_unequal_taps(_unpaired(taps_a), _unpaired(taps_b))
    return search.new_pairs


class _ConstantSearch:
    """Collects the pairs of constants in `new_pairs`."""

    def __init__(self, pairs: PairSet, values: TensorValues) -> None:
        self.new_pairs: list[TensorPair] = []
        self._pairs = pairs
        self._values = values

    def list_unpaired_taps(self, run: TensorRun) -> list[RunTensor]:
        taps = [tensor for tensor in run.tensors if tensor.is_tap and not self._pairs.involving(tensor)]
        return _unpaired(self._keep_constants(taps))

    def correct_named_pairs(self) -> None:
        """Replace each pair of constants that was made by name, if the two are equal in some layout or form."""
        for pair in self._pairs.in_order_of_a():
            has_named_tap = pair.paired_by in ("name", "option") and (pair.a.is_tap or pair.b.is_tap)
            if not (has_named_tap and self._is_constant(pair.b) and self._is_constant(pair.a)):
                continue
            equal_pair = self._find_equal_pair(pair.a, pair.b, pair.paired_by)
            if equal_pair is not None:
                self._pairs.remove(pair)
                self._add(equal_pair)

    def pair_first_equal(self, couples: Iterable[tuple[RunTensor, RunTensor]]) -> None:
        """Pair the first of these couples, each a constant of A and one of B, whose constants are equal."""
        for a, b in couples:
            pair = self._find_equal_pair(a, b, "values")
            if pair is not None:
                self._add(pair)
                return

    def pair_with_any_constant(self, taps_a: list[RunTensor], taps_b: list[RunTensor]) -> None:
        """Pair each tap with an equal constant of the other run, such as a module's argument or an earlier tap."""
        if taps_b:
            constants_a = self._keep_constants(self._pairs.run_a.unrepeated_tensors)
            for b in taps_b:
                self.pair_first_equal((a, b) for a in _near_step_of(b, constants_a))
        if taps_a:
            constants_b = self._keep_constants(self._pairs.run_b.unrepeated_tensors)
            for a in _unpaired(taps_a):
                self.pair_first_equal((a, b) for b in _near_step_of(a, constants_b))

    def pair_unequal_taps(self, taps_a: list[RunTensor], taps_b: list[RunTensor]) -> None:
        """Pair the taps that are left, though they differ, if both runs have the same shapes in the same order."""
        if [sizes_above_one(a.shape) for a in taps_a] != [sizes_above_one(b.shape) for b in taps_b]:
            return
        for a, b in zip(taps_a, taps_b, strict=True):
            layout = reshape_layout(a.shape, b.shape)
            flag_meaning = self._list_flag_meanings(a, b)[-1]  # Masks are compared as masks if that is possible.
            self._add(
                TensorPair(a, b, layout, distance=UNRELATED_DISTANCE, paired_by="place", flag_meaning=flag_meaning)
            )

    def _add(self, pair: TensorPair) -> None:
        self.new_pairs.append(pair)
        pair.a.is_paired_as_constant = True
        pair.b.is_paired_as_constant = True

    def _keep_constants(self, tensors: list[RunTensor]) -> list[RunTensor]:
        """Return the constants among the tensors, in the order of their steps."""
        return sorted(filter(self._is_constant, tensors), key=lambda tensor: tensor.call.step)

    def _is_constant(self, tensor: RunTensor) -> bool:
        if tensor.is_sum_over_ranks:
            return False
        if tensor.has_values:
            # A tensor of one or two elements always has at most two values. It counts only if it looks like a mask.
            values = self._values.read(tensor)
            is_tiny_result = values.size <= 2 and not (is_flag_mask(values) or is_additive_mask(values))
            return has_at_most_two_values(values) and not is_tiny_result
        fingerprint = self._values.fingerprint(tensor)
        return fingerprint is not None and shows_at_most_two_values(fingerprint, tensor.element_count)

    def _find_equal_pair(self, a: RunTensor, b: RunTensor, paired_by: PairedBy) -> TensorPair | None:
        """Return two constants as a pair, in the layout and form that make them equal. Return None if none do."""
        if not (a.has_values and b.has_values):
            if not self._have_equal_fingerprints(a, b):
                return None
            return TensorPair(a, b, reshape_layout(a.shape, b.shape), distance=0.0, paired_by=paired_by)
        # If cuts and broadcasts were allowed, any two tensors that are filled with the same value would be equal.
        has_each_one_value = has_one_value(self._values.read(a)) and has_one_value(self._values.read(b))
        is_named = paired_by != "values"
        layouts = list(_list_layouts_of_constants(a.shape, b.shape, may_resize=is_named or not has_each_one_value))
        if is_named and sizes_above_one(a.shape) == sizes_above_one(b.shape):
            layouts = layouts[:1]  # This is the plain reshape. A square mask that is transposed masks other places.
        for layout in layouts:
            for flag_meaning in self._list_flag_meanings(a, b):
                pair = TensorPair(a, b, layout, distance=0.0, paired_by=paired_by, flag_meaning=flag_meaning)
                if self._has_equal_values(pair):
                    return pair
        return None

    def _have_equal_fingerprints(self, a: RunTensor, b: RunTensor) -> bool:
        fingerprint_a = self._values.fingerprint(a)
        fingerprint_b = self._values.fingerprint(b)
        if fingerprint_a is None or fingerprint_b is None or a.element_count != b.element_count:
            return False
        return fingerprint_a.distance_to(fingerprint_b) <= DTYPES["float32"].eps * fingerprint_a.projected_norm

    def _has_equal_values(self, pair: TensorPair) -> bool:
        """Return whether the compared values are equal, apart from their rounding to each run's dtype."""
        a, b = (values.astype(np.float64) for values in pair.read_aligned(self._values))
        eps = max(DTYPES[pair.a.dtype].eps, DTYPES[pair.b.dtype].eps)
        return bool(np.allclose(a, b, rtol=eps, atol=0, equal_nan=True))

    def _list_flag_meanings(self, a: RunTensor, b: RunTensor) -> list[FlagMeaning | None]:
        """Return the ways in which two constants may be compared.

        None compares the values as they are. The other ways turn both into flag masks, in which true says that a place
        "counts", or that it "is masked".
        """
        if not (a.has_values and b.has_values):
            return [None]
        masks = [self._values.read(a), self._values.read(b)]
        if not all(is_flag_mask(mask) or is_additive_mask(mask) for mask in masks):
            return [None]
        if any(is_additive_mask(mask) and mask.any() for mask in masks):
            return [None, "is masked", "counts"]
        # An additive mask that masks nothing is all zeros. Only a boolean tensor shows that they are meant as a mask.
        return [None, "counts"] if (a.dtype == "bool") != (b.dtype == "bool") else [None]


def _unpaired(constants: list[RunTensor]) -> list[RunTensor]:
    return [tensor for tensor in constants if not tensor.is_paired_as_constant]


def _near_step_of(tap: RunTensor, constants: list[RunTensor]) -> list[RunTensor]:
    """Return the first constants from the tap's step on, and then some earlier ones. `constants` is sorted by step."""
    start = bisect_left(constants, tap.call.step, key=lambda tensor: tensor.call.step)
    return constants[start : start + _NEARBY_CONSTANTS] + constants[max(start - _NEARBY_CONSTANTS, 0) : start][::-1]


def _list_layouts_of_constants(shape_a: Shape, shape_b: Shape, may_resize: bool) -> Iterator[Layout]:
    """Yield the reshapes and transposes of two shapes. If `may_resize`, go on to a broadcast and to padding."""
    whole_layouts = list_layouts(shape_a, shape_b, NO_CUT)
    yield from whole_layouts
    if whole_layouts or not may_resize:
        return
    if _can_broadcast(shape_a, shape_b) or _can_broadcast(shape_b, shape_a):
        yield reshape_layout(shape_a, shape_b)
    yield from (Layout(Region(shape_a), unpadded) for unpadded in _list_unpadded_regions(shape_b, shape_a))
    yield from (Layout(unpadded, Region(shape_b)) for unpadded in _list_unpadded_regions(shape_a, shape_b))


def _can_broadcast(small: Shape, large: Shape) -> bool:
    """Return whether repeating a tensor of several values and of the small shape can give the large shape."""
    size_pairs = zip(reversed(small), reversed(large), strict=False)
    do_last_axes_fit = all(small_size in (1, large_size) for small_size, large_size in size_pairs)
    return bool(sizes_above_one(small)) and do_last_axes_fit and not sizes_above_one(small[: -len(large)])


def _list_unpadded_regions(padded: Shape, other: Shape) -> list[Region]:
    """Return the regions of a padded tensor that fit the `other` shape: at the start of all axes, and at their end."""
    axes = [axis for axis, size in enumerate(padded) if size > 1]
    lengths = sizes_above_one(other)
    if len(axes) != len(lengths) or any(padded[axis] < length for axis, length in zip(axes, lengths, strict=True)):
        return []
    at_start = [Cut(axis, 0, length) for axis, length in zip(axes, lengths, strict=True) if length < padded[axis]]
    at_end = [cut._replace(start=padded[cut.axis] - cut.length) for cut in at_start]
    return [Region(padded, tuple(at_start)), Region(padded, tuple(at_end))]
