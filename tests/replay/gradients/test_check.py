import numpy as np
import pytest

import optrace
from gradient_support import gate, gate_gradients, gate_inputs, gate_kernel, normal, torch, with_backward
from support import record

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", FLOATS)
def test_right_gradients_pass(dtype):
    verdict = optrace.check(record(gate, *gate_inputs(dtype=dtype)), gate_kernel(), ref=gate)
    assert (verdict.status, verdict.notes) == ("pass", [])


@pytest.mark.parametrize("mode", [1, 2])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "change"),
    [("x", lambda of_x, of_weight: (of_x * 1.05, of_weight)), ("weight", lambda of_x, of_weight: (of_x, -of_weight))],
)
def test_a_wrong_gradient_fails_and_names_its_input(name, change, dtype, mode):
    verdict = optrace.check(record(gate, *gate_inputs(dtype=dtype), mode=mode), gate_kernel(change), ref=gate)
    assert verdict.status == "fail"
    assert verdict.reason.startswith(f"the gradient of {name}:") and "also wrong" not in verdict.reason


def test_a_failure_names_the_other_wrong_gradients():
    kernel = gate_kernel(lambda of_x, of_weight: (2 * of_x, 2 * of_weight))
    assert optrace.check(record(gate, *gate_inputs()), kernel, ref=gate).reason.endswith("also wrong for weight")


def test_a_broadcast_that_is_not_summed_fails():
    def backward(incoming, x, weight):
        return gate_gradients(incoming, x, weight)[0], (incoming * x.tanh())[0]

    verdict = optrace.check(record(gate, *gate_inputs()), with_backward(gate, backward), ref=gate)
    assert verdict.status == "fail" and "gradient of weight" in verdict.reason


