"""`optrace log --nan` passes over the overflows that GradScaler causes, and over nothing else."""

import pytest

import optrace
from nan_support import found
from support import cli

torch = pytest.importorskip("torch")

STEPS = 4  # The scaler skips the first two.
FAULTS = {
    "aten.log.default": lambda y: (y - 100).log(),
    "aten.exp.default": lambda y: (y + 100).exp(),  # It overflows float16, but in the forward pass.
    "aten.div.Tensor": lambda y: y + (y * 0).sqrt(),  # Its backward pass divides by zero.
}


def train(fault=None, faulty_step=None, fused=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    optimiser = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26, backoff_factor=2.0**-8)
    with optrace.capture(2, hooks=["torch"]):
        for step in range(STEPS):
            with torch.autocast("cpu", torch.float16):
                y = model(torch.rand(8, 4))
            loss = (fault(y) if step == faulty_step else y).float().sum()
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimiser)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimiser)
            scaler.update()


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_steps_are_no_fault(fused):
    train(fused=fused)
    assert found() == []
    assert "2 steps that the loss scaler skipped" in cli("log", "--nan").stdout


@pytest.mark.parametrize("op", FAULTS)
def test_skipped_steps_hide_no_fault(op):
    train(FAULTS[op], faulty_step=STEPS - 1)
    assert found() == [("made", op)]


def test_an_overflow_without_a_scaler_is_named():
    with optrace.capture(2, hooks=["torch"]):
        (torch.ones(2, dtype=torch.float16, requires_grad=True).float().sum() * 1e6).backward()
    assert found() == [("made", "aten._to_copy.default")]
