"""Calls come in the order in which they began, however long one of them lasts."""

import pytest

from optrace.store.log.lines import pair_lines

INNER_CALLS = 25_000


@pytest.mark.parametrize("outer_end", ["outer ends", None])
def test_a_long_call_keeps_its_place_and_its_end(outer_end):
    lines = [("outer", True, "outer begins")]
    for number in range(INNER_CALLS):
        lines += [(number, True, f"{number} begins"), (number, False, f"{number} ends")]
    if outer_end:
        lines.append(("outer", False, outer_end))
    outer, *inner = pair_lines(lambda: iter(lines))
    assert outer == ("outer begins", outer_end)
    assert inner == [(f"{number} begins", f"{number} ends") for number in range(INNER_CALLS)]
