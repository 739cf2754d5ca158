"""Repro scripts for faults in a backward pass. They run in a Python without optrace and its libraries."""

import pytest

import optrace
from gradient_support import KERNEL_SOURCE, gate, gate_inputs, normal, torch
from optrace.replay.gradients.incoming import with_incoming_layout
from repro_support import fails_until_fixed
from support import record, write

RIGHT = KERNEL_SOURCE.format("pass")
REFERENCE = "def gate(x, weight): return x.tanh() * weight"


@pytest.mark.parametrize(
    ("dtype", "fault", "shown"),
    [
        (torch.bfloat16, "of_weight = of_weight * 1.1", "FAIL gate: the gradient of weight:"),
        (torch.float32, "ctypes.string_at(0)", "CRASH gate: killed its process with SIGSEGV in the backward pass"),
    ],
)
def test_a_fault_in_the_backward_pass_shows_until_it_is_fixed(dtype, fault, shown):
    case = record(gate, *gate_inputs(dtype=dtype))
    assert shown in fails_until_fixed(
        case, KERNEL_SOURCE.format(fault), RIGHT, "--ref", write("reference.py", REFERENCE)
    )


def test_a_script_insists_on_gradients_and_knows_the_kinks():
    x = normal(6, 8, dtype=torch.bfloat16, requires_grad=False)
    x[::2] = 0
    source = "def relu(x): return x.{}"
    flags = ["--grad", "--ref", write("reference.py", source.format("relu()"))]
    case = record(optrace.op("relu")(torch.relu), x)
    shown = fails_until_fixed(case, source.format("detach().relu()"), source.format("clamp(min=0)"), *flags)
    assert "gives no gradient" in shown


def test_a_layout_of_the_incoming_gradient_needs_no_reference(tmp_path):
    case = with_incoming_layout(record(gate, *gate_inputs()), "transposed").save(tmp_path / "kept")
    wrong = KERNEL_SOURCE.format("of_x = of_x * incoming.is_contiguous()")
    assert "the gradient of x" in fails_until_fixed(case, wrong, RIGHT)
