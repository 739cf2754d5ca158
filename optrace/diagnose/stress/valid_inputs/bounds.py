"""Bounds: the sizes of a call that an index, a length or an offset may have to stay within.

A `SizeLocation` is an axis of a tensor, or an integer argument. A variant is a copy of a recorded call, and its `sizes`
has the value at each such location. A recording does not say which axis an index points into. So every size that is
large enough for the recorded indices counts as a possible bound.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import NamedTuple

from optrace.diagnose.variants.sizes import SizeLocation, TensorAxis
from optrace.diagnose.variants.variant import Variant

_MOST_SIZES_MULTIPLIED = 40


class SizeProduct(NamedTuple):
    """One size, or the product of a few, such as a cache's number of pages times the length of a page."""

    factors: tuple[SizeLocation, ...]

    def value_in(self, sizes: Mapping[SizeLocation, int]) -> int:
        return math.prod(sizes[factor] for factor in self.factors)


class IndexBound(NamedTuple):
    """A product that integers stay below. With `is_inclusive` they may also equal it, as lengths and offsets do."""

    product: SizeProduct
    is_inclusive: bool

    def largest_in(self, sizes: Mapping[SizeLocation, int]) -> int:
        """Return the largest integer that is within this bound."""
        value = self.product.value_in(sizes)
        return value if self.is_inclusive else value - 1


def size_products(variant: Variant) -> list[SizeProduct]:
    """Return each size above 1, each product of two, and the product of each tensor's leading axes."""
    sizes = [size for size, value in variant.sizes.items() if value > 1]
    factor_lists: list[tuple[SizeLocation, ...]] = [(size,) for size in sizes]
    factor_lists += combinations(sizes[:_MOST_SIZES_MULTIPLIED], 2)
    for name, shape in variant.shapes.items():
        axes = tuple(TensorAxis(name, dim) for dim in range(len(shape)))
        # Immovable tensors are packed into one buffer. They cannot be resized, so their axes are not among the sizes.
        if name not in variant.immovable_tensors:
            factor_lists += [axes[:count] for count in range(3, len(axes) + 1)]
    return [SizeProduct(factors) for factors in factor_lists]


def bounds_on(largest: int, products: Iterable[SizeProduct], variant: Variant) -> list[IndexBound]:
    """Return a bound for each product that is at least `largest`, which is the largest recorded integer.

    A product of several sizes is left out if one of those sizes is a bound by itself.
    """
    fitting = [product for product in products if product.value_in(variant.sizes) >= largest]
    single_sizes = {product.factors[0] for product in fitting if len(product.factors) == 1}
    return [
        IndexBound(product, is_inclusive=product.value_in(variant.sizes) == largest)
        for product in fitting
        if len(product.factors) == 1 or single_sizes.isdisjoint(product.factors)
    ]
