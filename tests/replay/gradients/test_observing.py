"""Gradients through the commands, whose kernels run in worker processes."""

import pytest

import optrace
from gradient_support import KERNEL_SOURCE, gate, gate_inputs
from support import cli, python, record, rows, statuses, write

FLAGS = ("--impl", "kernel.py", "--ref", "reference.py")
WRONG_WEIGHT = "of_weight = of_weight * 1.01"


def planted(fault, fault_in_reference="pass", **options):
    write("kernel.py", KERNEL_SOURCE.format(fault))
    write("reference.py", KERNEL_SOURCE.format(fault_in_reference))
    return record(gate, *gate_inputs(**options))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("ctypes.string_at(0)", "killed its process with SIGSEGV in the backward pass"),
        ("time.sleep(60)", "ran past the timeout of 5 s in the backward pass"),
    ],
)
def test_a_backward_pass_that_crashes_or_hangs_is_the_kernels_crash(fault, reason):
    (row,) = rows("replay", planted(fault).path, *FLAGS, "--timeout", 5, status=1)
    assert (row["status"], row["reason"]) == ("crash", reason)


def test_a_crash_in_the_references_backward_pass_is_not_the_kernels():
    (row,) = rows("replay", planted("pass", "ctypes.string_at(0)").path, *FLAGS, status=2)
    assert row["status"] == "skipped" and row["reason"].startswith("the reference killed")


def test_the_summary_says_that_gradients_were_not_checked():
    case = planted(WRONG_WEIGHT)
    assert "In 1 case, gradients were not checked" in cli("replay", case.path, "--impl", "kernel.py").stdout
    assert statuses(case.path, "--impl", "kernel.py", "--grad", status=2) == ["ran"]


def test_gradients_are_judged_on_another_device(accelerator):
    on_device = f"assert incoming.device.type == '{accelerator}'"
    case = planted(on_device, on_device)
    (row,) = rows("replay", case.path, *FLAGS, "--device", accelerator)
    assert (row["status"], row["notes"]) == ("pass", [])
    write("kernel.py", KERNEL_SOURCE.format("of_x, right = torch.empty_like(x), of_x; of_x[1:] = right[1:]"))
    (row,) = rows("replay", case.path, *FLAGS, "--device", accelerator, status=1)
    assert row["reason"].startswith("the gradient of x: 40 of 960")


def test_a_device_fault_in_the_backward_pass_is_a_crash(sim):
    (row,) = rows("replay", planted("torch.sim.fault()", device=sim).path, *FLAGS, status=1)
    assert row["status"] == "crash" and "in the backward pass" in row["reason"]


def test_the_compiled_backward_pass_is_judged():
    case = planted("of_weight = of_weight * (2 if torch.compiler.is_compiling() else 1)")
    assert statuses(case.path, *FLAGS) == ["pass"]
    (row,) = rows("replay", case.path, *FLAGS, "--compile", status=1)
    assert row["reason"].startswith("the gradient of weight:") and "also wrong" not in row["reason"]


def test_reduce_keeps_a_fault_of_the_backward_pass():
    case = planted("of_weight = (incoming * x.tanh())[:16].sum(0)", requires_grad=False)
    (row,) = rows("reduce", case.path, *FLAGS, "--grad", "-o", "small")
    (small,) = optrace.load(row["path"])
    assert small.record.tensors["x"].shape == (17, 1)
    assert "gradient of weight" in cli("replay", "small", *FLAGS, "--grad", status=1).stdout


def test_pytest_insists_on_gradients():
    case = planted(WRONG_WEIGHT, requires_grad=False)
    options = ["--optrace-cases", case.path, "--optrace-impl", "kernel.py", "--optrace-ref", "reference.py"]
    assert "1 passed" in python("-m", "pytest", *options).stdout
    printed = python("-m", "pytest", *options, "--optrace-grad", check=False).stdout
    assert "1 failed" in printed and "the gradient of weight" in printed
