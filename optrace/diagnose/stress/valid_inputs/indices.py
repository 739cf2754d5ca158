"""Drawing valid values for an integer input that may hold indices, lengths or offsets.

Values are valid if they keep the properties of the recorded ones on which the op may rely, such as being sorted. A
*variant* is a copy of a recorded call with other sizes, layouts or values.

A `SizeProduct` is one of the call's sizes, or the product of a few. A *bound* is such a product that the integers stay
within. *Offsets* and *counts* split such a product, the *total*, into segments: offsets ascend to it, and counts add up
to it. *Padding* is a negative integer that stands for "no element".
"""

import math
from typing import Literal, TypeAlias

import numpy as np
from numpy.random import Generator

from optrace.diagnose.stress.valid_inputs.bounds import SizeProduct, bounds_on
from optrace.diagnose.stress.valid_inputs.evidence import EvidenceOfAllCalls, are_permutations, is_distinct
from optrace.diagnose.variants.sizes import TensorAxis
from optrace.diagnose.variants.variant import Variant
from optrace.model.distributions import Uniform
from optrace.model.elements import Array

# How integers are drawn: evenly, from a few values, from the ends of their range, or with padding among them.
IndexStyle: TypeAlias = Literal["uniform", "repeated", "lowest", "highest", "both ends", "padding"]


_SHARE_OF_PADDING = 0.4


def may_be_indices(values: Array) -> bool:
    """Return whether integers may be indices: they have at least 32 bits, and at most one negative value among them."""
    return values.itemsize >= 4 and np.unique(values[values < 0]).size <= 1


