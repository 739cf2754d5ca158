"""How a mask's entries match dotted names."""

import pytest

from optrace.model.mask import OpMask


@pytest.mark.parametrize(
    ("entry", "op", "is_selected"),
    [
        ("lib.add", "lib.add.scalar", True),
        ("lib.a?d", "lib.add.scalar", True),
        ("lib", "lib.add.scalar", False),
        ("Cache", "Cache.update", False),
    ],
)
def test_only_a_name_of_three_parts_has_a_family(entry, op, is_selected):
    assert (op in OpMask(entry)) == is_selected


def test_a_full_name_comes_before_its_family_and_a_family_before_a_pattern():
    mask = OpMask("-lib.*;lib.add;-lib.add.scalar")
    assert [op in mask for op in ("lib.add.scalar", "lib.add.tensor", "lib.mul.tensor")] == [False, True, False]
