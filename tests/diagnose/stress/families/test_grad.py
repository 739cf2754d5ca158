"""The family `grad` stresses the backward pass."""

import pytest

from stress_support import stress

torch = pytest.importorskip("torch")


def square(x):
    return x * x


def square_with(backward):
    """Return a kernel that squares its input, and whose gradient is `backward(x, incoming)`."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, incoming):
            return backward(*context.saved_tensors, incoming)

    return lambda x: Square.apply(x)


def needing_gradients():
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)


@pytest.mark.parametrize(
    ("backward", "reason"),
    [
        (lambda x, dy: 2 * x * dy.as_strided(x.shape, x.stride()), "needs an incoming gradient that is transposed"),
        (lambda x, dy: dy.mul_(2 * x), "overwrote the incoming gradient"),
        (lambda x, dy: 2 * x * dy * (torch.arange(x.shape[1]) < 128), "x.shape[1] = 129; 128 passes"),
        (lambda x, dy: 2 * x.clamp(-20, 20) * dy, "needs values of about"),
    ],
)
def test_a_fault_of_the_backward_pass_is_found(backward, reason):
    verdict = stress(square, square_with(backward), needing_gradients(), only="grad")
    assert verdict.status == "fail"
    assert reason in verdict.reason


def test_a_right_backward_pass_passes():
    assert stress(square, square_with(lambda x, dy: 2 * x * dy), needing_gradients(), only="grad")


def test_a_kernel_without_a_graph_fails_only_if_gradients_are_insisted_on():
    def kernel(x):
        return x.detach() ** 2

    assert stress(square, kernel, needing_gradients(), only="grad").status == "skipped"
    assert stress(square, kernel, needing_gradients(), only="grad", grad=True).status == "fail"