class ValidIndices:
    """Draws new values for one input of indices, lengths or offsets, and tells whether given values are valid.

    `products` are the possible bounds. `evidence` tells what all the op's recorded calls have in common.
    """

    def __init__(self, name: str, recorded: Variant, products: list[SizeProduct], evidence: EvidenceOfAllCalls) -> None:
        self.name = name
        values = np.atleast_1d(recorded.values[name]).astype(np.int64)
        present = values[values >= 0]
        self._dtype = recorded.values[name].dtype
        # The case may declare a range for the input, as a `Uniform` distribution.
        self._distribution = recorded.layouts[name].distribution
        self.highest = int(present.max(initial=0))
        self._lowest = int(present.min(initial=1))  # It is 1 if no integer is 0, as with lengths.
        self.padding_index = int(values.min(initial=0))  # It is 0 if the input has no padding.
        self.padding_share = float((values < 0).mean()) if values.size else 0.0

        # There is a bound for each size, or product of sizes, that the recorded integers fit in.
        self.bounds = bounds_on(self.highest, products, recorded)
        self.is_bound_confirmed = False  # The reference has shown that the integers are indices, and into what.
        # Labels use every value of a range.
        self._may_be_labels = np.unique(present).size > self.highest - self._lowest

        self.is_sorted = (
            values.shape[-1] > 1 and self.padding_index == 0 and _is_sorted(values) and bool(np.ptp(values))
        )
        self._starts_at_zero = self.is_sorted and not values[..., 0].any()
        self.was_recorded_distinct = is_distinct(values)
        self._has_distinct_rows = values.ndim > 1 and not self.was_recorded_distinct and _has_distinct_rows(values)
        self._is_whole_permutation = evidence.is_permutation(name)
        # The input is a permutation as a whole, or each of its rows is one.
        self.is_permutation = self._is_whole_permutation or evidence.has_permuted_rows(name)
        # If the integers are offsets or counts, these are the products that may be their total.
        self.segmented_sizes = [] if self.is_permutation else self._find_totals(values, recorded, products)
        self.are_offsets = bool(self.segmented_sizes) and self._starts_at_zero
        self.may_repeat = self.are_offsets  # The op has one right answer even if the integers repeat.
        # The recorded calls show that the op's callers avoid repeats.
        self.never_repeats = self.is_permutation or (not self.are_offsets and evidence.never_repeats(name))
        # These are the sizes that equal a permutation's length. It may be a permutation of any of them.
        self._permuted_sizes = [
            bound.product for bound in self.bounds if bound.product.value_in(recorded.sizes) == self.highest + 1
        ]

    def _find_totals(self, values: Array, recorded: Variant, products: list[SizeProduct]) -> list[SizeProduct]:
        """Return the products that equal the last offset, or the sum of the counts."""
        if values.ndim > 1 or values.size < 2 or self.padding_index < 0 or self.highest < 2:
            return []
        candidates = [product for product in products if TensorAxis(self.name, 0) not in product.factors]
        total = self.highest if self._starts_at_zero else int(values.sum())
        matching = [product for product in candidates if product.value_in(recorded.sizes) == total]
        single_sizes = [product for product in matching if len(product.factors) == 1]
        return single_sizes or (matching if self._starts_at_zero else [])

    def allow_any_repeats(self) -> None:
        """Let the integers repeat, also within a row, even if every recorded call had a permutation."""
        self.may_repeat = True
        self.never_repeats = False
        self.is_permutation = False
        self._has_distinct_rows = False

    def largest_in(self, variant: Variant) -> int:
        """Return the largest integer that this input may hold in the variant. It is negative if no integer is valid."""
        within_bounds = min((bound.largest_in(variant.sizes) for bound in self.bounds), default=self.highest)
        if isinstance(self._distribution, Uniform):
            within_bounds = min(within_bounds, math.ceil(self._distribution.high) - 1)
        if self.is_bound_confirmed:
            return within_bounds
        # The true bound may be a constant in the op's code, so the largest recorded integer is at most doubled.
        return min(within_bounds, self.highest if self._may_be_labels else 2 * self.highest)

    def draw(self, variant: Variant, generator: Generator, style: IndexStyle, may_repeat: bool) -> Array | None:
        """Return integers for the variant's shape and sizes, or None if there are no valid ones."""
        shape = variant.shapes[self.name]
        if self.is_permutation:
            values = self._draw_permutations(variant, generator)
        elif self.segmented_sizes:
            values = self._draw_segments(variant, generator, style)
        elif 0 in shape:
            values = np.zeros(shape, np.int64)
        else:
            values = self._draw_indices(shape or (1,), self.largest_in(variant), generator, style, may_repeat)
        return None if values is None else values.reshape(shape).astype(self._dtype)

    def are_valid_in(self, variant: Variant) -> bool:
        """Return whether this input's integers in the variant are valid."""
        values = np.atleast_1d(variant.values[self.name]).astype(np.int64)
        if self.is_permutation:
            rows = values.reshape(-1) if self._is_whole_permutation else values
            return self._can_permute(rows.shape[-1], variant) and are_permutations(rows)
        if self.are_offsets:
            return bool(values.size and values[0] == 0 and values[-1] == self._total_in(variant))
        if self.segmented_sizes:
            return bool(values.sum() == self._total_in(variant))
        if not values.size:
            return True
        is_in_range = values.max() <= self.largest_in(variant)
        is_in_order = not self.is_sorted or _is_sorted(values)
        starts_rightly = not (self._starts_at_zero and values[..., 0].any())
        repeats_rightly = self.may_repeat or not self.was_recorded_distinct or is_distinct(values)
        has_right_rows = not self._has_distinct_rows or _has_distinct_rows(values)
        return bool(is_in_range and is_in_order and starts_rightly and repeats_rightly and has_right_rows)

    def _total_in(self, variant: Variant) -> int | None:
        """Return the total. If several sizes may be the total, and they differ in this variant, return None."""
        segmented_sizes = {product.value_in(variant.sizes) for product in self.segmented_sizes}
        return segmented_sizes.pop() if len(segmented_sizes) == 1 else None

    def _can_permute(self, length: int, variant: Variant) -> bool:
        """Return whether a permutation of this length covers exactly the sizes that the recorded one did."""
        return all(product.value_in(variant.sizes) == length for product in self._permuted_sizes)

    def _draw_permutations(self, variant: Variant, generator: Generator) -> Array | None:
        shape = variant.shapes[self.name]
        if self._is_whole_permutation:
            shape = (math.prod(shape),)
        if not self._can_permute(shape[-1], variant):
            return None
        return generator.random(shape).argsort()

    def _draw_segments(self, variant: Variant, generator: Generator, style: IndexStyle) -> Array | None:
        """Return offsets or counts that split the total. Only the style "uniform" avoids empty segments."""
        (length,) = variant.shapes[self.name]
        segment_count = length - 1 if self.are_offsets else length
        total = self._total_in(variant)
        if total is None or segment_count < 1:
            return None
        if style == "uniform" and total >= segment_count:
            boundaries = 1 + generator.choice(total - 1, segment_count - 1, replace=False)
        else:
            boundaries = _draw_in_style((segment_count - 1,), 0, total, generator, style)
        offsets = np.concatenate([[0], np.sort(boundaries), [total]]).astype(np.int64)
        return offsets if self.are_offsets else np.diff(offsets)

    def _draw_indices(
        self, shape: tuple[int, ...], largest: int, generator: Generator, style: IndexStyle, may_repeat: bool
    ) -> Array | None:
        starts_at_zero = self.is_bound_confirmed or style in ("lowest", "both ends")
        lowest = 0 if starts_at_zero else min(self._lowest, 1)
        if isinstance(self._distribution, Uniform):
            lowest = max(lowest, math.ceil(self._distribution.low))
        choices = largest + 1 - lowest
        must_differ = self.was_recorded_distinct and not may_repeat
        if choices < 1 or (must_differ and choices < math.prod(shape)):
            return None
        if not may_repeat and choices >= math.prod(shape):
            values = lowest + _draw_distinct(math.prod(shape), choices, generator, style).reshape(shape)
        elif self._has_distinct_rows:
            if choices < shape[-1]:
                return None
            values = lowest + _draw_distinct_rows(shape, choices, generator, style)
        else:
            values = _draw_in_style(shape, lowest, largest, generator, style)
        return self._with_order_and_padding(values, generator, style)

    def _with_order_and_padding(self, values: Array, generator: Generator, style: IndexStyle) -> Array:
        if self.is_sorted:
            values = np.sort(values)
        if self._starts_at_zero:
            values[..., 0] = 0
        if self.padding_index:
            share = _SHARE_OF_PADDING if style == "padding" else min(self.padding_share, _SHARE_OF_PADDING)
            values[generator.random(values.shape) < share] = self.padding_index
        return values


