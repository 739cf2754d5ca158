"""Whole jobs through the command line, with the same bodies on the CPU, on the simulated device and on CUDA."""

import copy

import pytest

import optrace
from device_support import write_faults_module
from support import cli, python, rows, statuses, write

torch = pytest.importorskip("torch")

MODEL = """
    import sys, torch, optrace

    @optrace.op
    def double(x):
        return x * 2

    if __name__ == "__main__":
        for length in (40, 100):
            double(torch.arange(1.0, length + 1).to(sys.argv[1]))
"""


def record_model(device):
    python(write("model.py", MODEL), device, GEN_CASE=2)
    return sorted(optrace.load(), key=lambda case: case.record.tensors["x"].count)


def write_kernel(body):
    write_faults_module()
    return write("kernel.py", f"import faults, torch\ndef double(x):\n    {body}")


def test_a_recorded_function_passes_and_a_wrong_one_fails(device):
    cases = record_model(device)
    assert {case.record.tensors["x"].device.partition(":")[0] for case in cases} == {device}
    kernel = write_kernel(f"assert x.device.type == '{device}'; return x * (2 if len(x) < 64 else 3)")
    assert sorted(statuses("--impl", kernel, status=1)) == ["fail", "pass"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("out = torch.empty_like(x); out[:16] = x[:16] * 2; return out", "fail"),
        ("return x * 2 if len(x) <= 16 else faults.access_illegal_memory(x) or x * 2", "crash"),
    ],
    ids=["unwritten", "illegal access"],
)
def test_reduce_finds_the_smallest_failing_size(device, body, status):
    case, _ = record_model(device)
    (row,) = rows("reduce", case.path, "--impl", write_kernel(body), "--ref", "model.py", "-o", "small")
    (small,) = optrace.load(row["path"])
    assert small.record.tensors["x"].shape == (17,)
    assert statuses("small", "--impl", "kernel.py", status=1) == [status]


def test_bench_times_the_sound_case_and_reports_the_one_that_faults(device):
    record_model(device)
    kernel = write_kernel("return x + x if len(x) < 64 else faults.access_illegal_memory(x) or x + x")
    by_status = {row["status"]: row for row in rows("bench", "--impl", kernel, "--ref", "model.py", status=1)}
    assert by_status.keys() == {"pass", "crash"}
    assert by_status["pass"]["speedup"] > 0
    assert by_status["crash"]["median"] is None


def test_bench_counts_work_that_is_only_queued(sim):
    case, _ = record_model(sim)
    (row,) = rows("bench", case.path, "--impl", write_kernel("torch.sim.stay_busy(0.02); return x + x"))
    assert row["median"] >= 0.02


def test_diff_names_the_op_that_is_wrong_on_a_device(device):
    def run(folder, where, factor):
        scale = optrace.op("scale")(lambda x: x * factor)
        x = torch.linspace(-1, 1, 12).view(3, 4).to(where).requires_grad_()
        with optrace.capture(2, dir=folder, hooks=["torch"]):
            scale(x.tanh()).softmax(-1).square().sum().backward()

    run("a", "cpu", 2)
    run("same", device, 2)
    run("wrong", device, 3)
    cli("diff", "a", "same")
    assert [row["op"] for row in rows("diff", "a", "wrong", status=1) if row["status"] == "cause"] == ["scale"]


def test_diff_ignores_the_buffers_that_each_device_fills_in_its_own_way(accelerator):
    for folder, where in (("a", "cpu"), ("b", accelerator)):
        x = torch.linspace(-3, 3, 24).view(3, 8).to(where).requires_grad_()
        with optrace.capture(2, dir=folder, hooks=["torch"]):
            torch.nn.functional.logsigmoid(x).square().sum().backward()
    assert "The runs agree" in cli("diff", "a", "b").stdout


def transformer_step():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99, n_positions=16, attn_pdrop=0)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(99, (2, 12))
    return model, lambda model, device: model(tokens.to(device), labels=tokens.to(device)).loss


def convnet_step():
    nn = torch.nn
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)]
    images, labels = torch.randn(4, 3, 8, 8), torch.tensor([0, 4, 2, 1])
    return nn.Sequential(*layers), lambda model, device: nn.CrossEntropyLoss()(
        model(images.to(device)), labels.to(device)
    )


@pytest.mark.parametrize("make_step", [transformer_step, convnet_step])
def test_a_training_step_replays_from_the_cpu_on_a_device_and_back(accelerator, make_step):
    torch.manual_seed(0)
    initial_model, loss_of = make_step()
    for source, target in (("cpu", accelerator), (accelerator, "cpu")):
        model = copy.deepcopy(initial_model).to(source)
        optimiser = torch.optim.AdamW(model.parameters())
        with optrace.capture(2, dir=source, hooks=["torch"]):
            loss_of(model, source).backward()
            optimiser.step()
        verdicts = rows("replay", source, "--device", target)
        assert any("backward" in row["op"] for row in verdicts)
        assert [row for row in verdicts if row["status"] != "pass" and row["reason"] != "its result is random"] == []
