"""`nan=True`: naming the first call that makes a NaN, or an Inf that matters."""

import warnings

import numpy as np
import pytest

import optrace
from watch_support import BytesToHost, only_failure

torch = pytest.importorskip("torch")
nn = torch.nn


def search(program, hook="torch"):
    with optrace.watch(nan=True, hooks=[hook]) as results:
        program()
    return results


def test_the_call_is_named_when_it_happens_with_its_inputs_and_the_program_goes_on(device, capsys):
    x = torch.tensor([4.0, -1.0]).to(device)
    with optrace.watch(nan=True, hooks=["torch"]) as results:
        root = (x * 2).sqrt()
        assert "FAIL aten.sqrt.default" in capsys.readouterr().err
        (root + 1).log().sum()
    assert results.counts == {"pass": 4, "fail": 1}
    (case,) = optrace.load("gen_case")
    assert case.arguments()[0][0].tolist() == [8, -2]


def test_an_op_in_place_is_written_with_the_values_that_it_destroyed():
    results = search(lambda: torch._foreach_sqrt_([torch.ones(2), torch.full((2,), -9.0)]))
    (case,) = optrace.load("gen_case")
    assert "sqrt_" in only_failure(results).op and case.arguments()[0][0][1].tolist() == [-9, -9]


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (lambda x: (x * 200).exp(), "exp"),
        (lambda x: x.log() * 0, "log"),
        (lambda x: (-x.log()[:2]).mean(), "log"),
        (lambda x: x.log(), "log"),
        (lambda x: (x - torch.full((3,), torch.inf)).softmax(0), "_softmax"),
        (lambda x: (x * torch.tensor([1, torch.nan, 1])).relu().sum(), "mul"),
    ],
    ids=["overflow", "NaN from -Inf", "infinite loss", "never absorbed", "all masked", "NaN in the data"],
)
def test_the_call_at_which_it_began_is_named(program, op, device):
    x = torch.tensor([0.0, 0.5, 1.0])
    if device != "cpu" and op in ("_softmax", "mul"):
        pytest.skip("the program makes tensors on the CPU")
    assert only_failure(search(lambda: program(x.to(device)))).op.split(".")[1] == op


def test_a_nan_that_makes_an_op_raise_is_named_and_the_exception_is_the_programs():
    with optrace.watch(nan=True, hooks=["torch"]) as results, pytest.raises(RuntimeError, match="nan"):
        torch.multinomial(torch.tensor([torch.nan, 1]), 1)
    assert "the call raised" in only_failure(results).reason


@pytest.mark.parametrize("hook", ["torch", "modules"])
def test_masks_and_uninitialised_memory_raise_no_alarm(hook, device):
    class Masked(nn.Module):
        def forward(self, scores, is_seen, cache):
            masks = (
                torch.zeros_like(scores).masked_fill(~is_seen, -torch.inf),
                is_seen.float().log(),
                torch.where(is_seen, 0, torch.finfo(torch.float32).min) * 2,
            )
            cache[:4] = sum((scores + mask).softmax(-1) for mask in masks)
            return cache[:4].sum(), masks[0].min()

    scores, is_seen = torch.randn(4, 4).to(device), torch.ones(4, 4, dtype=torch.bool).tril().to(device)
    cache = torch.full((8, 4), torch.nan).to(device)
    if hook == "modules":
        results = search(lambda: nn.Softmax(-1)(scores.masked_fill(~is_seen, -torch.inf)), hook)
    else:
        results = search(lambda: Masked()(scores, is_seen, cache))
    assert results, str(results)


def train_with_scaler(steps, nan_step=None, uses_scaler=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, enabled=uses_scaler)
    for step in range(steps):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            output = model(torch.randn(3, 4))
        loss = (output.float().square().mean() + (-9 if step == nan_step else 1)).log()
        scaler.scale(loss if uses_scaler else loss * 2.0**22).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimiser)
        scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("hook", ["torch", "modules"])
def test_the_overflows_of_a_loss_scaler_raise_no_alarm(hook):
    with optrace.watch(nan=True, hooks=[hook]) as results:
        assert train_with_scaler(8) < 2**20
    assert results, str(results)


def test_the_overflows_of_a_loss_scaler_do_not_hide_a_real_nan():
    failure = only_failure(search(lambda: train_with_scaler(8, nan_step=6)))
    assert failure.op == "aten.log.default" and "step 6" in failure.reason


def test_an_overflow_that_no_scaler_undoes_is_named():
    failure = only_failure(search(lambda: train_with_scaler(2, uses_scaler=False)))
    assert "(backward)" in failure.reason and "step 0" in failure.reason


def test_on_a_device_only_a_few_numbers_cross_to_the_host(sim, monkeypatch):
    scores, is_hidden = torch.randn(256, 256).to(sim), torch.ones(256, 256, dtype=torch.bool).triu(1).to(sim)
    crossed = BytesToHost(monkeypatch)
    results = search(lambda: (scores @ scores).masked_fill(is_hidden, -torch.inf).mul_(2).softmax(-1))
    assert results.counts == {"pass": 4} and crossed.total < 1000


def test_a_result_that_the_device_may_fill_with_anything_raises_no_alarm(sim):
    def with_garbage(x):
        return x.clone(), torch.full_like(x, torch.nan)

    x = torch.ones(2).to(sim)
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("log_sigmoid_forward", with_garbage, "PrivateUse1", allow_override=True)
        assert search(lambda: nn.functional.logsigmoid(x))


def test_a_call_under_vmap_is_counted_as_not_searched():
    results = search(lambda: torch.func.vmap(optrace.op("root")(torch.sqrt))(torch.ones(2, 3)))
    assert results and results.counts["skipped"] == 1


def test_the_innermost_layer_is_named():
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()

    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Tanh(), Root()), nn.Tanh())
    failure = only_failure(search(lambda: model(-torch.ones(2)), "modules"))
    assert failure.op == "Root" and "in 1.1" in failure.reason


def test_decorated_ops_and_taps_are_searched():
    @optrace.op("normalise")
    def normalise(x):
        x /= x.sum()

    with optrace.watch(nan=True) as in_place, np.errstate(all="ignore"):
        normalise(np.ones(2)), normalise(np.zeros(2))
    with optrace.watch(nan=True, dir="taps") as tapped:
        optrace.tap("logits", np.array([1, np.nan]))
    assert in_place.counts == {"pass": 1, "fail": 1} and only_failure(tapped).op == "logits"
    assert optrace.load("gen_case")[0].arguments()[0][0].tolist() == [0, 0]
