import pytest

import optrace
from gradient_support import normal, torch, with_backward
from support import record

DTYPES = [torch.float64, torch.float32, torch.bfloat16]


def check(reference, kernel, *inputs, **options):
    case = record(lambda *tensors: reference(*tensors), *(tensor.detach().requires_grad_() for tensor in inputs))
    return optrace.check(case, kernel, ref=reference, **options)


def with_zeros(dtype):
    x = normal(12, 20, dtype=dtype).detach()
    x[::3, ::2] = 0
    return x


def relu_with(at_zero, elsewhere=1.0):
    return with_backward(torch.relu, lambda incoming, x: incoming * torch.where(x == 0, at_zero, (x > 0) * elsewhere))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("at_zero", [0.5, 1.0])
def test_any_slope_between_the_two_sides_of_a_kink_is_valid(at_zero, dtype):
    verdict = check(torch.relu, relu_with(at_zero), with_zeros(dtype))
    assert verdict and any("kink" in note for note in verdict.notes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", [relu_with(2.0), relu_with(-1.0), relu_with(torch.nan), relu_with(1.0, 1.05)])
def test_a_kink_excuses_no_other_slope_and_no_other_element(kernel, dtype):
    assert check(torch.relu, kernel, with_zeros(dtype)).status == "fail"


def test_the_criterion_exact_allows_no_other_slope():
    assert check(torch.relu, relu_with(1.0), with_zeros(torch.float32), criteria="exact").status == "fail"


def test_abs_may_have_either_slope_at_zero():
    assert check(torch.abs, lambda x: torch.where(x >= 0, x, -x), with_zeros(torch.float32))


def with_ties(dtype):
    x = normal(6, 300, dtype=dtype).detach()
    x[0, [3, 50]] = 7
    x[1, [0, 9, 299]] = 6
    x[2] = 0.5
    return x


def even_split(x):
    return x.amax(-1)


def first_of_equals(x):
    return x.max(-1).values


def last_of_equals(x):
    return x.flip(-1).max(-1).values


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", [even_split, first_of_equals, last_of_equals])
@pytest.mark.parametrize("reference", [even_split, first_of_equals])
def test_tied_elements_may_share_their_gradient_in_any_way(reference, kernel, dtype):
    assert check(reference, kernel, with_ties(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_tied_elements_may_not_each_get_the_whole_gradient(dtype):
    to_each = with_backward(even_split, lambda incoming, x: incoming[:, None] * (x == x.amax(-1, keepdim=True)))
    assert check(even_split, to_each, with_ties(dtype)[:2]).status == "fail"


@pytest.mark.parametrize(("to_first", "to_second", "status"), [(1, 0, "pass"), (0, 1, "pass"), (1, 1, "fail")])
def test_a_tie_between_two_inputs_has_one_gradient(to_first, to_second, status):
    def backward(incoming, a, b):
        return incoming * ((a > b) + to_first * (a == b)), incoming * ((b > a) + to_second * (a == b))

    a, b = normal(50).detach(), normal(50, seed=1).detach()
    b[::7] = a[::7]
    assert check(torch.maximum, with_backward(torch.maximum, backward), a, b).status == status


def layer(x, weight, bias):
    return torch.relu(torch.nn.functional.linear(x, weight, bias))


def test_kinks_inside_an_op_are_found_too():
    padded = normal(16, 24).detach()
    padded[10:] = 0
    inputs = padded, normal(32, 24, seed=1), torch.zeros(32)
    assert check(layer, lambda x, weight, bias: (x @ weight.T + bias).clamp(min=0), *inputs)


@pytest.mark.parametrize(("factor", "status"), [(1.0, "pass"), (1.05, "fail"), (0.9, "fail")])
def test_rounding_may_cross_a_kink(factor, status):
    def rounds_first(x, weight, bias):
        weight = with_backward(torch.clone, lambda incoming, _: incoming * factor)(weight)
        return torch.relu(x[:, :32] @ weight.T[:32] + x[:, 32:] @ weight.T[32:] + bias)

    inputs = [
        normal(*shape, dtype=torch.bfloat16, seed=len(shape) + shape[0]) for shape in [(256, 64), (80, 64), (80,)]
    ]
    verdict = check(layer, rounds_first, *inputs)
    assert verdict.status == status
    assert any("kink" in note for note in verdict.notes) or "gradient of args[1]" in verdict.reason
