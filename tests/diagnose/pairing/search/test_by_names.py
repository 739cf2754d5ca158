"""Pairs by name, and whole PyTorch models whose modules have the same paths in both runs."""

import numpy as np
import pytest

import optrace
from diff_support import adding, capture, network
from optrace.model.errors import UsageError
from pairing_support import RANDOM, diff, first_cause, record_runs, record_taps, table
from support import cli, python, write

SHARDED = """
    import os

    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    import optrace

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.act, self.down = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)

        def forward(self, x):
            return x + self.down(self.act(self.up(x)))

    def build():
        torch.manual_seed(0)
        return nn.Sequential(Block(), Block(), Block()).requires_grad_(False), torch.randn(2, 5, 16)

    def record(folder, model, x):
        with optrace.capture(2, dir=folder, hooks=["modules"]):
            model(x)

    if "RANK" not in os.environ:
        record("whole", *build())
    else:
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        for folder in ("sound", "shifted"):
            model, x = build()
            if folder == "shifted":
                model[1].up.weight[16:] = model[1].up.weight[15:31].clone()
            parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})
            record(folder, model, x)
        dist.barrier()  # Gloo aborts the process if its thread still holds a Python tensor when Python exits.
        dist.destroy_process_group()
"""


def test_a_named_pair_is_compared_however_different_it_is():
    record_runs()
    rows = table("--pair", "layers.*.q=blk*_k", status=1)
    named = [(row["module"], row["b"]["tensor"]) for row in rows if row["paired_by"] == "option"]
    assert named == [(f"layers.{layer}.q", f"blk{layer}_k") for layer in range(4)]
    with pytest.raises(UsageError, match="B has no tensor 'blk0_ou'"):
        diff("--pair", "layers.0.out=blk0_ou", status=2)


def test_equal_names_pair_even_if_their_shapes_do_not_fit():
    record_taps("a", mask=np.tri(8), y=RANDOM.standard_normal((5, 7)))
    record_taps("b", mask=np.tri(8), y=RANDOM.standard_normal((3, 11)))
    assert [(row["status"], row["paired_by"]) for row in table(status=1)] == [("same", "name"), ("cause", "name")]


def test_the_table_of_runs_that_are_paired_by_calls():
    capture("a", network)
    capture("b", network, {3: adding(np.float32(0.01))})
    rows = [row for row in table(status=1) if row["a"]["tensor"] in ("matmul", "tanh")]
    assert [row["status"] for row in rows] == ["same"] * 6 + ["cause"] + ["inherited"] * 5
    assert max(rows, key=lambda row: row["growth"]) is rows[6]


def test_two_tensor_parallel_ranks():
    pytest.importorskip("torch")
    script = write("sharded.py", SHARDED)
    python(script)
    launch = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d")
    python(*launch, "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", script)
    layouts = {row["layout"] for row in table(status=0, folders=["whole", "sound"])}
    assert {"A [:, :, 0:16]", "A [:, :, 16:32]", "B summed over 2 ranks"} <= layouts
    assert first_cause(folders=["whole", "shifted"]) == "1.up"
    assert first_cause(folders=["shifted", "whole"]) == "1.up"


def record_llama(folder, hook="modules", attention="sdpa", prepare=lambda model: None):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=3, initializer_range=0.1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).requires_grad_(False)
    prepare(model)
    with optrace.capture(2, dir=folder, hooks=[hook]):
        model(torch.tensor([[5, 6, 7, 8, 9, 10]]))


@pytest.mark.parametrize("hook", ["modules", "torch"])
def test_eager_attention_agrees_with_sdpa(hook):
    record_llama("a", hook, "eager")
    record_llama("b", hook, "sdpa")
    assert "The runs agree." in diff(status=0)


def test_a_badly_scaled_int8_layer_has_the_largest_growth():
    def quantise(model):
        for name, weight in model.named_parameters():
            if "_proj" in name:
                scale = weight.abs().max() / (8 if "layers.1.mlp.up_proj" in name else 127)
                weight.copy_((weight / scale).round() * scale)

    record_llama("a")
    record_llama("b", prepare=quantise)
    assert max(table(status=1), key=lambda row: row["growth"])["module"] == "model.layers.1.mlp.up_proj"
    assert first_cause() == "model.layers.1.mlp.up_proj"


def test_fingerprints_do_not_blame_a_transpose():
    x = RANDOM.standard_normal((5, 7))
    for folder, value in (("a", x), ("b", x.T)):
        with optrace.capture(1, dir=folder, stats=True):
            optrace.tap("x", value)
    assert "Fingerprints cannot judge 1 pair" in diff(status=2)


def test_an_empty_tap_needs_a_partner_too():
    record_taps("a", x=np.arange(30.0))
    record_taps("b", x=np.arange(30.0), lost=np.zeros((0, 9)))
    assert "empty in one run, and not in the other: lost." in diff(status=2)


def test_autocast_inside_a_module_with_float32_results_is_rounding():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    gru = torch.nn.GRU(16, 32)
    x = torch.randn(6, 4, 16)
    for folder, is_autocast_on in (("a", False), ("b", True)):
        with optrace.capture(2, dir=folder, hooks=["modules"]), torch.autocast("cpu", enabled=is_autocast_on):
            gru(x)
    assert "The runs agree" in cli("diff", "a", "b").stdout


def test_a_module_that_drew_other_numbers_is_called_random():
    torch = pytest.importorskip("torch")
    for folder in ("a", "b"):
        with optrace.capture(2, dir=folder, hooks=["modules"]):
            torch.nn.Dropout()(torch.ones(64))
    assert "It draws random numbers" in cli("diff", "a", "b", status=1).stdout