def _draw_in_style(shape: tuple[int, ...], lowest: int, highest: int, generator: Generator, style: IndexStyle) -> Array:
    """Return integers from `lowest` to `highest`, both included, which may repeat."""
    evenly = generator.integers(lowest, highest + 1, shape)
    match style:
        case "repeated":
            return generator.choice(generator.integers(lowest, highest + 1, 1 + evenly.size // 8), shape)
        case "lowest":
            return np.full(shape, lowest)
        case "highest":
            return np.full(shape, highest)
        case "both ends":
            evenly.flat[::3] = lowest
            evenly.flat[1::3] = highest
    return evenly


def _draw_distinct(count: int, choices: int, generator: Generator, style: IndexStyle) -> Array:
    """Return `count` different integers below `choices`, in random order."""
    match style:
        case "lowest":
            values = np.arange(count)
        case "highest":
            values = np.arange(choices - count, choices)
        case "both ends":
            values = np.arange(-(count // 2), count - count // 2) % choices
        case _:
            values = generator.choice(choices, count, replace=False)
    return generator.permutation(values)


def _draw_distinct_rows(shape: tuple[int, ...], choices: int, generator: Generator, style: IndexStyle) -> Array:
    """Return integers below `choices` that differ within each row.

    One row is drawn. Each row is that one plus some number, modulo `choices`.
    """
    row = _draw_distinct(shape[-1], choices, generator, style)
    shifts = generator.integers(0, choices if style == "uniform" else 1, (*shape[:-1], 1))
    return (row + shifts) % choices


def _is_sorted(values: Array) -> bool:
    return bool((np.diff(values) >= 0).all())


def _has_distinct_rows(values: Array) -> bool:
    ordered = np.sort(values)
    return not ((np.diff(ordered) == 0) & (ordered[..., 1:] >= 0)).any()
