"""What PyTorch's adapter must get right to send gradients back through a user's function."""

import pytest

import optrace
from gradient_support import gate, gate_gradients, gate_inputs, gate_kernel, normal, torch, with_backward
from support import record


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_kernel_may_use_a_checkpoint(is_reentrant):
    from torch.utils.checkpoint import checkpoint

    def checkpointed(kernel):
        return lambda x, weight: checkpoint(kernel, x, weight, use_reentrant=is_reentrant)

    case = record(gate, *gate_inputs())
    verdict = optrace.check(case, checkpointed(gate_kernel()), ref=gate)
    assert (verdict.status, verdict.notes) == ("pass", [])
    assert not optrace.check(case, checkpointed(gate_kernel(lambda of_x, of_weight: (-of_x, of_weight))), ref=gate)


def test_a_kernel_may_put_a_weights_gradient_straight_into_its_grad():
    def kernel(x, weight):
        def backward(incoming, x, _weight):
            of_x, weight.grad = gate_gradients(incoming, x, weight)
            return of_x, None

        return with_backward(gate, backward)(x, weight)

    assert optrace.check(record(gate, *gate_inputs()), kernel, ref=gate).notes == []


def test_the_users_own_parameters_get_no_gradient():
    layer = torch.nn.Linear(6, 3)
    case = record(lambda x: layer(x), normal(4, 6))
    assert optrace.check(case, layer, ref=lambda x: x @ layer.weight.to(x).T + layer.bias).notes == []
    assert layer.weight.grad is None


def test_a_sparse_gradient_is_compared_by_its_values():
    def embed(table, ids):
        return table[ids]

    case = record(embed, normal(9, 4), torch.tensor([3, 1, 3, 8]))
    assert optrace.check(case, lambda table, ids: torch.nn.functional.embedding(ids, table, sparse=True), ref=embed)


def test_an_op_that_autograd_cannot_differentiate_is_forward_only():
    def zeta(x):
        return torch.special.zeta(x.abs() + 2, 1)

    assert "forward only" in optrace.check(record(zeta, normal(4)), lambda x: zeta(x), ref=zeta).notes[0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_judged_whatever_the_callers_mode(mode):
    case = record(gate, *gate_inputs())
    with mode():
        assert optrace.check(case, gate_kernel(), ref=gate).notes == []
        assert not optrace.check(case, gate_kernel(lambda of_x, of_weight: (-of_x, of_weight)), ref=gate)


def test_a_case_from_a_device_is_judged_there(device):
    case = record(gate, *gate_inputs(device=device))
    assert optrace.check(case, gate_kernel(), ref=gate).notes == []
    assert optrace.check(case, gate_kernel(lambda of_x, of_weight: (of_x, -of_weight)), ref=gate).is_in_backward
