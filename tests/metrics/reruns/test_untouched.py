"""The old values of a cache do not hide a fault in the few new ones."""

import pytest

from optrace import check
from support import record
from verdict_support import seeded, torch

BFLOAT16 = torch.bfloat16


def norm(x):
    return x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()


def writing(compute, in_place):
    def write(cache, x):
        cache = cache if in_place else cache.clone()
        cache[3:5] = compute(x)
        return None if in_place else cache

    return write


@pytest.mark.parametrize(("rows", "in_place"), [(16, False), (16, True), (4096, True)])
@pytest.mark.parametrize("has_reference", [True, False])
def test_the_new_rows_are_judged_as_if_they_stood_alone(rows, in_place, has_reference):
    right = writing(norm, in_place)
    case = record(right, seeded(rows, 512, dtype=BFLOAT16), seeded(2, 512, seed=1, dtype=BFLOAT16))
    reference = right if has_reference else None
    assert check(case, writing(lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(), in_place), ref=reference)
    assert not check(case, writing(lambda x: norm(x) * 1.02, in_place), ref=reference)


def test_a_change_to_an_old_row_still_fails():
    def spoils_a_row(cache, x):
        writing(norm, in_place=True)(cache, x)
        cache[9] *= 1.1

    case = record(writing(norm, in_place=True), seeded(16, 512, dtype=BFLOAT16), seeded(2, 512, seed=1, dtype=BFLOAT16))
    assert "row 9" in check(case, spoils_a_row).reason
