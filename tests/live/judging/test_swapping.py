"""`swap=True`: the program goes on with the kernel's results."""

import numpy as np
import pytest

import optrace
from watch_support import kernels, only_failure


@optrace.op("double")
def double(x):
    return x * 2


def test_the_program_gets_the_kernels_results_right_or_wrong_and_the_case_has_the_ops():
    with optrace.watch(kernels("double", lambda x: x * 3), swap=True, sample=1) as results:
        outputs = [double(np.ones(2))[0] for _ in range(3)]
    assert outputs == [3, 3, 3] and results.counts == {"fail": 2, "skipped": 1}
    (case,) = optrace.load("gen_case")
    assert case.result().tolist() == [2, 2]


def test_a_declined_call_falls_back_with_its_inputs_whole_and_is_counted():
    def declines_late(x):
        x[0] = 50
        raise optrace.Unsupported("too late")

    with optrace.watch(kernels("double", declines_late), swap=True) as results:
        assert double(np.ones(2)).tolist() == [2, 2]
    assert results.counts == {"skipped": 1} and "declined" in str(results)


def test_the_kernels_exception_reaches_the_program():
    with optrace.watch(kernels("double", lambda x: x[9]), swap=True) as results, pytest.raises(IndexError):
        double(np.ones(2))
    assert only_failure(results).status == "error"


@pytest.mark.parametrize(("clobbers", "status"), [((), "fail"), (["x"], "pass")])
def test_a_write_to_an_input_does_not_reach_the_program(clobbers, status):
    x = np.ones(3)
    with optrace.watch(kernels("double", lambda x: np.multiply(x, 2, out=x), clobbers=clobbers), swap=True) as results:
        assert double(x).tolist() == [2, 2, 2]
    assert x.tolist() == [1, 1, 1] and results.counts == {status: 1}


def test_a_kernel_may_call_the_op_that_it_replaces():
    with optrace.watch(kernels("double", lambda x: double(x) + 0), swap=True) as results:
        assert double(np.ones(1))[0] == 2
    assert results.counts == {"pass": 1}


def silu_kernel(torch, backward_factor):
    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x / (1 + (-x).exp())

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return backward_factor * gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))

    return lambda x: Silu.apply(x)


def train(torch, activation):
    """Return the parameters after a few steps, their last gradients, and the random stream."""
    torch.manual_seed(0)
    first, second = torch.nn.Linear(5, 8), torch.nn.Linear(8, 1)
    parameters = [*first.parameters(), *second.parameters()]
    for _ in range(3):
        hidden = torch.nn.functional.dropout(first(torch.randn(4, 5)), 0.1)
        gradients = torch.autograd.grad(second(activation(hidden) + hidden).square().mean(), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.data -= 0.1 * gradient
    return torch.cat([tensor.flatten() for tensor in (*parameters, *gradients, torch.rand(1))])


@pytest.mark.parametrize("hook", [None, "modules"])
@pytest.mark.parametrize("backward_factor", [1, 1.5])
def test_a_model_trains_as_if_the_kernel_were_wired_in_by_hand(hook, backward_factor):
    torch = pytest.importorskip("torch")
    kernel = silu_kernel(torch, backward_factor)
    if hook:
        original, module = torch.nn.SiLU(), kernels("SiLU", lambda self, x: kernel(x))
    else:
        original, module = optrace.op("silu")(lambda x: x * x.sigmoid()), kernels("silu", kernel)
    with optrace.watch(module, swap=True, hooks=[hook] if hook else []) as results:
        swapped = train(torch, original)
    assert torch.equal(swapped, train(torch, kernel))
    assert torch.allclose(swapped, train(torch, original), atol=1e-5) == (backward_factor == 1)
    assert bool(results) == (backward_factor == 1), str(results)


def test_below_autograd_a_kernels_own_backward_is_said_to_be_unused():
    torch = pytest.importorskip("torch")
    with optrace.watch(kernels("aten.silu", silu_kernel(torch, 5)), swap=True, hooks=["torch"]) as results:
        swapped = train(torch, torch.nn.functional.silu)
    assert torch.allclose(swapped, train(torch, torch.nn.functional.silu), atol=1e-5)
    notes = [note for verdict, _ in results.tallies for note in verdict.notes]
    assert any("own backward pass was not used" in note for note in notes)
