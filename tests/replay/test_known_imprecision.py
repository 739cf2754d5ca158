"""PyTorch's CPU kernels that keep their sums in 16 bits are not failed for that. No other kernel is excused."""

import pytest

import optrace

torch = pytest.importorskip("torch")

from support import rows  # noqa: E402


def test_replay_excuses_only_pytorchs_own_kernel_as_watch_does():
    torch.manual_seed(0)
    with optrace.capture(2, hooks=["torch"], ops="aten.embedding_dense_backward;aten.native_layer_norm_backward"):
        layers = torch.nn.Sequential(torch.nn.Embedding(2, 16), torch.nn.LayerNorm(16)).bfloat16()
        layers(torch.arange(2048) % 2).backward(1 + torch.randn(2048, 16).bfloat16())
    verdicts = rows("replay", "--ref", "float64", status=2)
    assert [(row["status"], "sums in 16 bits" in row["reason"]) for row in verdicts] == [("ran", True)] * 2
    (case,) = (case for case in optrace.load() if "embedding" in case.op)
    same_sums = optrace.check(case, lambda *args: torch.ops.aten.embedding_dense_backward(*args), ref="float64")
    assert same_sums.status == "fail"
