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


def log_probabilities(row):
    return op("log", np.log, np.array([row, [0.2, 0.3, 0.5]], np.float32))


LOSSES = {
    "mean": lambda logs: op("loss", lambda logs: -logs[:, 0].mean(), logs),
    "likelihood": lambda logs: op("loss", lambda logs: logs[:, 0].sum(), logs),
    "for each sample": lambda logs: op("loss", lambda logs: -logs[:, 0], logs),
    "of a slice": lambda logs: op("loss", lambda column: -column.mean(), logs[:, 0]),
}


@pytest.mark.parametrize("reader", [np.argmax, np.exp])
@pytest.mark.parametrize("loss", LOSSES)
def test_an_inf_that_reaches_the_loss_is_named_though_another_op_absorbs_it(loss, reader):
    logs = log_probabilities([0, 0.3, 0.7])
    op("reader", reader, logs)
    LOSSES[loss](logs)
    op("reader", reader, logs)
    assert found() == [("made", "log")]


def test_a_mask_that_hides_the_target_is_named():
    op("ones_like", np.ones_like, op("loss", lambda logits: -logits[0, 1], MASKS["filled in"]()))
    assert found() == [("made", "fill")]


def test_the_minimum_of_a_mask_is_no_loss():
    attention(mask := MASKS["filled in"]())
    op("min", np.min, mask)
    assert found() == []
