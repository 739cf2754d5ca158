"""`optrace log --nan` follows an infinity until it proves to be a mask or a fault."""

import numpy as np
import pytest

from nan_support import MASKS, attention, found, op, spoiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_no_fault_and_buries_none(mask):
    attention(MASKS[mask]())
    assert found() == []
    op("tanh", np.tanh, spoiled(np.nan))
    assert found() == [("made", "spoil")]


def test_a_minus_inf_that_is_never_used_is_named():
    spoiled(-np.inf)
    attention(MASKS["filled in"]())
    assert found() == [("made", "spoil")]


def test_a_mask_that_has_served_is_not_blamed_later():
    attention(mask := MASKS["made by an op"]())
    op("centre", lambda y: y - y.mean(), mask)
    assert found() == [("made", "centre")]


def test_an_unrelated_mask_does_not_clear_a_suspect():
    y = spoiled(-np.inf)
    attention(MASKS["from outside"]() * 2)
    op("centre", lambda y: y - y.mean(), y)
    assert found() == [("made", "spoil")]
