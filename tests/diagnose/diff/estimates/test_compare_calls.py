"""`optrace diff` names a faulty call from fingerprints alone, and no call of runs that differ only in rounding."""

import ml_dtypes
import numpy as np
import pytest

import optrace
from diff_support import PROGRAM, START, called, network, stale
from stats_support import capture, origins, rows, run
from support import cli, python, write

FAULTS = {
    "B is 1.001 times A": lambda y: y * np.asarray(1.001, y.dtype),
    "the same values in another order": lambda y: y[[1, 0, *range(2, len(y))]],
    "B is -1 times A": np.negative,
    "relative error about": stale,
    "0 NaN and 0 Inf in A, 256 NaN": lambda y: y * np.nan,
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_fault_is_named_and_described(reason):
    capture("a", network)
    capture("b", network, {3: FAULTS[reason]})
    ((status, op, found_reason),) = origins()
    assert (status, op) == ("cause", "matmul")
    assert reason in found_reason
    assert "6 identical, 1 causing a difference, 5 inheriting" in run("diff", "a", "b", status=1)


def test_a_fault_is_named_among_rounding_and_extra_calls():
    capture("a", network, dtype=np.float64)
    capture("b", network, {3: FAULTS["B is 1.001 times A"]}, extra=[1])
    assert origins() == [("cause", "matmul", "result: B is 1.001 times A")]


def test_a_fault_of_one_rounding_step_is_named_if_it_is_systematic():
    capture("a", network, dtype=np.float16)
    capture("b", network, {3: FAULTS["B is 1.001 times A"]}, dtype=np.float16)
    assert [(status, op) for status, op, _ in origins()] == [("cause", "matmul")]


def test_two_swapped_rows_are_seen_among_many_in_a_coarse_dtype():
    values = np.random.default_rng(0).standard_normal((50_000, 8)).astype(ml_dtypes.bfloat16)
    capture("a", called(np.copy, values))
    capture("b", called(lambda a: a[[1, 0, *range(2, len(a))]], values))
    assert "another order" in origins()[0][2]


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_rounding_is_not_blamed(dtype):
    capture("a", network)
    capture("b", network, dtype=dtype)
    text = run("diff", "a", "b")
    assert "Rounding first differs at matmul" in text
    assert "12 within rounding" in text


def test_other_data_is_not_blamed_on_the_op():
    capture("a", network)
    capture("b", network, start=START + 0.1)
    assert [(status, op) for status, op, _ in origins()] == [("inputs", "matmul")]


def test_another_argument_is_not_blamed_on_the_op():
    for folder, factor in (("a", 2.0), ("b", 2.5)):
        capture(folder, called(np.multiply, START, factor))
    assert [status for status, _, _ in origins()] == ["inputs"]


def test_a_large_input_that_was_not_read_is_named():
    for folder, value in (("a", 1), ("b", 2)):
        capture(folder, called(lambda weights: weights[:4] + 1, np.full(1 << 19, value, np.float32)))
    assert "Inputs that have no fingerprint, and so may differ too: weights." in run("diff", "a", "b", status=1)


def test_a_call_that_raises_in_one_run():
    capture("a", called(lambda x: x + 1, START))
    with pytest.raises(ZeroDivisionError):
        capture("b", called(lambda x: 1 / 0, START))
    assert origins() == [("cause", "f", "the call: in A it returned; in B it raised ZeroDivisionError")]


def test_criteria_limit_the_relative_error():
    capture("a", network)
    capture("b", network, {3: lambda y: np.nextafter(y, np.float32(9))})
    run("diff", "a", "b")
    run("diff", "a", "b", "--criteria", "diff2=1e-4")
    assert rows("diff", "a", "b", "--criteria", "exact", status=1)[0]["status"] == "cause"
    assert "fingerprints cannot give ulp" in cli("diff", "a", "b", "--criteria", "ulp=1", status=2).stderr


def test_fingerprints_are_compared_with_values_and_not_with_nothing():
    with optrace.capture(2, dir="a"):
        network()
    capture("b", network)
    assert "12 identical" in run("diff", "a", "b")
    with optrace.capture(1, dir="bare"):
        network()
    assert "no fingerprint in A" in run("diff", "bare", "b", status=2)


def test_the_files_of_mode_3():
    write("main.py", PROGRAM)
    for log, factor in (("a", 2), ("same", 2), ("b", 3)):
        python("main.py", GEN_CASE=3, GEN_CASE_STATS=1, GEN_CASE_LOG=log, FACTOR=factor)
    assert "2 identical" in run("diff", "a", "same")
    assert [(status, op) for status, op, _ in origins()] == [("cause", "double")]
    assert "No NaN or Inf was made in the 2 calls" in run("log", "a", "--nan")


def train_convnet(dtype=None, device="cpu"):
    """Take two steps of Adam. The convolution's bias has no effect, so its gradient is nothing but rounding errors."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)]
    model = nn.Sequential(*layers).to(device, dtype)
    batches = torch.randn(2, 6, 3, 8, 8).to(device, dtype)
    labels = (torch.arange(6) % 4).to(device)
    # Adam turns that gradient into a whole step in a random direction. A larger step would be a real difference.
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-4, foreach=False)

    def train():
        for batch in batches:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(batch), labels).backward()
            optimiser.step()

    return train


def test_healthy_training_in_two_dtypes_agrees():
    torch = pytest.importorskip("torch")
    capture("a", train_convnet(), hooks=["torch"])
    capture("b", train_convnet(torch.float64), hooks=["torch"])
    assert "within rounding" in run("diff", "a", "b")


def test_healthy_training_under_autocast_has_no_cause():
    torch = pytest.importorskip("torch")
    capture("a", train_convnet(), hooks=["torch"])
    train = train_convnet()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        capture("b", train, hooks=["torch"])
    assert origins() == []


def test_training_on_a_device_agrees_with_the_cpu(accelerator):
    capture("a", train_convnet(), hooks=["torch"])
    capture("b", train_convnet(device=accelerator), hooks=["torch"])
    assert "The runs agree." in run("diff", "a", "b")


def test_a_fault_in_a_later_step_of_a_backward_pass():
    torch = pytest.importorskip("torch")
    from torch.utils._python_dispatch import TorchDispatchMode

    class FaultyKernel(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten.threshold_backward.default:
                self.calls += 1
                return result * 1.001 if self.calls == 2 else result
            return result

    capture("a", train_convnet(torch.float64), hooks=["torch"])
    train = train_convnet()
    with FaultyKernel():
        capture("b", train, hooks=["torch"])
    assert origins() == [("cause", "aten.threshold_backward.default", "result: B is 1.001 times A")]


def test_the_innermost_layer_is_named():
    torch = pytest.importorskip("torch")

    class Scale(torch.nn.Module):
        def forward(self, x):
            return x * factor

    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Sequential(Scale(), torch.nn.Tanh()))
    for folder, factor in (("a", 1.0), ("b", 1.001)):  # noqa: B007 - the layer reads it
        capture(folder, model, torch.tensor(START, dtype=torch.float32), hooks=["modules"])
    assert origins() == [("cause", "Scale", "result: B is 1.001 times A")]
