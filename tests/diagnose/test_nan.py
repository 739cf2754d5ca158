"""`optrace log --nan` names the call at which a NaN or an Inf began."""

import ml_dtypes
import numpy as np
import pytest

import optrace
from support import cli, rows

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = np.random.default_rng(0).standard_normal((4, 4), np.float32)
FUTURE = np.triu(np.ones((4, 4), bool), 1)


def op(name, function, *args):
    return optrace.op(name)(function)(*args)


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def attention(mask):
    return op("softmax", softmax, op("add", np.add, X, mask))


def spoiled(value, dtype=np.float32):
    return op("spoil", lambda x: np.where(x == X[1, 2], value, x).astype(dtype), X)


def found(status=0):
    return [(row["kind"], row["op"]) for row in rows("log", "--nan", status=status)]


@pytest.fixture(autouse=True)
def capturing(own_folder):
    with optrace.capture(2, dir="."):
        yield


MASKS = {
    "filled in": lambda: op("fill", lambda where, value: np.where(where, value, X), FUTURE, -np.inf),
    "made by an op": lambda: op("causal", lambda where: np.where(where, -np.inf, X), FUTURE),
    "a logarithm": lambda: op("log", np.log, np.float32(~FUTURE)),
    "from outside": lambda: np.where(FUTURE, -np.inf, X),
    "negated": lambda: op("negative", np.negative, op("fill", lambda v: np.where(FUTURE, v, X), np.inf)),
    "overflowing": lambda: op("twice", np.add, *[FUTURE * np.finfo(np.float32).min] * 2),
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_no_fault_and_buries_none(mask):
    attention(MASKS[mask]())
    assert found() == []
    op("tanh", np.tanh, spoiled(np.nan))
    assert found() == [("made", "spoil")]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_the_maker_is_named_and_not_those_that_pass_it_on(value):
    attention(MASKS["filled in"]())
    y = op("scale", np.multiply, spoiled(value), 2)
    op("centre", lambda y: y - y.mean(), y)
    assert found() == [("made", "spoil")]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64])
def test_each_dtype(dtype):
    spoiled(np.nan, dtype)
    assert "result has 1 NaN among 16 values" in cli("log", "--nan").stdout


@pytest.mark.parametrize("mask", ["filled in", "a logarithm", "overflowing"])
def test_a_nan_in_the_scores_of_a_masked_attention(mask):
    op("softmax", softmax, op("add", lambda x, mask: np.where(x == X[1, 0], np.nan, x + mask), X, MASKS[mask]()))
    assert found() == [("made", "add")]


def test_a_mask_that_hides_a_whole_row():
    attention(op("fill", lambda where, value: np.where(where, value, X), ~np.tril(FUTURE.T), -np.inf))
    (row,) = rows("log", "--nan")
    assert row["op"] == "softmax"
    assert "a whole row of x is -Inf" in row["reason"]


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


def test_a_nan_written_in_place_or_returned_as_a_number():
    op("fill_", lambda x: x.fill(np.nan), X.copy())
    op("loss", lambda x: float("nan"), X)
    assert found() == [("made", "fill_")]
    assert [row["op"] for row in rows("log", "--nan", "--ops", "loss")] == ["loss"]


def test_a_nan_that_no_recorded_call_made():
    op("tanh", np.tanh, X)
    op("scale", np.multiply, X * np.nan, 2)
    assert found() == [("arrived", "scale")]


def test_a_buffer_that_is_only_written_may_hold_anything():
    copy = optrace.op("copy", args={"out": optrace.Arg(role="out")})(lambda x, out: np.copyto(out, x))
    copy(X, X * np.nan)
    assert found() == []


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
