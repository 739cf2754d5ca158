"""`optrace log --nan` names the call at which a NaN or an Inf began."""

import numpy as np
import pytest

import optrace
from nan_support import MASKS, X, attention, found, op, spoiled
from support import cli

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_the_maker_is_named_and_not_those_that_pass_it_on(value):
    attention(MASKS["filled in"]())
    y = op("scale", np.multiply, spoiled(value), 2)
    op("centre", lambda y: y - y.mean(), y)
    assert found() == [("made", "spoil")]


def test_a_nan_that_no_recorded_call_made():
    op("tanh", np.tanh, X)
    op("scale", np.multiply, X * np.nan, 2)
    assert found() == [("arrived", "scale")]


def test_values_that_were_not_kept_are_not_called_clean():
    with optrace.capture(1, dir="."):
        spoiled(np.nan)
    assert "1 call could not be checked (mode 1); GEN_CASE=2" in cli("log", "--nan", status=2).stdout


def test_torch_attention():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16), torch.randn(5, 2, 8)
    with optrace.capture(2, dir=".", hooks=["torch"]):
        y = layer(x, torch.nn.Transformer.generate_square_subsequent_mask(5))
        y.sum().backward()
        assert found() == []
        y.sqrt().sum()
    assert found() == [("made", "aten.sqrt.default")]


def test_an_entry_of_ops_that_matches_nothing_is_not_called_clean():
    op("tanh", np.tanh, X)
    spoiled(np.nan)
    text = cli("log", "--nan", "--ops", "tanh;spoyl", status=2).stdout
    assert "No call matches 'spoyl'" in text
    assert "No NaN" not in text
    assert "The selection leaves out 1 call" in cli("log", "--nan", "--ops", "tanh").stdout
