"""A plain pass is never one that replay's judge would fail. On a device, it is judged there."""

import pytest

import optrace
from watch_support import BytesToHost, kernels, only_failure

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("hooks", [["torch"], []])
def test_only_a_few_numbers_cross_to_the_host(sim, monkeypatch, dtype, hooks):
    def split_product(a, b):
        return (a[:, :50].float() @ b[:50].float() + a[:, 50:].float() @ b[50:].float()).to(dtype)

    torch.manual_seed(0)
    a, b = torch.randn(64, 128).to(sim, dtype), torch.randn(128, 96).to(sim, dtype)
    product = torch.mm if hooks else optrace.op("product")(lambda a, b: a @ b)
    assert dtype != torch.float32 or not torch.equal(split_product(a, b), a @ b)
    crossed = BytesToHost(monkeypatch)
    with optrace.watch(kernels("aten.mm;product", split_product), hooks=hooks) as right:
        product(a, b)
    assert right.counts == {"pass": 1} and crossed.total < 100
    with optrace.watch(kernels("aten.mm;product", lambda a, b: a @ b * 1.02), hooks=hooks) as wrong:
        product(a, b)
    assert wrong.counts == {"fail": 1} and crossed.total > a.nbytes


@pytest.mark.parametrize("swap", [False, True])
def test_right_gradients_stay_on_the_device_too(sim, monkeypatch, swap):
    x = torch.randn(64, 128).to(sim).requires_grad_()
    square = optrace.op("square")(lambda x: x**2)
    crossed = BytesToHost(monkeypatch)
    with optrace.watch(kernels("square", lambda x: x * x), swap=swap) as right:
        square(x)
    assert right.counts == {"pass": 1} and crossed.total < 100 and x.grad is None
    with optrace.watch(kernels("square", lambda x: x * x.detach()), swap=swap) as wrong:
        square(x)
    assert [failure.is_in_backward for failure in wrong.failures] == [True]


@pytest.mark.parametrize(("factor", "status"), [(1.0, "pass"), (0.5, "fail")])
def test_a_small_step_on_a_device_is_judged_at_its_own_size(sim, factor, status):
    torch.manual_seed(0)
    weight, grad = torch.randn(2, 128, 256).to(sim)
    step = optrace.op("step")(lambda weight, grad: weight.sub_(1e-7 * grad))
    with optrace.watch(kernels("step", lambda weight, grad: weight.add_(grad, alpha=-1e-7 * factor))) as results:
        step(weight, 3 * grad)
    assert results.counts == {status: 1}


def spoil(expected, fault, eps):
    actual = expected.double()
    if fault == "scaled":
        actual *= 1 + 200 * eps
    elif fault == "small row":
        actual[3] *= 2
    elif fault == "small column":
        actual[:, 5] = 0
    elif fault == "NaN":
        actual[7, 7] = torch.nan
    elif fault == "mask":
        actual[0, 0] = -1e30
    return actual.to(expected.dtype)


@pytest.mark.parametrize("fault", ["scaled", "small row", "small column", "NaN", "mask"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_that_hides_among_larger_values_fails_as_it_does_on_the_host(sim, fault, dtype):
    expected = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    expected[3] *= 1e-3 if dtype == torch.float32 else 0.1
    expected[:, 5] *= 1e-3 if dtype == torch.float32 else 0.1
    expected[0, :3] = -torch.inf
    expected = expected.to(dtype)
    actual = spoil(expected, fault, torch.finfo(dtype).eps)
    counts = []
    for device in ("cpu", sim):
        with optrace.watch(kernels("given", lambda x, device=device: actual.to(device))) as results:
            optrace.op("given")(lambda x: x.clone())(expected.to(device))
        counts.append(results.counts)
    assert counts == [{"fail": 1}] * 2


def test_a_write_to_an_input_in_the_backward_pass_is_no_plain_pass(sim):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.x = x.data
            return x * x

        @staticmethod
        def backward(context, gradient):
            return context.x.mul_(2) * gradient

    x = torch.randn(64, 128).to(sim).requires_grad_()
    with optrace.watch(kernels("square", lambda x: Square.apply(x))) as results:
        optrace.op("square")(lambda x: x**2)(x)
    assert only_failure(results).is_in_backward


def test_rounding_on_the_host_passes_unless_the_criteria_forbid_it():
    torch.manual_seed(0)
    a, b = torch.randn(64, 128), torch.randn(128, 96)
    split_product = kernels("aten.mm", lambda a, b: a[:, :50] @ b[:50] + a[:, 50:] @ b[50:])
    for criteria, status in ((None, "pass"), ("exact", "fail")):
        with optrace.watch(split_product, hooks=["torch"], criteria=criteria) as results:
            torch.mm(a, b)
        assert results.counts == {status: 1}


def test_mild_noise_is_looked_into_once_and_a_later_fault_still_fails():
    torch.manual_seed(0)
    x, noise = torch.randn(2, 64, 96)
    eps = torch.finfo(torch.float32).eps
    factors = iter([1 + 6 * eps * noise] * 3 + [1 + 100 * eps + 6 * eps * noise])
    dtypes = []

    def reference(x):
        dtypes.append(x.dtype)
        return x.tanh()

    tanh = optrace.op("tanh")(reference)
    with optrace.watch(kernels("tanh", lambda x: x.tanh() * factor)) as results:
        for factor in factors:  # noqa: B007 - the kernel uses it
            float64_runs = dtypes.count(torch.float64)
            tanh(x)
    assert results.counts == {"pass": 3, "fail": 1} and float64_runs == 1
    assert sum(calls for verdict, calls in results.tallies if verdict.passed and verdict.notes) == 1
