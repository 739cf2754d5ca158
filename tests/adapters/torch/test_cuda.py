"""These need a GPU."""

import pytest

import optrace
from optrace import check
from support import record, rows

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@optrace.op
def shifted(x):
    return x + 1


def test_values_are_read_in_stream_order():
    x = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        case = record(shifted, x.fill_(3))
    assert (case.arguments()[0][0] == 3).all()
    assert (case.result() == 4).all()


def test_graph_capture_gets_descriptors_only(monkeypatch):
    monkeypatch.setenv("GEN_CASE_SYNC", "1")
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with optrace.capture(2), torch.cuda.graph(graph):
        y = shifted(x)
    graph.replay()
    assert (y == 2).all()
    assert "graph" in optrace.load()[0].record.tensors["x"].stored_values.omitted


def test_mode_1_never_waits_for_the_device():
    x = torch.ones(8, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert record(shifted, x, mode=1).record.tensors["x"].device == "cuda:0"
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("recorded", "replayed"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_capture_on_one_device_and_replay_on_another(recorded, replayed):
    seen = []
    case = record(shifted, torch.randn(6, 8, device=recorded)[1:, ::2])
    assert check(case, lambda x: seen.append((x.device.type, x.stride())) or x + 1, device=replayed)
    assert seen == [(replayed, (8, 2))]


def test_the_backward_pass_is_seen_on_autograds_threads():
    x = torch.ones(3, device="cuda", requires_grad=True)
    with optrace.capture(2, hooks=["torch"]):
        x.tanh().sum().backward()
    assert "aten.tanh_backward.default" in [row["op"] for row in rows("log")]
