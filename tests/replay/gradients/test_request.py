import pytest

import optrace
from gradient_support import gate, gate_inputs, gate_kernel, normal, torch, with_backward
from support import record


def double_and_sum(x):
    return x * 2, x.sum(-1), x.argmax(-1)


def kernel_with(backward):
    return with_backward(double_and_sum, lambda of_double, of_sum, _of_index, x: backward(of_double, of_sum))


def without_graph_for_the_sum(x):
    return x * 2, x.sum(-1).detach(), x.argmax(-1)


def test_a_gradient_is_sent_into_each_float_output():
    case = record(double_and_sum, normal(4, 6))
    assert optrace.check(case, kernel_with(lambda first, second: first * 2 + second[:, None]), ref=double_and_sum)
    verdict = optrace.check(case, kernel_with(lambda first, second: first * 2), ref=double_and_sum)
    assert verdict.status == "fail" and verdict.reason.endswith("; it is wrong only for a gradient into result[1]")


def test_outputs_of_one_shape_get_different_gradients():
    def both(x):
        return x * 2, x * 3

    swapped = with_backward(both, lambda first, second, x: second * 2 + first * 3)
    assert optrace.check(record(both, normal(4, 6)), swapped, ref=both).status == "fail"


def test_an_output_that_had_no_graph_in_the_recorded_call_gets_no_gradient():
    case = record(without_graph_for_the_sum, normal(4, 6))
    verdict = optrace.check(case, kernel_with(lambda first, second: first * 2), ref=double_and_sum, grad=True)
    assert (verdict.status, verdict.notes) == ("pass", [])


def test_an_output_with_a_graph_on_one_side_is_noted():
    case = record(double_and_sum, normal(4, 6))
    for kernel, reference in [(without_graph_for_the_sum, double_and_sum), (double_and_sum, without_graph_for_the_sum)]:
        verdict = optrace.check(case, kernel, ref=reference)
        assert verdict and "result[1] has" in verdict.notes[0]
    assert optrace.check(case, without_graph_for_the_sum, ref=double_and_sum, grad=True).status == "fail"


def test_outputs_pair_by_name_or_else_by_position():
    def named(x):
        return {"low": x * 2, "high": x * 3}

    case = record(named, normal(4, 6))
    assert optrace.check(case, lambda x: {"high": x * 3, "low": x + x}, ref=named).notes == []
    assert optrace.check(case, named, ref=lambda x: (x + x, x * 3)).notes == []


@pytest.mark.parametrize("returns_input", [True, False])
@pytest.mark.parametrize("grad", [True, False])
def test_the_gradient_of_an_op_in_place_is_that_of_the_values_before_it(returns_input, grad):
    def scale_(x, factor):
        x.mul_(factor)
        return x if returns_input else None

    def kernel_for(error):
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(context, x, factor):
                context.mark_dirty(x)
                context.save_for_backward(x.clone(), factor)
                return x.mul_(factor)

            @staticmethod
            def backward(context, incoming):
                x, factor = context.saved_tensors
                return incoming * factor * error, incoming * x

        def kernel(x, factor):
            Scale.apply(x, factor)
            return x if returns_input else None

        return kernel

    case = record(scale_, normal(4, 6, requires_grad=not grad) * 1, normal(4, 6, seed=1, requires_grad=not grad))
    right = optrace.check(case, kernel_for(1), ref=scale_, grad=grad)
    assert (right.status, right.notes) == ("pass", [])
    assert "the gradient of x:" in optrace.check(case, kernel_for(2), ref=scale_, grad=grad).reason


def test_a_tensor_that_is_passed_twice_gets_the_sum_of_both_gradients():
    def product(a, b):
        return a * b

    x = normal(4, 6)
    case = record(product, x, x)
    assert optrace.check(case, with_backward(product, lambda g, a, b: (g * b, g * a)), ref=product)
    assert optrace.check(case, with_backward(product, lambda g, a, b: (g * b, None)), ref=product).status == "fail"


def test_views_of_one_tensor_and_broadcast_inputs_each_get_their_own_gradient():
    def product(a, b, c):
        return a * b * c

    case = record(product, *normal(4, 12).chunk(2, -1), normal(1, 6, seed=1).expand(4, 6))
    right = with_backward(product, lambda g, a, b, c: (g * b * c, g * a * c, g * a * b))
    wrong = with_backward(product, lambda g, a, b, c: (g * b * c, g * b * c, g * a * b))
    assert optrace.check(case, right, ref=product)
    assert optrace.check(case, wrong, ref=product).reason.startswith("the gradient of b:")


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(normal(40, seed=1))
        self.norm = torch.nn.BatchNorm1d(40)
        self.register_buffer("shift", torch.ones(40))

    @optrace.op
    def forward(self, x):
        return gate(self.norm(x), self.weight) + self.shift


@pytest.mark.parametrize("grad", [False, True])
def test_the_parameters_of_a_module_get_gradients_and_its_buffers_do_not(grad):
    def forward_with(kernel):
        return lambda self, x: kernel(self.norm(x), self.weight) + self.shift.detach()

    case = record(Layer.forward, Layer(), gate_inputs()[0])
    right = optrace.check(case, forward_with(gate_kernel()), ref=Layer.forward, grad=grad)
    assert (right.status, right.notes) == ("pass", [])
    wrong = forward_with(gate_kernel(lambda of_x, of_weight: (of_x, of_weight * 0.99)))
    assert optrace.check(case, wrong, ref=Layer.forward, grad=grad).reason.startswith("the gradient of self.weight:")
