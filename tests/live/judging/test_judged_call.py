"""Judging PyTorch's calls while a model trains."""

import copy
import ctypes

import pytest

import optrace
from watch_support import kernels, only_failure

torch = pytest.importorskip("torch")
nn = torch.nn
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def small_convnet():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(36, 8), nn.LayerNorm(8), nn.Linear(8, 3))


def train(model, dtype=torch.float32, device="cpu", steps=2):
    """Train a copy of the model. Return all that a program could notice."""
    model = copy.deepcopy(model).to(device, dtype)
    torch.manual_seed(1)
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimiser.zero_grad()
        images, labels = torch.randn(6, 3, 8, 8).to(device, dtype), torch.randint(3, (6,)).to(device)
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
    gradients = [parameter.grad for parameter in model.parameters()]
    return [tensor.cpu() for tensor in (loss.detach(), *model.state_dict().values(), *gradients, torch.get_rng_state())]


def are_identical(first, second):
    return all(map(torch.equal, first, second))


def under_a_plain_hook(function, *args, **kwargs):
    with optrace.capture(1, dir="plain", hooks=["torch"], ops="none"):
        return function(*args, **kwargs)


@pytest.mark.parametrize("hook", ["torch", "modules"])
def test_training_is_the_same_while_every_call_runs_twice(hook, device):
    model = small_convnet()
    with optrace.watch(hooks=[hook]) as results:
        watched = train(model, device=device)
    assert results, str(results)
    assert are_identical(watched, under_a_plain_hook(train, model, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float64_raises_no_alarm_on_a_healthy_step(dtype):
    model = small_convnet()
    with optrace.watch(ref="float64", hooks=["torch"]) as results:
        watched = train(model, dtype, steps=1)
    assert results, str(results)
    assert results.counts["pass"] > 100
    assert are_identical(watched, under_a_plain_hook(train, model, dtype, steps=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float64_judges_a_call_on_a_large_weight(dtype):
    weight, rows = torch.randn(1024, 1024).to(dtype).T, torch.tensor([3, 1000])
    counts = []
    for shift in (0, 1):
        kernel = kernels("aten.index_select", lambda x, dim, index, shift=shift: x[index + shift].contiguous())
        with optrace.watch(kernel, "float64", hooks=["torch"]) as results:
            weight.index_select(0, rows)
        counts.append(results.counts)
    assert counts == [{"pass": 1}, {"fail": 1}]


def test_only_pytorchs_own_cpu_kernel_is_excused_for_its_sums_in_16_bits():
    def backward():
        torch.manual_seed(0)
        nn.Embedding(2, 64).bfloat16()(torch.arange(512) % 2).backward(torch.randn(512, 64).bfloat16())

    op = "aten.embedding_dense_backward"
    with optrace.watch(ref="float64", hooks=["torch"], ops=op) as own:
        backward()
    same_sums = kernels(op, lambda *args: torch.ops.aten.embedding_dense_backward(*args))
    with optrace.watch(same_sums, "float64", hooks=["torch"], ops=op) as users:
        backward()
    assert (own.counts, users.counts) == ({"ran": 1}, {"fail": 1})


def test_an_op_that_does_not_repeat_its_results_fails_against_itself(sim):
    drift = iter(range(100))
    x = torch.ones(40).to(sim)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("erfc", lambda x: x + next(drift), "PrivateUse1")
        with optrace.watch(hooks=["torch"]) as results:
            x.erfc().exp_()
    assert results.counts == {"pass": 1, "fail": 1} and only_failure(results).op == "aten.erfc.default"


def test_float64_catches_a_device_whose_op_is_wrong(sim):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tanh", lambda x: x.clamp(-1, 1), "PrivateUse1")
        with optrace.watch(ref="float64", hooks=["torch"]) as results:
            torch.randn(40).to(sim).tanh().exp()
    assert only_failure(results).op == "aten.tanh.default"


def test_a_kernel_that_vandalises_everything_changes_nothing_in_the_program():
    def vandal(bias, x, weight):
        result = torch.addmm(bias, x, weight)
        ctypes.memset(weight.data_ptr(), 0, 8)
        x.zero_()
        torch.manual_seed(99)
        return result + torch.rand(1)

    model = small_convnet()
    with optrace.watch(kernels("aten.addmm", vandal), hooks=["torch"]) as results:
        watched = train(model)
    assert results.counts["fail"] == 4 and len(optrace.load("gen_case")) == 2
    assert "in 6," in results.failures[0].reason
    assert are_identical(watched, under_a_plain_hook(train, model))


def test_a_kernel_that_returns_its_input_where_a_new_tensor_is_promised_fails():
    with optrace.watch(kernels("aten.clone", lambda x, **_: x), hooks=["torch"]) as results:
        torch.ones(3).clone()
    assert only_failure(results).cause == "aliasing"


def test_buffers_for_results_are_judged_whether_or_not_they_are_resized():
    def writes_half(x, *, out):
        out.resize_(x.shape)[:2] = x[:2].exp()
        return out

    x = torch.zeros(4)
    for out in (torch.empty(0), torch.ones(4)):
        with optrace.watch(kernels("aten.exp.out", writes_half), hooks=["torch"]) as results:
            torch.exp(x, out=out)
        assert results.counts["fail"] == 1 and out.tolist() == [1, 1, 1, 1]


@optrace.op("cube")
def cube(x):
    return x**3


def cube_kernel(slope):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope * ctx.saved_tensors[0] ** 2

    return lambda x: Cube.apply(x)


@pytest.mark.parametrize("slope", [3, 2])
def test_the_backward_pass_of_a_decorated_op_is_judged_unseen_by_checkpointing(slope, device):
    def gradient():
        x = torch.linspace(-1, 1, 9).to(device).requires_grad_()
        checkpoint(lambda x: cube(x.sin()).cos(), x, use_reentrant=False).sum().backward()
        return x.grad.cpu()

    with optrace.watch(kernels("cube", cube_kernel(slope)), sample=1) as results:
        watched = gradient()
    assert torch.equal(watched, gradient())
    assert bool(results) == (slope == 3) and all(failure.is_in_backward for failure in results.failures)


def test_a_kernel_for_a_layer_gets_a_copy_of_the_layer():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(4, 4)

        def forward(self, x):
            return self.up(x).sigmoid()

    def spoils_the_weight(self, x):
        result = self.up(x).sigmoid()
        self.up.weight.data.zero_()
        return result

    gate, x = Gate(), torch.randn(2, 4)
    with optrace.watch(kernels("Gate", lambda self, x: 1 / (1 + (-self.up(x)).exp())), hooks=["modules"]) as right:
        gate(x)
    with optrace.watch(kernels("Gate", spoils_the_weight), hooks=["modules"]) as wrong, torch.no_grad():
        gate(x)
    assert right.counts == {"pass": 1, "skipped": 1}, str(right)
    assert "self.up.weight changed" in only_failure(wrong).reason and gate.up.weight.any()


def test_a_kernel_that_faults_its_device_is_named(sim):
    def faults(x):
        torch.sim.fault()
        return x

    x = torch.ones(2).to(sim)
    with optrace.watch(kernels("cube", faults)) as results:
        cube(x)
    assert only_failure(results).status == "crash"
    assert [case.status for case in optrace.load("gen_case")] == ["unfinished"]


def test_a_kernel_gets_the_pool_itself_and_the_rows_are_put_back(device):
    @optrace.op("add_to_pages", args=lambda pool, pages, x: {"pool": optrace.Arg(rows=pages)})
    def add_to_pages(pool, pages, x):
        pool[pages] += x

    addresses = []

    def kernel(pool, pages, x):
        addresses.append(pool.data_ptr())
        pool[pages] += x * (2 if pages[0] == 5 else 1)

    pool = torch.zeros(1000, 256).to(device)
    with optrace.watch(kernels("add_to_pages", kernel)) as results:
        for pages in ([3, 9], [5, 9]):
            add_to_pages(pool, torch.tensor(pages).to(device), torch.ones(256).to(device))
    assert results.counts == {"pass": 1, "fail": 1} and addresses[0] == pool.data_ptr()
    assert pool.cpu()[:10, 0].tolist() == [0, 0, 0, 1, 0, 1, 0, 0, 0, 2] and pool._version == 2
    (case,) = optrace.load("gen_case")
    assert case.record.tensors["pool"].touched_rows == (5, 9) and optrace.check(case, kernel).status == "fail"


def test_jax_arrays_are_judged_and_traced_calls_are_counted():
    jax = pytest.importorskip("jax")
    with optrace.watch(kernels("cube", lambda x: x * x * (x if len(x) == 3 else 1))) as results:
        cube(jax.numpy.arange(3.0)), cube(jax.numpy.arange(4.0)), jax.jit(cube)(jax.numpy.arange(3.0))
    assert results.counts == {"pass": 1, "fail": 1, "skipped": 1}
