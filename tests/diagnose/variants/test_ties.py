"""Ties are found by asking any callable whether a variant is valid."""

from optrace.diagnose.variants.ties import group_equal_sizes, split_into_ties
from optrace.diagnose.variants.variant import Variant
from replay_support import normal
from support import record


def is_valid_product(variant):
    (a, b), _ = variant.to_case().arguments()
    return a.shape[1] == b.shape[0]


def test_only_the_inner_sizes_of_a_square_product_are_tied():
    variant = Variant.from_case(record(lambda a, b: a @ b, normal(6, 6), normal(6, 6) + 1), with_outputs=False)
    (equal_sizes,) = group_equal_sizes(variant)
    ties = split_into_ties(equal_sizes, variant, is_valid_product)
    assert [list(tie.equal_sizes) for tie in ties] == [[("a", 0)], [("b", 1)], [("a", 1), ("b", 0)]]


def test_a_tie_can_also_grow():
    x = normal(4)
    variant = Variant.from_case(record(lambda x, y: x + y, x, -x), with_outputs=False)
    (tie,) = split_into_ties(group_equal_sizes(variant)[0], variant, lambda grown: len(set(grown.shapes.values())) == 1)
    (grown_x, grown_y), _ = tie.resize(variant, (range(4), range(2))).to_case().arguments()
    assert grown_x.tolist() == (-grown_y).tolist() == [*x, *x[:2]]
