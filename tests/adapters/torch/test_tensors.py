"""Decorated ops on PyTorch tensors."""

import pytest

import optrace
from optrace import check
from support import python, record, write

torch = pytest.importorskip("torch")


@optrace.op
def shifted(x, by=1):
    return x + by


@pytest.mark.parametrize("mode", [0, 2])
def test_a_compiled_caller_is_one_graph(mode):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(lambda x: shifted(x).sin(), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    x = torch.randn(3)
    with optrace.capture(mode):
        assert torch.equal(compiled(x), (x + 1).sin())
    assert torch.equal(compiled(x), (x + 1).sin())
    assert len(graphs) <= 2


def test_many_ops_compile_in_a_fresh_process_with_capture_on():
    program = """
        import optrace, torch
        for i in range(12):
            scope = {}
            exec(f"def op{i}(x, by={i}): return x + by", scope)
            op = torch.compile(optrace.op(scope[f"op{i}"]), fullgraph=True, backend="eager")
            assert op(torch.zeros(1)) == i
    """
    assert "could not record" not in python(write("program.py", program), GEN_CASE=2).stderr


def test_gradients_and_random_streams_are_untouched():
    def run(mode):
        torch.manual_seed(0)
        x = torch.randn(900, requires_grad=True)
        with optrace.capture(mode):
            shifted(x.exp()).square().sum().backward()
        return x.grad.tolist(), torch.get_rng_state().tolist()

    assert run(0) == run(2)


def test_reading_leaves_storages_resizable_and_freed_ones_freed():
    x, freed = torch.ones(4), torch.ones(100)[10:]
    freed.untyped_storage().resize_(0)
    case = record(lambda x, freed: None, x, freed)
    assert x.resize_(10**4).numel() == 10**4
    assert freed.untyped_storage().nbytes() == 0
    assert "freed" in case.record.tensors["freed"].stored_values.omitted


def test_lazy_views_and_channels_last_come_back():
    z = torch.randn(2, 3, 4, 5, dtype=torch.complex64)
    for x in (z.conj(), z.conj().imag, z.real.contiguous(memory_format=torch.channels_last)):
        case = record(shifted, x)
        rebuilt = case.arguments()[0][0]
        assert (rebuilt.is_conj(), rebuilt.is_neg(), rebuilt.stride()) == (x.is_conj(), x.is_neg(), x.stride())
        assert torch.equal(rebuilt, x)
        assert check(case, shifted, ref=optrace.implements("shifted", framework="numpy")(lambda x: x + 1))


def test_a_write_that_the_version_counter_misses_is_recorded():
    x = torch.zeros(5000)
    with optrace.capture(2):
        shifted(x)
        x.data.add_(1)
        shifted(x)
    assert sorted(case.result()[0].item() for case in optrace.load()) == [1, 2]


UNUSUAL = {
    "meta": lambda: torch.ones(3, device="meta"),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "mkldnn": lambda: torch.eye(3).to_mkldnn(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "quantised": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "fake": lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(3)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_tensors_are_described_and_say_why_not(kind):
    verdict = check(record(lambda x: x, UNUSUAL[kind]()), lambda x: x)
    assert verdict.status == "skipped"
    assert "cannot be rebuilt" in verdict.reason


def test_a_dtensor_is_described():
    program = """
        import optrace, torch, torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        x = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        assert optrace.op(torch.neg)(x).full_tensor().sum() == -4
    """
    python(write("program.py", program), GEN_CASE=2, GLOO_SOCKET_IFNAME="lo")
    assert "DTensor" in check(optrace.load()[0], torch.neg).reason


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize, torch.func.jacrev, torch.func.jacfwd])
def test_transforms_give_the_same_result_and_no_wrong_value(transform):
    x = torch.randn(3, 2)
    with optrace.capture(2):
        captured = transform(shifted)(x)
    assert torch.equal(captured, transform(shifted)(x))
    assert not optrace.load()[0].record.has_exact_inputs


def test_autograd_state_comes_back():
    def gradient(x, y):
        y.mul_(2)
        return torch.autograd.grad((x * x).sum(), x)

    x = torch.randn(3, requires_grad=True)
    assert check(record(gradient, x, x * 1), gradient)


def test_an_out_argument_may_be_resized():
    def into(x, out):
        return torch.add(x, 1, out=out)

    assert check(record(into, torch.ones(5000), torch.empty(0)), into)