def test_a_gradient_that_is_wrong_in_one_dtype_fails_only_there():
    kernel = gate_kernel(lambda of_x, of_weight: (of_x, of_weight / 2 if of_x.dtype == torch.float16 else of_weight))
    verdicts = [optrace.check(record(gate, *gate_inputs(dtype=dtype)), kernel, ref=gate) for dtype in FLOATS]
    assert [verdict.status for verdict in verdicts] == ["pass", "pass", "fail", "pass"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_backward_pass_that_ignores_the_incoming_gradient_of_a_loss_fails(dtype):
    def loss(x):
        return x.square().sum()

    case = record(loss, normal(5, 7, dtype=dtype))
    assert optrace.check(case, with_backward(loss, lambda incoming, x: 2 * x * incoming), ref=loss)
    assert optrace.check(case, with_backward(loss, lambda incoming, x: 2 * x), ref=loss).status == "fail"


def forward_only(x, weight):
    return gate(x, weight).detach()


def not_implemented(*_):
    raise NotImplementedError("inference only")


def declined(*_):
    raise optrace.Unsupported("inference only")


@torch.library.custom_op("gradient_tests::gate", mutates_args=())
def gate_without_formula(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return gate(x, weight)


@optrace.implements("gate", framework="numpy")
def numpy_gate(x, weight):
    return np.tanh(x) * weight


@pytest.mark.parametrize(
    "kernel", [forward_only, with_backward(gate, not_implemented), gate_without_formula, numpy_gate]
)
def test_a_kernel_without_a_backward_pass_passes_with_a_note_unless_gradients_are_insisted_on(kernel):
    case = record(gate, *gate_inputs())
    verdict = optrace.check(case, kernel, ref=gate)
    assert verdict and "forward only" in verdict.notes[0]
    for reference in (gate, None):
        insisted = optrace.check(case, kernel, ref=reference, grad=True)
        assert insisted.status == "fail" and "no gradient for x, weight" in insisted.reason


def test_a_kernel_may_decline_the_backward_pass():
    case, kernel = record(gate, *gate_inputs()), with_backward(gate, declined)
    assert "forward only" in optrace.check(case, kernel, ref=gate).notes[0]
    assert optrace.check(case, kernel, ref=gate, grad=True).status == "skipped"


def broken(*_):
    raise ValueError("no such tile")


@pytest.mark.parametrize("reference", [None, numpy_gate, forward_only, with_backward(gate, broken)])
def test_gradients_that_no_reference_gives_are_noted_and_cannot_be_insisted_on(reference):
    case = record(gate, *gate_inputs())
    verdict = optrace.check(case, gate_kernel(), ref=reference)
    assert verdict and "gradients were not checked" in verdict.notes[0]
    insisted = optrace.check(case, gate_kernel(), ref=reference, grad=True)
    assert insisted.status == "ran" and insisted.needs_user_action


def test_a_backward_pass_that_raises_is_an_error_unless_the_reference_raises_too():
    case, kernel = record(gate, *gate_inputs()), with_backward(gate, broken)
    verdict = optrace.check(case, kernel, ref=gate)
    assert verdict.status == "error" and "in the backward pass: ValueError: no such tile" in verdict.reason
    assert "not checked" in optrace.check(case, kernel, ref=with_backward(gate, broken)).notes[0]


def test_a_call_that_needed_no_gradient_is_differentiated_only_if_that_is_insisted_on():
    calls = []

    def wrong(x, weight):
        calls.append(x)
        return gate_kernel(lambda of_x, of_weight: (of_x, None))(x, weight)

    with torch.no_grad():
        under_no_grad = record(gate, *gate_inputs())
    for case in (under_no_grad, record(gate, *gate_inputs(requires_grad=False))):
        calls.clear()
        verdict = optrace.check(case, wrong, ref=gate)
        assert (verdict.status, verdict.notes, len(calls)) == ("pass", [], 1)
        assert "the gradient of weight is missing" in optrace.check(case, wrong, ref=gate, grad=True).reason
        assert optrace.check(case, gate_kernel(), ref=gate, grad=True)


def test_a_frozen_input_needs_no_gradient():
    case = record(gate, normal(24, 40), normal(40, requires_grad=False))
    assert optrace.check(case, gate_kernel(lambda of_x, _: (of_x, None)), ref=gate)


def test_an_input_that_the_reference_cannot_differentiate_is_left_out():
    def loss(scores, targets, weight):
        return torch.nn.functional.cross_entropy(scores, targets, weight)

    def wrong(scores, targets, weight):
        return loss(with_backward(torch.clone, lambda incoming, _: incoming * 2)(scores), targets, weight)

    case = record(loss, normal(6, 5), torch.arange(6) % 5, torch.rand(5) + 1)
    verdict = optrace.check(case, lambda *inputs: loss(*inputs), ref=loss, grad=True)
    assert verdict and "no gradient for weight" in verdict.notes[0]
    assert "the gradient of scores" in optrace.check(case, wrong, ref=loss, grad=True).reason


def test_a_backward_pass_must_not_overwrite_a_saved_input_unless_it_declares_that():
    def backward(incoming, x, weight):
        of_x, of_weight = gate_gradients(incoming, x, weight)
        return x.data.copy_(of_x), of_weight

    def kernel(x, weight):
        return with_backward(gate, backward)(x, weight)

    case = record(gate, *gate_inputs())
    assert "the input x changed in the backward pass" in optrace.check(case, kernel, ref=gate).reason
    assert optrace.check(case, optrace.implements("gate", clobbers=["x"])(kernel), ref=gate)


def test_a_gradient_that_is_left_unwritten_fails():
    def skip_last_row(of_x, of_weight):
        buffer = torch.empty_like(of_x)
        buffer[:-1] = of_x[:-1]
        return buffer, of_weight

    assert "gradient of x" in optrace.check(record(gate, *gate_inputs()), gate_kernel(skip_last_row), ref=gate).reason


def test_a_backward_pass_that_writes_past_an_input_fails():
    def backward(incoming, x, weight):
        weight.data.as_strided((41,), (1,))[40] = 0
        return gate_gradients(incoming, x, weight)

    verdict = optrace.check(record(gate, *gate_inputs()), with_backward(gate, backward), ref=gate)
    assert verdict.reason == "the backward pass wrote after the end of weight"


@pytest.mark.parametrize("reference", [None, gate])
def test_a_kernel_must_give_gradients_even_if_its_values_cannot_be_compared(reference):
    case = record(optrace.op("gate", random=True)(lambda x, weight: gate(x, weight)), *gate_inputs())
    unpredictable = gate_kernel(lambda of_x, of_weight: (torch.rand_like(of_x), of_weight))
    assert optrace.check(case, unpredictable, ref=reference, grad=True).status == "ran"
    assert optrace.check(case, forward_only, ref=reference).status == "ran"
    assert "gives no gradient" in optrace.check(case, forward_only, ref=reference, grad=True).reason
