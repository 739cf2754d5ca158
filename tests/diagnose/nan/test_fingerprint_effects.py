"""`optrace log --nan` works from the fingerprints that `--stats` logs."""

import numpy as np
import pytest

import optrace
from nan_support import MASKS, X, attention, op, spoiled
from stats_support import rows, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def capturing(own_folder):
    """Replace this folder's fixture of the same name, which records values."""
    with optrace.capture(1, dir=".", stats=True):
        yield


def found():
    return [(row["kind"], row["op"]) for row in rows("log", "--nan")]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_the_call_that_made_it_is_named(value):
    op("total", np.sum, op("double", lambda x: x * 2, spoiled(value)))
    assert found() == [("made", "spoil")]


@pytest.mark.parametrize("size", [4, 1 << 19])
def test_a_nan_in_the_data_has_arrived(size):
    op("first", lambda x: x[:2] * 2, np.full(size, np.nan, np.float32))
    assert found() == [("arrived", "first")]


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_passed_over(mask):
    attention(MASKS[mask]())
    assert found() == []
    op("root", np.sqrt, X)
    assert found() == [("made", "root")]


def test_a_masked_attention_in_pytorch_raises_no_alarm():
    torch = pytest.importorskip("torch")
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)
    with optrace.capture(1, hooks=["torch"]):
        for _ in range(3):  # Only the first calls have fingerprints of their inputs.
            (torch.randn(2, 4, 4).masked_fill(future, -torch.inf) / 2).transpose(0, 1).softmax(-1).sum()
    assert "No NaN or Inf was made" in run("log", "--nan")


def test_a_loss_scaler_s_overflows_are_passed_over_but_not_a_later_nan():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    optimiser = torch.optim.SGD(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26, backoff_factor=2.0**-8)
    with optrace.capture(1, hooks=["torch"]):
        for _ in range(4):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.rand(8, 4)).float().sum()
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
    assert found() == []
    assert "2 steps that the loss scaler skipped" in run("log", "--nan")
    with optrace.capture(1, hooks=["torch"]):
        (-loss.abs()).sqrt()
    assert found() == [("made", "aten.sqrt.default")]
