"""Replay on a device: faults, the current device, and a device that is like Apple's MPS."""

from pathlib import Path

import pytest

import optrace
from device_support import write_faults_module
from optrace import check
from support import python, record, rows, statuses, write

torch = pytest.importorskip("torch")

KERNELS = """
    import os
    import faults, optrace

    def double(x):
        with open("workers", "a") as file:
            print(os.getpid(), file=file)
        {action}
        return x + x
"""


def write_kernel(path, action="pass"):
    write_faults_module()
    return write(path, KERNELS.format(action=action))


def record_lengths_1_to_5():
    with optrace.capture(2):
        for length in range(1, 6):
            optrace.op("double")(lambda x: x * 2)(torch.arange(length) + 1.0)


def rows_by_length(*args, status):
    lengths = {case.id: case.record.tensors["x"].count for case in optrace.load()}
    return sorted(rows("replay", *args, status=status), key=lambda row: lengths[row["id"]])


@pytest.mark.parametrize("options", [(), ("--ref", "reference.py")], ids=["recording", "reference"])
def test_an_illegal_access_is_a_crash_and_later_cases_get_verdicts(device, options):
    record_lengths_1_to_5()
    write_kernel("kernel.py", "if len(x) in (2, 4): faults.access_illegal_memory(x)")
    write_kernel("reference.py")
    verdicts = rows_by_length("--impl", "kernel.py", "--device", device, *options, status=1)
    assert [row["status"] for row in verdicts] == ["pass", "crash", "pass", "crash", "pass"]
    assert ("SIGSEGV" if device == "cpu" else "faulted its device") in verdicts[1]["reason"]


@pytest.mark.parametrize(
    "action",
    [
        "faults.access_illegal_memory(x.to(DEVICE)); raise optrace.Unsupported('too late')",
        "faults.access_illegal_memory(x.to(DEVICE)); x.to(DEVICE).cpu()",
    ],
    ids=["declines", "raises"],
)
def test_a_fault_on_a_device_that_the_kernel_chose_is_a_crash_too(accelerator, action):
    record(optrace.op("double")(lambda x: x * 2), torch.ones(3))
    write_kernel("kernel.py", action.replace("DEVICE", repr(accelerator)))
    write_kernel("reference.py", f"x.to({accelerator!r})")
    assert statuses(".", "--impl", "kernel.py", "--ref", "reference.py", status=1) == ["crash"]


def test_a_fault_in_the_reference_is_not_the_kernels(device):
    record_lengths_1_to_5()
    write_kernel("kernel.py")
    write_kernel("reference.py", "if len(x) == 2: faults.access_illegal_memory(x)")
    verdicts = rows_by_length("--impl", "kernel.py", "--ref", "reference.py", "--device", device, status=0)
    assert [row["status"] for row in verdicts] == ["pass", "skipped", "pass", "pass", "pass"]
    assert verdicts[1]["reason"].startswith("the reference")


def test_in_the_callers_process_a_fault_is_a_crash_and_later_cases_are_errors(accelerator):
    record_lengths_1_to_5()
    write_kernel("kernel.py", "faults.access_illegal_memory(x)")
    program = f"""if True:
        import kernel, optrace
        for case in optrace.load()[:2]:
            print(optrace.check(case, kernel.double, ref=lambda x: x * 2, device="{accelerator}").status)
    """
    assert python("-c", program).stdout.split() == ["crash", "error"]


def test_a_declined_case_costs_no_new_worker(device):
    record_lengths_1_to_5()
    write_kernel("kernel.py", "if len(x) > 1: raise optrace.Unsupported('not yet')")
    assert sorted(statuses("--impl", "kernel.py", "--device", device)) == ["pass", *["skipped"] * 4]
    assert len(set(Path("workers").read_text().split())) == 1


def test_the_cases_device_is_current_during_the_call_alone(accelerator):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    second = f"{accelerator}:1"
    current = []

    def double(x):
        current.append(torch.accelerator.current_device_index())
        return x * 2

    def ones():
        current.append(torch.accelerator.current_device_index())
        return torch.ones(3, device=accelerator)

    assert check(record(lambda x: x * 2, torch.ones(3, device=second)), double)
    assert check(record(lambda x: x * 2, torch.ones(3)), double, ref=double, device=second)
    assert check(record(lambda: torch.ones(3)), ones, device=second)
    assert set(current) == {1}
    assert torch.accelerator.current_device_index() == 0


def test_a_call_without_inputs_is_skipped_if_its_device_is_missing():
    verdict = check(record(lambda: torch.ones(3)), lambda: torch.ones(3), device="xpu")
    assert (verdict.status, "cannot use the device xpu" in verdict.reason) == ("skipped", True)


def test_a_result_whose_handle_is_near_an_inputs_does_not_alias_it(sim):
    def negate(x):
        temporaries = [x.new_zeros(1) for _ in range(500)]  # Their handles bring the result's into the input's range.
        return temporaries[0] - x

    with optrace.capture(2, hooks=["torch"], ops="aten.neg"):
        -torch.arange(50_000.0)
    (case,) = optrace.load()
    torch.sim.imitate_mps()
    assert check(case, negate, device=sim)
    assert check(case, lambda x: x.neg_(), device=sim).status == "fail"


def test_a_case_in_float64_is_skipped_on_a_device_without_it(sim):
    case = record(lambda x: x * 2, torch.ones(3, dtype=torch.float64))
    torch.sim.imitate_mps()
    verdict = check(case, lambda x: x * 2, device=sim)
    assert (verdict.status, verdict.reason) == ("skipped", "sim:0 has no dtype float64")


def test_a_wrong_kernel_fails_on_a_device_without_float64(sim):
    case = record(lambda x: x * 2, torch.arange(8.0))
    torch.sim.imitate_mps()
    assert check(case, lambda x: x * 3, ref=lambda x: x * 2, device=sim).status == "fail"


def test_the_precise_result_comes_from_the_cpu_if_the_device_has_no_float64(sim):
    def variance(x):
        seen.add((x.device.type, x.dtype))
        return (x * x).mean(-1) - x.mean(-1) ** 2

    seen = set()
    x = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)) + 30
    case = record(lambda x: x.var(-1, correction=0), x)
    torch.sim.imitate_mps()
    assert check(case, lambda x: x.var(-1, correction=0), ref=variance, device=sim)
    assert seen == {("sim", torch.float32), ("cpu", torch.float64)}
