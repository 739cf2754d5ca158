import pytest

import optrace
from gradient_support import gate, gate_inputs, gate_kernel, normal, torch, with_backward
from support import record


def test_no_gradient_is_the_same_as_zeros():
    def first(x, unused):
        return x * 2

    case = record(first, normal(4, 6), normal(3))
    with_zeros = with_backward(first, lambda incoming, x, unused: (incoming * 2, torch.zeros_like(unused)))
    with_ones = with_backward(first, lambda incoming, x, unused: (incoming * 2, torch.ones_like(unused)))
    assert optrace.check(case, with_zeros, ref=first, grad=True)
    assert optrace.check(case, first, ref=with_zeros, grad=True)
    assert optrace.check(case, with_ones, ref=first).reason.startswith("the gradient of unused:")


def root(x):
    """Autograd gives NaN where `x` is negative."""
    return torch.where(x > 0, x.sqrt(), 0)


def test_nan_in_the_reference_is_not_compared_and_the_rest_is():
    def safe_root(x):
        return torch.where(x > 0, x.abs().sqrt(), 0)

    case = record(root, normal(4, 6))
    verdict = optrace.check(case, safe_root, ref=root)
    assert verdict and "the reference's gradient of x has NaN or Inf" in verdict.notes[-1]
    wrong = with_backward(safe_root, lambda incoming, x: incoming / x.abs().sqrt())
    assert optrace.check(case, wrong, ref=root).status == "fail"
    assert "nan" in optrace.check(case, root, ref=safe_root).reason


def shifted_softmax(x, shift):
    """The shift changes nothing, like the bias of the keys in attention."""
    return (x + shift).softmax(-1)


def softmax_in_double(x, shift):
    shifted = x.double() + shift.double()
    return (shifted - shifted.logsumexp(-1, keepdim=True)).exp().to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("other", [softmax_in_double, lambda x, shift: shifted_softmax(x, shift.detach())])
def test_a_gradient_that_is_zero_in_theory_may_be_noise_and_no_more(other, dtype):
    def too_large(x, shift):
        return shifted_softmax(x, with_backward(torch.clone, lambda incoming, _: incoming + 0.1)(shift))

    case = record(shifted_softmax, normal(40, 64, dtype=dtype), normal(40, 1, dtype=dtype) / 8)
    for kernel, reference in [(shifted_softmax, other), (other, shifted_softmax)]:
        verdict = optrace.check(case, kernel, ref=reference)
        assert verdict and not any("kink" in note for note in verdict.notes)
    assert "the gradient of shift" in optrace.check(case, too_large, ref=other).reason


def test_a_float32_weight_may_get_its_gradient_from_bfloat16_values():
    def scale(x, weight):
        return (x.to(weight.dtype).tanh() * weight).to(x.dtype)

    def rounds_first(x, weight):
        return (x.tanh() * weight).to(x.dtype)

    case = record(scale, normal(24, 40, dtype=torch.bfloat16), normal(40, seed=1))
    assert optrace.check(case, rounds_first, ref=scale)


def test_only_the_forward_pass_runs_under_autocast(device):
    def project(x, weight):
        return x @ weight

    def forgets_to_cast(incoming, x, weight):
        return incoming @ weight.T, x.T @ incoming

    def casts(incoming, x, weight):
        return forgets_to_cast(incoming.to(x.dtype), x, weight)

    with torch.autocast(device, torch.bfloat16):
        case = record(project, normal(24, 40, device=device), normal(40, 16, seed=1, device=device))
    assert optrace.check(case, with_backward(project, casts), ref=project)
    assert optrace.check(case, with_backward(project, forgets_to_cast), ref=project).status == "error"
    halves = with_backward(project, lambda *tensors: tuple(gradient / 2 for gradient in casts(*tensors)))
    assert optrace.check(case, halves, ref=project).status == "fail"


def test_the_users_criteria_apply_to_gradients():
    case, kernel = record(gate, *gate_inputs()), gate_kernel(lambda of_x, of_weight: (of_x * 1.001, of_weight))
    assert optrace.check(case, kernel, ref=gate).status == "fail"
    assert optrace.check(case, kernel, ref=gate, criteria="diff1=3e-3")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reference", [None, "float64"])
def test_a_built_in_op_is_the_reference_for_its_gradients(reference, dtype):
    with optrace.capture(2, hooks="torch"):
        normal(24, 40, dtype=dtype, requires_grad=False).tanh()
    (case,) = optrace.load("gen_case", ops="aten.tanh")
    wrong = with_backward(torch.tanh, lambda incoming, x: incoming * (1 - x.tanh()))
    assert optrace.check(case, wrong, ref=reference)
    assert optrace.check(case, wrong, ref=reference, grad=True).is_in_backward
    assert optrace.check(case, ref=reference, grad=True)


def test_a_tiny_gradient_is_judged_at_its_own_size():
    def add_a_little(x, y):
        return x + 1e-9 * y

    case = record(add_a_little, normal(24, 40), normal(24, 40, seed=1))
    doubled = with_backward(add_a_little, lambda incoming, x, y: (incoming, 2e-9 * incoming))
    assert "the gradient of y" in optrace.check(case, doubled, ref=add_a_little).reason


def test_eigenvectors_of_other_signs_have_other_gradients():
    with optrace.capture(2, hooks="torch"):
        torch.linalg.eigh(normal(4, 4, requires_grad=False))
    (case,) = optrace.load("gen_case", ops="aten._linalg_eigh")

    def with_other_signs(*arguments):
        values, vectors = torch.ops.aten._linalg_eigh(*arguments)
        return values, -vectors

    verdict = optrace.check(case, with_other_signs, grad=True)
    assert verdict and "gradients were not checked" in verdict.notes[-1]
